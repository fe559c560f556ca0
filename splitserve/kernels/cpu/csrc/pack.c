// Rearranges a plain matrix into the panels that matmul.h describes, and reads rows back.
#include <stdatomic.h>

#include "compact.h"
#include "threads.h"

// The packed form of this many inputs fits the first-level cache.
#define STRETCH 128

typedef struct {
    const Matrix *w;
    // This is [outputs, inputs]. A gated matrix has its up rows after its gate rows.
    const char *plain;
    // These are [outputs, spans], as floats for FP8, bytes for FP4 and bf16 for integers.
    const void *scales;
    i64 group;
    // A panel that cannot be compact clears this.
    atomic_bool *is_compact;
} Packing;

// Returns the plain row that goes in one of a panel's 2 * LANES slots, or -1 for padding.
static i64 source_row(const Matrix *w, i64 panel, i64 slot) {
    i64 column = panel * panel_columns(w) + (w->gated ? slot % LANES : slot);
    if (column >= w->outputs) return -1;
    return column + (w->gated && slot >= LANES ? w->outputs : 0);
}

INLINE void pack_values(const i64 size, const Packing *job, i64 panel, char *to) {
    const i64 inputs = job->w->inputs;
    for (i64 start = 0; start < inputs; start += STRETCH) {
        for (i64 slot = 0; slot < 2 * LANES; slot++) {
            i64 row = source_row(job->w, panel, slot), end = MIN(inputs, start + STRETCH);
            i64 place = size == sizeof(bf16) ? slot % LANES * 2 + slot / LANES : slot;
            for (i64 k = start; k < end; k++) {
                char *element = to + (k * 2 * LANES + place) * size;
                if (row < 0) memset(element, 0, size);
                else memcpy(element, job->plain + (row * inputs + k) * size, size);
            }
        }
    }
}

static void pack_scales(const Packing *job, i64 panel, float *to) {
    const i64 spans = scale_spans(job->w);
    const float *scales = job->scales;
    for (i64 slot = 0; slot < 2 * LANES; slot++) {
        i64 row = source_row(job->w, panel, slot);
        for (i64 span = 0; span < spans; span++)
            to[span * 2 * LANES + slot] = row < 0 ? 0 : scales[row * spans + span] * FP8_GAIN;
    }
}

// A plain byte holds two neighbouring inputs, and a packed one a slot of each vector.
static void pack_fp4(const Packing *job, i64 panel, uint8_t *to) {
    const i64 inputs = job->w->inputs, spans = inputs / FP4_BLOCK;
    const uint8_t *plain = (const uint8_t *)job->plain, *scales = job->scales;
    memset(to, 0, panel_bytes(job->w));
    for (i64 slot = 0; slot < 2 * LANES; slot++) {
        const i64 row = source_row(job->w, panel, slot), shift = slot / LANES * 4;
        if (row < 0) continue;
        for (i64 k = 0; k < inputs; k++)
            to[k * LANES + slot % LANES] |= (plain[(row * inputs + k) / 2] >> k % 2 * 4 & 15) << shift;
        for (i64 span = 0; span < spans; span++)
            to[(inputs + 2 * span) * LANES + slot] = scales[row * spans + span];
    }
}

// Within an integer group, these are the places of a slot's words and of its scale.
INLINE i64 word_place(i64 slot, i64 word) { return (word * 2 * LANES + slot) * sizeof(uint32_t); }
INLINE i64 scale_place(i64 bits, i64 slot) {
    return int_group_bytes(bits) - sizeof(vec) + (slot % LANES * 2 + slot / LANES) * sizeof(bf16);
}

// The position in a packed word of its input k.
INLINE int code_shift(const int bits, int k) {
    const int half = 16 / bits;
    return k % half * 2 * bits + k / half * bits;
}

INLINE void pack_integers(const int bits, const Packing *job, i64 panel, char *to) {
    const i64 groups = int_groups(job->w), words = INT_GROUP * bits / 32;
    memset(to, 0, panel_bytes(job->w));
    for (i64 slot = 0; slot < 2 * LANES; slot++) {
        const i64 row = source_row(job->w, panel, slot);
        for (i64 g = 0; row >= 0 && g < groups; g++) {
            char *group = to + g * int_group_bytes(bits);
            for (i64 word = 0; word < words; word++) {
                uint32_t plain, packed = 0;
                memcpy(&plain, job->plain + ((row * groups + g) * words + word) * 4, sizeof plain);
                UNROLL for (int k = 0; k < 32 / bits; k++)
                    packed |= (plain >> k * bits & ((1u << bits) - 1)) << code_shift(bits, k);
                memcpy(group + word_place(slot, word), &packed, sizeof packed);
            }
            const bf16 *scale = (const bf16 *)job->scales + row * groups + g;
            memcpy(group + scale_place(bits, slot), scale, sizeof *scale);
        }
    }
}

static void pack_panel(const void *argument, i64 panel) {
    const Packing *job = argument;
    const Matrix *w = job->w;
    char *to = panel_at(w, job->group, panel);
    if (w->type == FLOAT32) pack_values(4, job, panel, to);
    if (w->type == BFLOAT16) pack_values(2, job, panel, to);
    if (w->type == FP4) pack_fp4(job, panel, (uint8_t *)to);
    if (w->type == INT8) pack_integers(8, job, panel, to);
    if (w->type == INT4) pack_integers(4, job, panel, to);
    if (w->type == FP8) {
        pack_values(1, job, panel, to);
        pack_scales(job, panel, (float *)(to + w->inputs * 2 * LANES));
    }
}

static void compact_panel(const void *argument, i64 panel) {
    const Packing *job = argument;
    const Matrix *w = job->w;
    const bf16 *rows[2 * LANES];
    for (i64 slot = 0; slot < 2 * LANES; slot++) {
        const i64 row = source_row(w, panel, slot);
        rows[slot] = row < 0 ? NULL : (const bf16 *)job->plain + row * w->inputs;
    }
    if (!pack_compact(w, job->group, panel, rows)) *job->is_compact = false;
}

EXPORT void pack(const Matrix *w, i64 group, const char *plain, const void *scales) {
    atomic_bool is_compact = may_compact(w);
    const Packing job = {w, plain, scales, group, &is_compact};
    if (is_compact) parallel_for(panel_count(w), compact_panel, &job);
    if (!is_compact) parallel_for(panel_count(w), pack_panel, &job);
    w->is_compact[group] = is_compact;
}

INLINE void widen_row(const int bits, const Matrix *w, i64 row, float *to) {
    const char *panel = panel_at(w, 0, row / panel_columns(w));
    const i64 slot = row % panel_columns(w), per_word = 32 / bits;
    for (i64 k = 0; k < w->inputs; k++) {
        const char *group = panel + k / INT_GROUP * int_group_bytes(bits);
        uint32_t word;
        bf16 scale;
        memcpy(&word, group + word_place(slot, k % INT_GROUP / per_word), sizeof word);
        memcpy(&scale, group + scale_place(bits, slot), sizeof scale);
        const int code = word >> code_shift(bits, k % per_word) & ((1u << bits) - 1);
        to[k] = (code - (1 << (bits - 1))) * from_bf16(scale);
    }
}

static void copy_plain_row(const Matrix *w, i64 row, float *to) {
    const char *panel = panel_at(w, 0, row / panel_columns(w));
    const i64 slot = row % panel_columns(w), narrow_place = slot % LANES * 2 + slot / LANES;
    for (i64 k = 0; k < w->inputs; k++)
        to[k] = w->type == FLOAT32 ? ((const float *)panel)[k * 2 * LANES + slot]
                                   : from_bf16(((const bf16 *)panel)[k * 2 * LANES + narrow_place]);
}

typedef struct {
    const Matrix *w;
    const i64 *rows;
    float *y;
} LookUp;

static void look_up_row(const void *argument, i64 i) {
    const LookUp *job = argument;
    const Matrix *w = job->w;
    float *to = job->y + i * w->inputs;
    if (w->type == INT4) widen_row(4, w, job->rows[i], to);
    else if (w->type == INT8) widen_row(8, w, job->rows[i], to);
    else if (w->is_compact[0]) read_compact_row(w, job->rows[i], to);
    else copy_plain_row(w, job->rows[i], to);
}

// Widens the listed rows of one plain or integer matrix that is not gated.
EXPORT void look_up(const Matrix *w, const i64 *rows, i64 count, float *y) {
    parallel_for(count, look_up_row, &(LookUp){w, rows, y});
}
