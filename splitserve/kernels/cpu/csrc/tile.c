#include "tile.h"

void find_run(Run *run, const Cache *cache, const int32_t *table, i64 first, i64 end) {
    const i64 size = cache->block_size;
    run->count = MAX(0, MIN(KEY_RUN, end - first));
    run->bytes = cache->entry_bytes;
    for (i64 i = 0; i < run->count; i++)
        run->entries[i] = cache_entry(cache, table[(first + i) / size], (first + i) % size);
}

void read_run(const Run *run, const Cache *cache, float *to) {
    for (i64 i = 0; i < run->count; i++) read_entry(cache, run->entries[i], to + i * cache->width);
}

void clear_queries(Queries *tile, const Keys *keys, i64 count) {
    tile->vectors = CEIL_DIV(count, LANES);
    memset(tile->columns, 0, (keys->key_width + keys->value_width) * tile->vectors * sizeof(vec));
    for (int v = 0; v < 2; v++) {
        tile->largest[v] = splat(-INFINITY);
        tile->sum[v] = splat(0);
        tile->last_key[v] = INT32_MAX + (ivec){0};
    }
}

// Takes lanes from `a` and `b` in turn, from lane `first` on.
INLINE vec zip(vec a, vec b, int first) {
#ifdef __clang__
    vec zipped;
    UNROLL for (int i = 0; i < LANES; i++) zipped[i] = (i % 2 ? b : a)[first + i / 2];
    return zipped;
#else
    // GCC would not see that the loop above is one instruction.
    ivec lanes;
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i % 2 * LANES + first + i / 2;
    return __builtin_shuffle(a, b, lanes);
#endif
}

// Each round zips the first half of the vectors with the second.
INLINE void transpose(vec square[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLL for (int v = 0; v < LANES; v++)
            zipped[v] = zip(square[v / 2], square[(LANES + v) / 2], v % 2 * LANES / 2);
        memcpy(square, zipped, sizeof zipped);
    }
}

// Here and in `write_outputs`, the tile is passed over once, as it may not fit the first-level cache.
void set_queries(Queries *tile, i64 first, const float *const *q, i64 count, i64 width, float scale) {
    vec *columns = tile->columns + first * tile->vectors;
    i64 i = 0;
    for (; i + LANES <= width; i += LANES)
        for (i64 v = 0; v < tile->vectors; v++) {
            vec square[LANES];
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const i64 query = v * LANES + lane;
                square[lane] = query < count ? load(q[query] + i) * scale : splat(0);
            }
            transpose(square);
            UNROLL for (int k = 0; k < LANES; k++) columns[(i + k) * tile->vectors + v] = square[k];
        }
    for (; i < width; i++) {
        float *to = (float *)(columns + i * tile->vectors);
        for (i64 query = 0; query < count; query++) to[query] = q[query][i] * scale;
    }
}

// c[r] = c[r] * keep + sum over k of a[r * a_row + k * a_step] * b[k]; no `keep` means zero.
// With one vector, even and odd k have sums of their own, or each addition would wait for the last.
INLINE void mix_tile(const int rows, const int vectors, const float *a, i64 a_row, i64 a_step,
                     const vec *b, i64 depth, const vec *keep, vec *c) {
    vec sums[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++)
            sums[r][v] = keep && v < vectors ? c[r * vectors + v] * keep[v] : splat(0);
    const int odd = vectors == 1;
    i64 k = 0;
    for (; k + odd < depth; k += 1 + odd)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 2; v++)
                sums[r][v] += b[k * vectors + v] * a[r * a_row + (k + v * odd) * a_step];
    UNROLL for (int r = 0; r < rows; r++) {
        if (odd) sums[r][0] += k < depth ? sums[r][1] + b[k] * a[r * a_row + k * a_step] : sums[r][1];
        UNROLL for (int v = 0; v < vectors; v++) c[r * vectors + v] = sums[r][v];
    }
}

INLINE void mix(i64 rows, i64 vectors, const float *a, i64 a_row, i64 a_step, const vec *b,
                i64 depth, const vec *keep, vec *c, Fetch *next) {
#define TILE(ROWS, VECTORS) \
    mix_tile(ROWS, VECTORS, a + r * a_row, a_row, a_step, b, depth, keep, c + r * VECTORS)
#define CALL(ROWS) (vectors == 2 ? TILE(ROWS, 2) : TILE(ROWS, 1))
    for (i64 r = 0; r < rows; r += TILE_ROWS) {
        if (next) fetch_some(next);
        WITH_CONSTANT_ROWS(MIN(TILE_ROWS, rows - r), CALL)
    }
#undef CALL
#undef TILE
}

void score(const Queries *tile, const Keys *keys, i64 row, i64 count, vec *scores) {
    mix(count, tile->vectors, keys->keys + row * keys->stride, keys->stride, 1, tile->columns,
        keys->key_width, NULL, scores, NULL);
}

void add_rope_scores(const Queries *tile, const Keys *keys, const float *ropes, i64 count,
                     vec *scores) {
    const vec ones[2] = {splat(1), splat(1)};
    const vec *queries = tile->columns + (keys->key_width - keys->rope_width) * tile->vectors;
    mix(count, tile->vectors, ropes, keys->rope_width, 1, queries, keys->rope_width, ones, scores,
        NULL);
}

void weigh(Queries *tile, vec *scores, i64 count, i64 position, vec *keep) {
    const i64 vectors = tile->vectors;
    for (i64 v = 0; v < vectors; v++) {
        vec largest = tile->largest[v], sum = splat(0);
        for (i64 i = 0; i < count; i++) {
            vec *score = &scores[i * vectors + v];
            *score = choose(tile->last_key[v] < (int32_t)(position + i), splat(-INFINITY), *score);
            largest = vec_max(largest, *score);
        }
        for (i64 i = 0; i < count; i++)
            sum += scores[i * vectors + v] = vec_exp(scores[i * vectors + v] - largest);
        keep[v] = vec_exp(tile->largest[v] - largest);
        tile->sum[v] = tile->sum[v] * keep[v] + sum;
        tile->largest[v] = largest;
    }
}

void attend(Queries *tile, const Keys *keys, i64 row, i64 count, i64 position) {
    vec scores[KEY_RUN * 2], keep[2];
    score(tile, keys, row, count, scores);
    weigh(tile, scores, count, position, keep);
    mix(keys->value_width, tile->vectors, keys->values + row * keys->stride, 1, keys->stride,
        scores, count, keep, outputs(tile, keys), NULL);
}

// Entries are widened a slice at a time, and twice if need be. A whole run of floats would not fit
// the first-level cache, and waiting for the second costs more than the arithmetic.
void attend_entries(Queries *band, i64 tiles, const Keys *keys, const Cache *cache, i64 value_offset,
                    const Run *run, i64 position, const Run *ahead) {
    const i64 count = run->count;
    const i64 fetches = CEIL_DIV(keys->key_width, SLICE) * (KEY_RUN / TILE_ROWS) +
                        keys->value_width / TILE_ROWS;
    Fetch next = plan_fetch(ahead, fetches * tiles);
    _Alignas(64) float slice[KEY_RUN * SLICE];
    const vec ones[2] = {splat(1), splat(1)};
    vec scores[MAX_BAND_TILES][KEY_RUN * 2], keep[MAX_BAND_TILES][2];
    for (i64 at = 0; at < keys->key_width; at += SLICE) {
        const i64 width = MIN(SLICE, keys->key_width - at);
        read_slices(cache, run->entries, count, 0, at, width, slice);
        for (i64 t = 0; t < tiles; t++) {
            const Queries *tile = tile_at(band, keys, t);
            mix(count, tile->vectors, slice, SLICE, 1, tile->columns + at * tile->vectors, width,
                at ? ones : NULL, scores[t], &next);
        }
    }
    for (i64 t = 0; t < tiles; t++) weigh(tile_at(band, keys, t), scores[t], count, position, keep[t]);
    for (i64 at = 0; at < keys->value_width; at += SLICE) {
        const i64 width = MIN(SLICE, keys->value_width - at);
        read_slices(cache, run->entries, count, value_offset, at, width, slice);
        for (i64 t = 0; t < tiles; t++) {
            Queries *tile = tile_at(band, keys, t);
            mix(width, tile->vectors, slice, 1, SLICE, scores[t], count, keep[t],
                outputs(tile, keys) + at * tile->vectors, &next);
        }
    }
}

void merge(Queries *tile, Queries *other, const Keys *keys) {
    vec *out = outputs(tile, keys), *other_out = outputs(other, keys);
    for (i64 v = 0; v < tile->vectors; v++) {
        vec largest = vec_max(tile->largest[v], other->largest[v]);
        vec mine = vec_exp(tile->largest[v] - largest);
        vec theirs = vec_exp(other->largest[v] - largest);
        tile->largest[v] = largest;
        tile->sum[v] = tile->sum[v] * mine + other->sum[v] * theirs;
        for (i64 i = v; i < keys->value_width * tile->vectors; i += tile->vectors)
            out[i] = out[i] * mine + other_out[i] * theirs;
    }
}

void write_outputs(Queries *tile, const Keys *keys, float *const *out, i64 count) {
    vec scales[2];
    for (int v = 0; v < 2; v++) scales[v] = choose(tile->sum[v] == 0, splat(0), 1 / tile->sum[v]);
    const vec *columns = outputs(tile, keys);
    for (i64 i = 0; i < keys->value_width; i += LANES)
        for (i64 v = 0; v < tile->vectors; v++) {
            const i64 room = keys->value_width - i;
            vec square[LANES];
            UNROLL for (int k = 0; k < LANES; k++)
                square[k] = k < room ? columns[(i + k) * tile->vectors + v] * scales[v] : splat(0);
            transpose(square);
            for (i64 lane = 0; lane < MIN(LANES, count - v * LANES); lane++)
                store_within(out[v * LANES + lane] + i, square[lane], room);
        }
}
