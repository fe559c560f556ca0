// Kernels that treat each row by itself: norms, RoPE with the cache write, Sinkhorn, checksums.
#include "rows.h"

#include "cache.h"
#include "threads.h"

#define ROWS_PER_TASK 32

void normalize(const float *x, const float *weight, i64 width, float eps, float *y) {
    vec squares = splat(0);
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) squares += load(x + i) * load(x + i);
    float sum = vec_sum(squares);
    for (; i < width; i++) sum += x[i] * x[i];
    float scale = 1 / sqrtf(sum / width + eps);
    for (i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

typedef struct {
    float *x, *y;
    const float *addend, *weight;
    i64 stride, rows, width;
    float eps;
} Norm;

static void norm_rows(const void *argument, i64 task) {
    const Norm *job = argument;
    for (i64 r = task * ROWS_PER_TASK; r < MIN(job->rows, (task + 1) * ROWS_PER_TASK); r++) {
        float *restrict x = job->x + r * job->stride;
        if (job->addend)
            for (i64 i = 0; i < job->width; i++) x[i] += job->addend[r * job->width + i];
        normalize(x, job->weight, job->width, job->eps, job->y + r * job->width);
    }
}

// x += addend, if there is one; then y = norm(x).
EXPORT void rms_norm(float *x, i64 stride, const float *addend, const float *weight, i64 rows,
                     i64 width, double eps, float *y) {
    Norm job = {x, y, addend, weight, stride, rows, width, eps};
    parallel_for(CEIL_DIV(rows, ROWS_PER_TASK), norm_rows, &job);
}

void rotate(float *restrict x, const float *cos_sin, i64 width) {
    for (i64 i = 0; i < width; i += 2) {
        float even = x[i], odd = x[i + 1];
        x[i] = even * cos_sin[i] - odd * cos_sin[i + 1];
        x[i + 1] = odd * cos_sin[i] + even * cos_sin[i + 1];
    }
}

typedef struct {
    const Cache *cache;
    float *q;
    const float *kv, *weight, *cos_sin;
    const i64 *slots;
    i64 q_stride, kv_stride, tokens, heads, head_width, latent;
    float eps;
} Rope;

static void rope_rows(const void *argument, i64 task) {
    const Rope *job = argument;
    const Cache *cache = job->cache;
    const i64 rope = cache->width - job->latent;
    float entry[cache->width];
    for (i64 t = task * ROWS_PER_TASK; t < MIN(job->tokens, (task + 1) * ROWS_PER_TASK); t++) {
        const float *cos_sin = job->cos_sin + t * rope, *kv = job->kv + t * job->kv_stride;
        for (i64 head = 1; head <= job->heads; head++)
            rotate(job->q + t * job->q_stride + head * job->head_width - rope, cos_sin, rope);
        normalize(kv, job->weight, job->latent, job->eps, entry);
        memcpy(entry + job->latent, kv + job->latent, rope * sizeof(float));
        rotate(entry + job->latent, cos_sin, rope);
        write_entry(cache, slot_entry(cache, job->slots[t]), entry);
    }
}

EXPORT void rope_and_cache(const Cache *cache, float *q, i64 q_stride, i64 tokens, i64 heads,
                           i64 head_width, const float *kv, i64 kv_stride, const float *weight,
                           i64 latent, double eps, const float *cos_sin, const i64 *slots) {
    Rope job = {cache, q, kv, weight, cos_sin, slots, q_stride, kv_stride,
                tokens, heads, head_width, latent, eps};
    parallel_for(CEIL_DIV(tokens, ROWS_PER_TASK), rope_rows, &job);
}

// Normalises each square's columns, then its rows and columns in turn.
EXPORT void sinkhorn(float *squares, i64 count, i64 side, i64 iterations, double eps) {
    for (float *square = squares; square < squares + count * side * side; square += side * side) {
        for (i64 pass = 0; pass < 2 * iterations - 1; pass++) {
            const i64 along = pass % 2 ? 1 : side, across = pass % 2 ? side : 1;
            for (float *line = square; line < square + side * across; line += across) {
                float sum = 0;
                for (i64 i = 0; i < side; i++) sum += line[i * along];
                for (i64 i = 0; i < side; i++) line[i * along] /= sum + (float)eps;
            }
        }
    }
}

// This does not use the thread pool, as it runs on a transfer's thread while a step has the pool.
EXPORT void checksums(const uint32_t *pool, i64 words, i64 first_word, const i64 *blocks,
                      i64 count, uint64_t *out) {
    for (i64 b = 0; b < count; b++) {
        const uint32_t *block = pool + blocks[b] * words, golden = 0x9e3779b1;
        uint32_t factor = (2 * first_word + 1) * golden;
        uint64_t sum = 0;
        for (i64 i = 0; i < words; i++, factor += 2 * golden) sum += (uint64_t)block[i] * factor;
        out[b] = sum;
    }
}
