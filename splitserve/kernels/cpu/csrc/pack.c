// Rearranges a plain matrix into the panels that matmul.h describes.
#include "matmul.h"
#include "threads.h"

// The packed form of this many inputs fits the first-level cache.
#define STRETCH 128

typedef struct {
    const Matrix *w;
    // This is [outputs, inputs]. A gated matrix has its up rows after its gate rows.
    const char *plain;
    // These are [outputs, spans], as floats for FP8 and as bytes for FP4.
    const void *scales;
    i64 group;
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

static void pack_panel(const void *argument, i64 panel) {
    const Packing *job = argument;
    const Matrix *w = job->w;
    char *to = w->data + (job->group * panel_count(w) + panel) * panel_bytes(w);
    if (w->type == FLOAT32) pack_values(4, job, panel, to);
    if (w->type == BFLOAT16) pack_values(2, job, panel, to);
    if (w->type == FP4) pack_fp4(job, panel, (uint8_t *)to);
    if (w->type == FP8) {
        pack_values(1, job, panel, to);
        pack_scales(job, panel, (float *)(to + w->inputs * 2 * LANES));
    }
}

EXPORT void pack(const Matrix *w, i64 group, const char *plain, const void *scales) {
    parallel_for(panel_count(w), pack_panel, &(Packing){w, plain, scales, group});
}
