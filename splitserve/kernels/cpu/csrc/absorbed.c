// Attention on the cache entries themselves. A tile's lanes are one token's heads.
#include "threads.h"
#include "tile.h"

#define MIN_KEYS_PER_SPLIT 48

// A token's keys are those up to its position in `pages`, or else its first `counts` of `slots`.
typedef struct {
    const Cache *cache;
    const Pages *pages;
    const int32_t *slots, *counts;
    const float *q_latent, *q_rope;
    float *out, *lse;
    i64 slot_stride, rope_token_stride, rope_head_stride, heads, latent;
    float scale;
    i64 splits;
    // When contexts are split, this holds a Queries for each task.
    char *partial;
} Decode;

INLINE i64 key_count(const Decode *job, i64 token) {
    return job->pages ? job->pages->positions[token] + 1 : job->counts[token];
}

static void find_keys(Run *run, const Decode *job, i64 token, i64 first, i64 end) {
    const Cache *cache = job->cache;
    if (job->pages) return find_run(run, cache, table_of(job->pages, token), first, end);
    run->count = MAX(0, MIN(KEY_RUN, end - first));
    run->bytes = cache->width * element_bytes(cache->type);
    for (i64 i = 0; i < run->count; i++)
        run->entries[i] = slot_entry(cache, job->slots[token * job->slot_stride + first + i]);
}

INLINE Keys widths(const Decode *job) {
    return (Keys){.key_width = job->cache->width, .value_width = job->latent};
}

static void write_heads(const Decode *job, Queries *tile, i64 tile_index) {
    Keys keys = widths(job);
    i64 tiles = CEIL_DIV(job->heads, TILE_QUERIES), head = tile_index % tiles * TILE_QUERIES;
    for (i64 lane = 0; lane < MIN(TILE_QUERIES, job->heads - head); lane++) {
        i64 row = tile_index / tiles * job->heads + head + lane, v = lane / LANES, at = lane % LANES;
        write_output(tile, &keys, lane, job->out + row * job->latent);
        if (job->lse) job->lse[row] = tile->largest[v][at] + logf(tile->sum[v][at]);
    }
}

static void decode_split(const void *argument, i64 task) {
    const Decode *job = argument;
    const i64 tiles = CEIL_DIV(job->heads, TILE_QUERIES), tile_index = task / job->splits;
    const i64 token = tile_index / tiles, first_head = tile_index % tiles * TILE_QUERIES;
    const i64 heads = MIN(TILE_QUERIES, job->heads - first_head), width = job->cache->width;
    Keys keys = widths(job);
    Queries *tile = job->splits > 1 ? (Queries *)(job->partial + task * queries_bytes(&keys))
                                    : scratch(SCRATCH_TASK, queries_bytes(&keys));
    clear_queries(tile, &keys, heads);
    for (i64 lane = 0, head = first_head; lane < heads; lane++, head++) {
        const float *latent = job->q_latent + (token * job->heads + head) * job->latent;
        const float *rope =
            job->q_rope + token * job->rope_token_stride + head * job->rope_head_stride;
        set_query(tile, lane, 0, latent, job->latent, job->scale);
        set_query(tile, lane, job->latent, rope, width - job->latent, job->scale);
    }
    const i64 length = key_count(job, token), split = task % job->splits;
    const i64 begin = split * length / job->splits, end = (split + 1) * length / job->splits;
    Run run, ahead;
    find_keys(&run, job, token, begin, end);
    for (i64 first = begin; first < end; first += KEY_RUN, run = ahead) {
        find_keys(&ahead, job, token, first + KEY_RUN, end);
        attend_entries(tile, &keys, job->cache, 0, &run, first, &ahead);
    }
    if (job->splits == 1) write_heads(job, tile, tile_index);
}

static void merge_splits(const void *argument, i64 tile_index) {
    const Decode *job = argument;
    Keys keys = widths(job);
    char *first = job->partial + tile_index * job->splits * queries_bytes(&keys);
    // The last split has a key if any has, so merging into it keeps the largest score finite.
    Queries *tile = (Queries *)(first + (job->splits - 1) * queries_bytes(&keys));
    for (i64 split = 0; split < job->splits - 1 && tile->sum[0][0] != 0; split++)
        merge(tile, (Queries *)(first + split * queries_bytes(&keys)), &keys);
    write_heads(job, tile, tile_index);
}

EXPORT void absorbed_attention(const Cache *cache, const Pages *pages, const int32_t *slots,
                               i64 slot_stride, const int32_t *counts, const float *q_latent,
                               const float *q_rope, i64 rope_token_stride, i64 rope_head_stride,
                               i64 tokens, i64 heads, i64 latent, double scale, float *out,
                               float *lse) {
    Decode job = {cache, pages, slots, counts, q_latent, q_rope, out, lse, slot_stride,
                  rope_token_stride, rope_head_stride, heads, latent, scale};
    i64 tiles = tokens * CEIL_DIV(heads, TILE_QUERIES), longest = 0;
    if (!tiles) return;
    for (i64 t = 0; t < tokens; t++) longest = MAX(longest, key_count(&job, t));
    // Contexts are split only when there are too few tokens to keep the threads busy. Long ones
    // are split finer, so that no thread waits long for one that lost its core.
    i64 wanted = CEIL_DIV(thread_count() * (1 + MIN(3, longest / 1024)), tiles);
    job.splits = thread_count() == 1 ? 1 : MAX(1, MIN(wanted, longest / MIN_KEYS_PER_SPLIT));
    Keys keys = widths(&job);
    if (job.splits > 1) job.partial = scratch(SCRATCH_JOB, tiles * job.splits * queries_bytes(&keys));
    parallel_for(tiles * job.splits, decode_split, &job);
    if (job.splits > 1) parallel_for(tiles, merge_splits, &job);
}
