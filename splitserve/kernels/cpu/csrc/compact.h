// A form of bfloat16 panels that holds the same values in three quarters of the bytes, for products
// that wait for memory.
//
// A weight's high byte has its sign and most of its exponent, and nearly all of a panel's weights
// share a few such bytes. So a weight is stored as its low byte and a 4-bit code for its high byte.
// A weight whose high byte has no code is stored as zero, and a patch supplies its value.
//
// A compact group lies in the memory of a plain one. Its panels come first, so that products read
// them as one stream, and then each panel's patches.
#pragma once

#include "matmul.h"

#define HIGH_CODES 16
// A step has a panel's weights for two neighbouring inputs.
#define STEP_WEIGHTS (4 * LANES)

typedef struct {
    uint8_t low_bytes[STEP_WEIGHTS];
    // The first half of the codes are in the low bits, and the second half in the high bits.
    uint8_t codes[STEP_WEIGHTS / 2];
} Step;

// Once widened, a step is two vectors, whose lanes each have one column's two weights. A place
// counts those weights.
typedef struct {
    uint32_t step;
    uint16_t place;
    bf16 value;
} Patch;

typedef struct {
    uint8_t high_bytes[HIGH_CODES];
    // The patches lie this many bytes after the panel's start.
    i64 patch_offset, patch_count;
    _Alignas(32) Step steps[];
} CompactPanel;

INLINE i64 compact_bytes(const Matrix *w) {
    return sizeof(CompactPanel) + w->inputs / 2 * sizeof(Step);
}

INLINE CompactPanel *compact_at(const Matrix *w, i64 group, i64 panel) {
    return (CompactPanel *)(panel_at(w, group, 0) + panel * compact_bytes(w));
}

INLINE const Patch *patches_of(const CompactPanel *panel) {
    return (const Patch *)((const char *)panel + panel->patch_offset);
}

// Whether this processor multiplies compact panels, and they suit the matrix's type and shape.
bool may_compact(const Matrix *w);

// `rows` has the plain row of each of the panel's slots, or NULL for padding. Returns false if the
// panel needs too many patches, and then its whole group must be packed plain.
bool pack_compact(const Matrix *w, i64 group, i64 panel, const bf16 *const *rows);

void read_compact_row(const Matrix *w, i64 row, float *to);
