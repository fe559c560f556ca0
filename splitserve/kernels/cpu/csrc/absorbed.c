// Attention on the cache entries themselves. A row is one head of one token, and takes one lane of a
// tile. A band is a few tiles whose rows have the same keys, which are widened once for them all.
#include "rounded_tile.h"
#include "threads.h"

#define MIN_KEYS_PER_SPLIT 48
#define BANDS_PER_THREAD 4

typedef struct {
    i64 first_row, rows;
} Band;

// A token's keys are those up to its position in `pages`, or else its first `counts` of `slots`.
typedef struct {
    const Cache *cache;
    const Pages *pages;
    const int32_t *slots, *counts;
    const float *q_latent, *q_rope;
    float *out, *lse;
    i64 slot_stride, rope_token_stride, rope_head_stride, heads, latent;
    float scale;
    bool rounds;
    Band *bands;
    i64 splits;
    // When contexts are split, each band is one tile, and this holds a Queries for each task.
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
    return (Keys){.key_width = job->cache->width, .value_width = job->latent,
                  .rope_width = job->cache->width - job->latent};
}

INLINE bool has_keys_of_previous(const Decode *job, i64 token) {
    return job->pages && job->pages->sequence_of[token] == job->pages->sequence_of[token - 1];
}

static i64 find_bands(Decode *job, i64 tokens, i64 band_rows) {
    i64 count = 0;
    for (i64 token = 0, end; token < tokens; token = end) {
        for (end = token + 1; end < tokens && has_keys_of_previous(job, end);) end++;
        for (i64 row = token * job->heads; row < end * job->heads; row += band_rows)
            job->bands[count++] = (Band){row, MIN(band_rows, end * job->heads - row)};
    }
    return count;
}

static void read_rows(const Decode *job, Band band, Queries *tiles) {
    Keys keys = widths(job);
    for (i64 start = 0; start < band.rows; start += TILE_QUERIES) {
        Queries *tile = tile_at(tiles, &keys, start / TILE_QUERIES);
        const i64 lanes = MIN(TILE_QUERIES, band.rows - start);
        const float *latents[TILE_QUERIES], *ropes[TILE_QUERIES];
        clear_queries(tile, &keys, lanes);
        for (i64 lane = 0; lane < lanes; lane++) {
            const i64 row = band.first_row + start + lane;
            const i64 token = row / job->heads, head = row % job->heads;
            latents[lane] = job->q_latent + row * job->latent;
            ropes[lane] = job->q_rope + token * job->rope_token_stride + head * job->rope_head_stride;
            tile->last_key[lane / LANES][lane % LANES] = key_count(job, token) - 1;
        }
        set_queries(tile, 0, latents, lanes, job->latent, job->scale);
        set_queries(tile, job->latent, ropes, lanes, keys.rope_width, job->scale);
        if (job->rounds) round_queries(tile, &keys);
    }
}

static void write_rows(const Decode *job, Band band, Queries *tiles) {
    Keys keys = widths(job);
    for (i64 start = 0; start < band.rows; start += TILE_QUERIES) {
        Queries *tile = tile_at(tiles, &keys, start / TILE_QUERIES);
        const i64 lanes = MIN(TILE_QUERIES, band.rows - start);
        float *out[TILE_QUERIES];
        for (i64 lane = 0; lane < lanes; lane++) {
            const i64 row = band.first_row + start + lane, v = lane / LANES, at = lane % LANES;
            out[lane] = job->out + row * job->latent;
            if (job->lse) job->lse[row] = tile->largest[v][at] + logf(tile->sum[v][at]);
        }
        write_outputs(tile, &keys, out, lanes);
    }
}

static void round_and_attend(Queries *band, i64 tiles, const Keys *keys, const Cache *cache,
                             const Run *run, i64 position, const Run *ahead) {
    RoundedRun rounded;
    round_entries(&rounded, keys, cache, run);
    Fetch next = plan_fetch(ahead, tiles * CEIL_DIV(keys->value_width, TILE_ROWS));
    for (i64 t = 0; t < tiles; t++)
        attend_rounded(tile_at(band, keys, t), keys, &rounded, run->count, position, &next);
}

static void attend_split(const void *argument, i64 task) {
    const Decode *job = argument;
    const Band band = job->bands[task / job->splits];
    const i64 count = CEIL_DIV(band.rows, TILE_QUERIES), split = task % job->splits;
    Keys keys = widths(job);
    Queries *tiles = job->splits > 1 ? tile_at(job->partial, &keys, task)
                                     : scratch(SCRATCH_TASK, count * queries_bytes(&keys));
    read_rows(job, band, tiles);
    // Only the keys that every row sees are divided, so that no split begins with a masked one.
    const i64 token = band.first_row / job->heads, common = key_count(job, token);
    const i64 last_token = (band.first_row + band.rows - 1) / job->heads;
    const i64 begin = split * common / job->splits;
    const i64 end =
        split + 1 < job->splits ? (split + 1) * common / job->splits : key_count(job, last_token);
    Run run, ahead;
    find_keys(&run, job, token, begin, end);
    for (i64 first = begin; first < end; first += KEY_RUN, run = ahead) {
        find_keys(&ahead, job, token, first + KEY_RUN, end);
        if (job->rounds) round_and_attend(tiles, count, &keys, job->cache, &run, first, &ahead);
        else attend_entries(tiles, count, &keys, job->cache, 0, &run, first, &ahead);
    }
    if (job->splits == 1) write_rows(job, band, tiles);
}

static void merge_splits(const void *argument, i64 band) {
    const Decode *job = argument;
    Keys keys = widths(job);
    Queries *first = tile_at(job->partial, &keys, band * job->splits);
    // The last split has a key if any has, so merging into it keeps the largest score finite.
    Queries *tile = tile_at(first, &keys, job->splits - 1);
    for (i64 split = 0; split < job->splits - 1 && tile->sum[0][0] != 0; split++)
        merge(tile, tile_at(first, &keys, split), &keys);
    write_rows(job, job->bands[band], tile);
}

EXPORT void absorbed_attention(const Cache *cache, const Pages *pages, const int32_t *slots,
                               i64 slot_stride, const int32_t *counts, const float *q_latent,
                               const float *q_rope, i64 rope_token_stride, i64 rope_head_stride,
                               i64 tokens, i64 heads, i64 latent, double scale, i64 is_exact,
                               float *out, float *lse) {
    Decode job = {cache, pages, slots, counts, q_latent, q_rope, out, lse, slot_stride,
                  rope_token_stride, rope_head_stride, heads, latent, scale};
    job.rounds = !is_exact && rounding_pays() && can_round_entries(cache);
    const i64 tiles = CEIL_DIV(tokens * heads, TILE_QUERIES), threads = thread_count();
    if (!tiles) return;
    const i64 band_tiles = MAX(1, MIN(MAX_BAND_TILES, tiles / (threads * BANDS_PER_THREAD)));
    job.bands = scratch(SCRATCH_BANDS, (tiles + tokens) * sizeof(Band));
    const i64 bands = find_bands(&job, tokens, band_tiles * TILE_QUERIES);
    i64 longest = 0;
    for (i64 t = 0; t < tokens; t++) longest = MAX(longest, key_count(&job, t));
    // Contexts are split only when there are too few bands to keep the threads busy. Long ones
    // are split finer, so that no thread waits long for one that lost its core.
    const i64 wanted = CEIL_DIV(threads * MIN(BANDS_PER_THREAD, 1 + longest / 1024), bands);
    job.splits = threads == 1 ? 1 : MAX(1, MIN(wanted, longest / MIN_KEYS_PER_SPLIT));
    Keys keys = widths(&job);
    if (job.splits > 1) job.partial = scratch(SCRATCH_JOB, bands * job.splits * queries_bytes(&keys));
    parallel_for(bands * job.splits, attend_split, &job);
    if (job.splits > 1) parallel_for(bands, merge_splits, &job);
}
