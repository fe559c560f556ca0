#pragma once

#include "simd.h"

// `groups` matrices of outputs x inputs, cut into panels of two vectors of columns. A panel holds
// both vectors for input 0, then for input 1, and so on, so a product reads it front to back.
// In bf16 the two vectors share 32-bit lanes: a shift widens one and a mask widens the other.
// A gated panel pairs a gate's columns with their up columns and yields silu(gate) * up.
// An FP8 panel ends with two vectors of scales for each span of inputs; input i of a group is in
// span (i + phases[group]) / FP8_BLOCK. In FP4 the two vectors share bytes, and a scale is a byte
// of exponent. A gate is capped at `limit`, and so is the size of its up value.
//
// An integer panel is a run of groups of inputs. A group has pairs of vectors of words, and then
// the scales in the layout of bf16. A word has 32 / bits inputs of one column: the first half in
// the low bits of its bytes or shorts, and the second half in their high bits. A mask or a shift so
// gives neighbouring inputs, each in twice its bits.
typedef struct {
    char *data;
    const i64 *phases;
    // Packing sets this for each group that it gives the form in compact.h.
    bool *is_compact;
    i64 type, gated, groups, outputs, inputs;
    double limit;
    // If this is set, a product keeps its inputs' precision. An integer product then takes each
    // input as a sum of parts with 32 bits in all.
    i64 is_exact;
} Matrix;

// Row i starts at base + stride * (index ? index[i] : i).
typedef struct {
    float *base;
    i64 stride;
    const int32_t *index;
} Rows;

// y = x @ matrix[group].T for `rows` rows.
typedef struct {
    i64 group, rows;
    Rows x, y;
} Product;

INLINE i64 panel_columns(const Matrix *w) { return w->gated ? LANES : 2 * LANES; }
INLINE i64 panel_count(const Matrix *w) { return CEIL_DIV(w->outputs, panel_columns(w)); }
INLINE i64 scale_spans(const Matrix *w) { return CEIL_DIV(w->inputs + FP8_BLOCK - 1, FP8_BLOCK); }

// Returns the bytes that a panel has for each input.
INLINE i64 step_bytes(i64 type) { return type == FP4 ? LANES : 2 * LANES * element_bytes(type); }

INLINE bool is_integer(i64 type) { return type == INT8 || type == INT4; }
INLINE i64 int_bits(i64 type) { return type == INT4 ? 4 : 8; }
INLINE i64 input_parts(const Matrix *w) { return w->is_exact ? 16 / int_bits(w->type) : 1; }
INLINE i64 int_groups(const Matrix *w) { return CEIL_DIV(w->inputs, INT_GROUP); }
INLINE i64 int_group_bytes(i64 bits) { return 2 * LANES * (INT_GROUP * bits / 8 + sizeof(bf16)); }

INLINE i64 panel_bytes(const Matrix *w) {
    if (is_integer(w->type)) return int_groups(w) * int_group_bytes(int_bits(w->type));
    i64 scale_bytes = w->type == FP8   ? scale_spans(w) * (i64)sizeof(float)
                      : w->type == FP4 ? w->inputs / FP4_BLOCK
                                       : 0;
    return w->inputs * step_bytes(w->type) + 2 * LANES * scale_bytes;
}

INLINE char *panel_at(const Matrix *w, i64 group, i64 panel) {
    return w->data + (group * panel_count(w) + panel) * panel_bytes(w);
}

INLINE float *row(const Rows *rows, i64 i) {
    return rows->base + rows->stride * (rows->index ? rows->index[i] : i);
}

// As many rows as stay in the second-level cache pass over the panels together.
#define BLOCK_BYTES (256 * 1024)

// Where a tile finds its weights, and which weights it fetches from memory for a later tile.
typedef struct {
    const char *weights, *ahead;
    i64 ahead_step, first_row, first_column;
} Tile;

// A tile that has no others beside it fetches this many bytes ahead.
#define STREAMING_DISTANCE 2048

// Weights that one row reads once should not push all else out of the caches. On AMD a
// non-temporal fetch sees to that for free, but on a Xeon it halves the bandwidth.
INLINE bool bypassing_pays(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

INLINE void fetch_ahead(const int rows, bool bypasses, const char *weights) {
    if (rows > 1) __builtin_prefetch(weights, 0, 2);
    else if (bypasses) __builtin_prefetch(weights, 0, 0);
    else __builtin_prefetch(weights, 0, 3);
}

// Stores a panel's sums in the row y, after any gating.
INLINE void store_columns(const Matrix *w, float *y, i64 column, const vec sums[2]) {
    const i64 room = w->outputs - column;
    if (w->gated) {
        const vec most = splat(w->limit), gate = sums[0], up = sums[1];
        const vec capped = choose(up > most, most, vec_max(-most, up));
        store_within(y + column, vec_silu(choose(gate > most, most, gate)) * capped, room);
    } else {
        store_within(y + column, sums[0], room);
        store_within(y + column + LANES, sums[1], room - LANES);
    }
}

// Computes two products on the calling thread. They have the same x, and matrices of one type.
void multiply_both(const Matrix *const w[2], const Product products[2]);
// Computes several products on all threads.
void multiply_all(const Matrix *w, const Product *products, i64 count);
