// The routine behind every kind of attention: a tile of queries, one to a vector lane, meets a run
// of keys under an online softmax. It needs no more memory for a longer context.
#pragma once

#include "cache.h"

#define TILE_ROWS (REGISTERS == 32 ? 8 : 6)
#define TILE_QUERIES (2 * LANES)
#define KEY_RUN (8 * TILE_ROWS)
// This many tiles fit the second-level cache together.
#define MAX_BAND_TILES 4

typedef struct {
    const int32_t *block_tables, *sequence_of, *positions, *query_starts;
    i64 table_stride;
} Pages;

typedef struct {
    vec largest[2], sum[2];
    // Only `round_queries` sets these.
    vec steps[2];
    ivec last_key[2];
    i64 vectors;
    // These are the queries [key width][vectors], and then the outputs [value width][vectors].
    vec columns[];
} Queries;

// Key i starts at keys + i * stride, and its value at values + i * stride.
typedef struct {
    const float *keys, *values;
    i64 stride, key_width, value_width;
    // This much of a key's end is MLA's RoPE key.
    i64 rope_width;
} Keys;

// A run lists the addresses of some cache entries.
typedef struct {
    const char *entries[KEY_RUN];
    i64 count, bytes;
} Run;

// Asks for the next run a few lines at a time, so that memory and arithmetic overlap.
typedef struct {
    const Run *run;
    i64 lines, entry, at;
} Fetch;

INLINE Fetch plan_fetch(const Run *run, i64 portions) {
    return (Fetch){run, CEIL_DIV(run->count * CEIL_DIV(run->bytes, 64), portions)};
}

INLINE void fetch_some(Fetch *next) {
    for (i64 i = 0; i < next->lines && next->entry < next->run->count; i++) {
        __builtin_prefetch(next->run->entries[next->entry] + next->at, 0, 2);
        if ((next->at += 64) >= next->run->bytes) next->entry++, next->at = 0;
    }
}

INLINE vec *outputs(Queries *tile, const Keys *keys) {
    return tile->columns + keys->key_width * tile->vectors;
}

INLINE i64 queries_bytes(const Keys *keys) {
    return sizeof(Queries) + (keys->key_width + keys->value_width) * 2 * sizeof(vec);
}

INLINE Queries *tile_at(void *tiles, const Keys *keys, i64 index) {
    return (Queries *)((char *)tiles + index * queries_bytes(keys));
}

INLINE const int32_t *table_of(const Pages *pages, i64 token) {
    return pages->block_tables + pages->sequence_of[token] * pages->table_stride;
}

// Finds the entries of positions `first` to `end`, or the first KEY_RUN of them.
void find_run(Run *run, const Cache *cache, const int32_t *table, i64 first, i64 end);
void read_run(const Run *run, const Cache *cache, float *to);

void clear_queries(Queries *tile, const Keys *keys, i64 count);
// Sets `width` elements of the first `count` lanes' queries, from element `first`.
void set_queries(Queries *tile, i64 first, const float *const *q, i64 count, i64 width, float scale);
// Multiplies at most KEY_RUN keys, from row `row`, with the queries, giving [count][vectors].
void score(const Queries *tile, const Keys *keys, i64 row, i64 count, vec *scores);
// Adds the products with RoPE keys, which are `count` rows of `rope_width`, to the scores.
void add_rope_scores(const Queries *tile, const Keys *keys, const float *ropes, i64 count,
                     vec *scores);
// Turns scores into weights, and gives the factor by which the outputs so far shrink.
void weigh(Queries *tile, vec *scores, i64 count, i64 position, vec *keep);
// Adds at most KEY_RUN keys to the tile's softmax. The first of them is at `position`.
void attend(Queries *tile, const Keys *keys, i64 row, i64 count, i64 position);
// Does the same for consecutive tiles and for cache entries that start with their key, and meanwhile
// prefetches `ahead`. It uses only the widths of `keys`. A value lies `value_offset` bytes on.
void attend_entries(Queries *band, i64 tiles, const Keys *keys, const Cache *cache, i64 value_offset,
                    const Run *run, i64 position, const Run *ahead);
// Adds to a tile what the same queries found among other keys.
void merge(Queries *tile, Queries *other, const Keys *keys);
void write_outputs(Queries *tile, const Keys *keys, float *const *out, i64 count);
