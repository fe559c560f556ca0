// What sparse attention needs beside attention itself: choosing entries, and compressing them.
#include "rows.h"
#include "threads.h"
#include "tile.h"

typedef struct {
    const Cache *cache;
    const Pages *pages;
    const float *q, *weights;
    int32_t *chosen;
    i64 heads, top_k, ratio, block_tokens;
} Selection;

// Puts a candidate in the place of the least, which is the root of a heap.
static void replace_least(float *merits, int32_t *indices, i64 size, float merit, int32_t index) {
    i64 at = 0;
    for (i64 child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && merits[child + 1] < merits[child];
        if (merits[child] >= merit) break;
        merits[at] = merits[child], indices[at] = indices[child];
    }
    merits[at] = merit, indices[at] = index;
}

static void select_for_token(const void *argument, i64 token) {
    const Selection *job = argument;
    const Cache *cache = job->cache;
    const i64 count = (job->pages->positions[token] + 1) / job->ratio, width = cache->width;
    int32_t *chosen = job->chosen + token * job->top_k;
    for (i64 i = 0; i < job->top_k; i++) chosen[i] = i;
    if (count <= job->top_k) return;

    Keys keys = {NULL, NULL, width, width, 0};
    const i64 tiles = CEIL_DIV(job->heads, TILE_QUERIES), tile_bytes = queries_bytes(&keys);
    char *memory = scratch(SCRATCH_TASK, tiles * tile_bytes + (KEY_RUN * width + job->top_k) * 4);
    float *entries = (float *)(memory + tiles * tile_bytes), *merits = entries + KEY_RUN * width;
    keys.keys = entries;
    vec weights[2 * tiles], scores[2 * KEY_RUN], totals[KEY_RUN];
    memset(weights, 0, sizeof weights);
    memcpy(weights, job->weights + token * job->heads, job->heads * sizeof(float));
    for (i64 start = 0; start < job->heads; start += TILE_QUERIES) {
        Queries *tile = tile_at(memory, &keys, start / TILE_QUERIES);
        const i64 lanes = MIN(TILE_QUERIES, job->heads - start);
        const float *q[TILE_QUERIES];
        for (i64 lane = 0; lane < lanes; lane++)
            q[lane] = job->q + (token * job->heads + start + lane) * width;
        clear_queries(tile, &keys, lanes);
        set_queries(tile, 0, q, lanes, width, 1);
    }
    for (i64 i = 0; i < job->top_k; i++) merits[i] = -INFINITY;

    const int32_t *table = table_of(job->pages, token);
    for (i64 first = 0; first < count; first += KEY_RUN) {
        const i64 run = MIN(KEY_RUN, count - first);
        for (i64 i = 0; i < run; i++) {
            i64 last = (first + i + 1) * job->ratio - 1, size = job->block_tokens;
            const char *entry = cache_entry(cache, table[last / size], last % size / job->ratio);
            read_entry(cache, entry, entries + i * width);
            totals[i] = splat(0);
        }
        for (i64 t = 0; t < tiles; t++) {
            const Queries *tile = (Queries *)(memory + t * tile_bytes);
            score(tile, &keys, 0, run, scores);
            for (i64 i = 0; i < run; i++)
                for (i64 v = 0; v < tile->vectors; v++)
                    totals[i] += vec_max(scores[i * tile->vectors + v], splat(0)) * weights[2 * t + v];
        }
        for (i64 i = 0; i < run; i++) {
            float merit = vec_sum(totals[i]);
            if (merit > merits[0]) replace_least(merits, chosen, job->top_k, merit, first + i);
        }
    }
}

EXPORT void select_entries(const Cache *cache, const Pages *pages, const float *q,
                           const float *weights, i64 tokens, i64 heads, i64 top_k, i64 ratio,
                           i64 block_tokens, int32_t *chosen) {
    Selection job = {cache, pages, q, weights, chosen, heads, top_k, ratio, block_tokens};
    parallel_for(tokens, select_for_token, &job);
}

typedef struct {
    const Cache *raw, *cache;
    const int32_t *recent, *positions, *slots;
    const float *bias, *norm_weight, *cos_sin;
    i64 recent_stride, ratio, rope;
    float eps;
} Compression;

static void compress_group(const void *argument, i64 token) {
    const Compression *job = argument;
    const i64 ratio = job->ratio, width = job->cache->width, spans = job->raw->width / (2 * width);
    const i64 length = job->positions[token] + 1;
    if (length % ratio) return;
    float raw[job->raw->width], largest[width], exp_sum[width], pooled[width];
    for (i64 i = 0; i < width; i++) largest[i] = -INFINITY, exp_sum[i] = pooled[i] = 0;
    for (i64 back = 0; back < MIN(length, spans * ratio); back++) {
        read_entry(job->raw, slot_entry(job->raw, job->recent[token * job->recent_stride + back]), raw);
        const i64 part = (spans - 1 - back / ratio) * width;
        const float *bias = job->bias + (ratio - 1 - back % ratio) * spans * width + part;
        for (i64 i = 0; i < width; i++) {
            float gate = raw[spans * width + part + i] + bias[i], top = MAX(largest[i], gate);
            float rescale = expf(largest[i] - top), share = expf(gate - top);
            largest[i] = top;
            exp_sum[i] = exp_sum[i] * rescale + share;
            pooled[i] = pooled[i] * rescale + share * raw[part + i];
        }
    }
    for (i64 i = 0; i < width; i++) pooled[i] /= exp_sum[i];
    normalize(pooled, job->norm_weight, width, job->eps, pooled);
    rotate(pooled + width - job->rope, job->cos_sin + token * job->rope, job->rope);
    write_entry(job->cache, slot_entry(job->cache, job->slots[token]), pooled);
}

EXPORT void compress(const Cache *raw, const int32_t *recent, i64 recent_stride,
                     const int32_t *positions, i64 tokens, const float *bias, i64 ratio,
                     const float *norm_weight, double eps, const float *cos_sin, i64 rope,
                     const Cache *cache, const int32_t *slots) {
    Compression job = {raw, cache, recent, positions, slots, bias, norm_weight, cos_sin,
                       recent_stride, ratio, rope, eps};
    parallel_for(tokens, compress_group, &job);
}
