// Both forms of MLA, on one routine: a tile of queries, one to a vector lane, meets a run of keys
// under a running softmax. When decoding, the lanes are a token's heads and the keys are cache
// entries. In prefill, the lanes are a head's tokens and the keys are expanded from the entries.
// Neither reads past a sequence's end, and neither needs more memory for a longer context.
#include "cache.h"
#include "matmul.h"
#include "threads.h"

#define TILE_ROWS (REGISTERS == 32 ? 8 : 6)
#define TILE_QUERIES (2 * LANES)
#define KEY_RUN (8 * TILE_ROWS)
#define EXPANDED_KEYS (4 * KEY_RUN)
#define MIN_KEYS_PER_SPLIT 128

typedef struct {
    const int32_t *block_tables, *sequence_of, *positions, *query_starts;
    i64 table_stride;
} Pages;

typedef struct {
    vec largest[2], sum[2];
    ivec last_key[2];
    i64 vectors;
    vec columns[];  // the queries [key width][vectors], then the outputs [value width][vectors]
} Queries;

// Key i starts at keys + i * stride, and its value at values + i * stride.
typedef struct {
    const float *keys, *values;
    i64 stride, key_width, value_width;
} Keys;

INLINE i64 queries_bytes(const Keys *keys) {
    return sizeof(Queries) + (keys->key_width + keys->value_width) * 2 * sizeof(vec);
}

INLINE vec *outputs(Queries *tile, const Keys *keys) {
    return tile->columns + keys->key_width * tile->vectors;
}

static void clear_queries(Queries *tile, const Keys *keys, i64 count) {
    tile->vectors = CEIL_DIV(count, LANES);
    memset(tile->columns, 0, (keys->key_width + keys->value_width) * tile->vectors * sizeof(vec));
    for (int v = 0; v < 2; v++) {
        tile->largest[v] = splat(-INFINITY);
        tile->sum[v] = splat(0);
        tile->last_key[v] = INT32_MAX + (ivec){0};
    }
}

static void set_query(Queries *tile, i64 lane, i64 first, const float *q, i64 width, float scale) {
    float *to = (float *)(tile->columns + first * tile->vectors) + lane;
    for (i64 i = 0; i < width; i++) to[i * tile->vectors * LANES] = q[i] * scale;
}

// c[r] = c[r] * keep + sum over k of a[r * a_row + k * a_step] * b[k]; no `keep` means zero.
INLINE void mix_tile(const int rows, const int vectors, const float *a, i64 a_row, i64 a_step,
                     const vec *b, i64 depth, const vec *keep, vec *c) {
    vec sums[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = keep ? c[r * vectors + v] * keep[v] : splat(0);
    for (i64 k = 0; k < depth; k++)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] += b[k * vectors + v] * a[r * a_row + k * a_step];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) c[r * vectors + v] = sums[r][v];
}

INLINE void mix(i64 rows, i64 vectors, const float *a, i64 a_row, i64 a_step, const vec *b,
                i64 depth, const vec *keep, vec *c) {
#define TILE(ROWS, VECTORS) \
    mix_tile(ROWS, VECTORS, a + r * a_row, a_row, a_step, b, depth, keep, c + r * VECTORS)
#define CALL(ROWS) (vectors == 2 ? TILE(ROWS, 2) : TILE(ROWS, 1))
    for (i64 r = 0; r < rows; r += TILE_ROWS) WITH_CONSTANT_ROWS(MIN(TILE_ROWS, rows - r), CALL)
#undef CALL
#undef TILE
}

// Takes in at most KEY_RUN keys, from row `row` of `keys`, the first of which is at `position`.
static void attend(Queries *tile, const Keys *keys, i64 row, i64 count, i64 position) {
    const i64 vectors = tile->vectors, stride = keys->stride;
    vec scores[KEY_RUN * 2], keep[2];
    mix(count, vectors, keys->keys + row * stride, stride, 1, tile->columns, keys->key_width, NULL,
        scores);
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
    mix(keys->value_width, vectors, keys->values + row * stride, 1, stride, scores, count, keep,
        outputs(tile, keys));
}

// Adds to a tile what the same queries found among other keys.
static void merge(Queries *tile, Queries *other, const Keys *keys) {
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

static void write_outputs(Queries *tile, const Keys *keys, i64 count, float *out, i64 stride) {
    const float *from = (const float *)outputs(tile, keys);
    for (i64 lane = 0; lane < count; lane++) {
        float scale = 1 / tile->sum[lane / LANES][lane % LANES];
        for (i64 i = 0; i < keys->value_width; i++)
            out[lane * stride + i] = from[i * tile->vectors * LANES + lane] * scale;
    }
}

static void gather_entries(const Cache *cache, const int32_t *table, i64 first, i64 count,
                           float *to) {
    for (i64 i = 0; i < count; i++) {
        i64 block = table[(first + i) / cache->block_size], offset = (first + i) % cache->block_size;
        read_entry(cache, cache_entry(cache, block, offset), to + i * cache->width);
    }
}

typedef struct {
    const Cache *cache;
    const Pages *pages;
    const float *q_latent, *q_rope;
    float *out;
    char *partial;  // a Queries for each task, when contexts are split
    i64 rope_token_stride, rope_head_stride, heads, latent, splits;
    float scale;
} Decode;

INLINE Keys entries_as_keys(const Decode *job, const float *entries) {
    return (Keys){entries, entries, job->cache->width, job->cache->width, job->latent};
}

static void write_heads(const Decode *job, Queries *tile, i64 tile_index) {
    Keys keys = entries_as_keys(job, NULL);
    i64 tiles = CEIL_DIV(job->heads, TILE_QUERIES), head = tile_index % tiles * TILE_QUERIES;
    float *out = job->out + (tile_index / tiles * job->heads + head) * job->latent;
    write_outputs(tile, &keys, MIN(TILE_QUERIES, job->heads - head), out, job->latent);
}

static void decode_split(const void *argument, i64 task) {
    const Decode *job = argument;
    const i64 tiles = CEIL_DIV(job->heads, TILE_QUERIES), tile_index = task / job->splits;
    const i64 token = tile_index / tiles, first_head = tile_index % tiles * TILE_QUERIES;
    const i64 heads = MIN(TILE_QUERIES, job->heads - first_head), width = job->cache->width;
    Keys keys = entries_as_keys(job, NULL);
    char *memory = scratch(SCRATCH_TASK, queries_bytes(&keys) + KEY_RUN * width * sizeof(float));
    float *entries = (float *)(memory + queries_bytes(&keys));
    keys = entries_as_keys(job, entries);

    Queries *tile = (Queries *)(job->splits > 1 ? job->partial + task * queries_bytes(&keys) : memory);
    clear_queries(tile, &keys, heads);
    for (i64 lane = 0, head = first_head; lane < heads; lane++, head++) {
        const float *latent = job->q_latent + (token * job->heads + head) * job->latent;
        const float *rope =
            job->q_rope + token * job->rope_token_stride + head * job->rope_head_stride;
        set_query(tile, lane, 0, latent, job->latent, job->scale);
        set_query(tile, lane, job->latent, rope, width - job->latent, job->scale);
    }
    const Pages *pages = job->pages;
    const int32_t *table = pages->block_tables + pages->sequence_of[token] * pages->table_stride;
    const i64 length = pages->positions[token] + 1, split = task % job->splits;
    const i64 end = (split + 1) * length / job->splits;
    for (i64 first = split * length / job->splits; first < end; first += KEY_RUN) {
        gather_entries(job->cache, table, first, MIN(KEY_RUN, end - first), entries);
        attend(tile, &keys, 0, MIN(KEY_RUN, end - first), first);
    }
    if (job->splits == 1) write_heads(job, tile, tile_index);
}

static void merge_splits(const void *argument, i64 tile_index) {
    const Decode *job = argument;
    Keys keys = entries_as_keys(job, NULL);
    char *first = job->partial + tile_index * job->splits * queries_bytes(&keys);
    // The last split is never empty, so merging into it keeps the largest score finite.
    Queries *tile = (Queries *)(first + (job->splits - 1) * queries_bytes(&keys));
    for (i64 split = 0; split < job->splits - 1; split++)
        merge(tile, (Queries *)(first + split * queries_bytes(&keys)), &keys);
    write_heads(job, tile, tile_index);
}

EXPORT void absorbed_attention(const Cache *cache, const Pages *pages, const float *q_latent,
                               const float *q_rope, i64 rope_token_stride, i64 rope_head_stride,
                               i64 tokens, i64 heads, i64 latent, double scale, float *out) {
    i64 tiles = tokens * CEIL_DIV(heads, TILE_QUERIES), longest = 0;
    if (!tiles) return;
    for (i64 t = 0; t < tokens; t++) longest = MAX(longest, pages->positions[t] + 1);
    // Contexts are split only when there are too few tokens to keep the threads busy.
    i64 wanted = thread_count() == 1 ? 1 : CEIL_DIV(2 * thread_count(), tiles);
    Decode job = {cache, pages, q_latent, q_rope, out, NULL, rope_token_stride, rope_head_stride,
                  heads, latent, MIN(wanted, CEIL_DIV(longest, MIN_KEYS_PER_SPLIT)), scale};
    Keys keys = entries_as_keys(&job, NULL);
    if (job.splits > 1) job.partial = scratch(SCRATCH_JOB, tiles * job.splits * queries_bytes(&keys));
    parallel_for(tiles * job.splits, decode_split, &job);
    if (job.splits > 1) parallel_for(tiles, merge_splits, &job);
}

typedef struct {
    const Cache *cache;
    const Pages *pages;
    const Matrix *key_up, *value_up;
    const float *q;
    float *out;
    i64 q_stride;
    float scale;
} Prefill;

// Fills `expanded` with one head's rows of [key without RoPE, RoPE key, value].
static void expand(const Prefill *job, i64 head, float *entries, i64 count, float *expanded,
                   const Keys *keys) {
    const i64 width = job->cache->width, latent = job->key_up->inputs, nope = job->key_up->outputs;
    Rows x = {entries, width, NULL};
    multiply(job->key_up, &(Product){head, count, x, {expanded, keys->stride, NULL}});
    multiply(job->value_up,
             &(Product){head, count, x, {expanded + keys->key_width, keys->stride, NULL}});
    for (i64 i = 0; i < count; i++)
        memcpy(expanded + i * keys->stride + nope, entries + i * width + latent,
               (width - latent) * sizeof(float));
}

static void prefill_head(const void *argument, i64 task) {
    const Prefill *job = argument;
    const Pages *pages = job->pages;
    const i64 heads = job->key_up->groups, sequence = task / heads, head = task % heads;
    const i64 first_token = pages->query_starts[sequence];
    const i64 tokens = pages->query_starts[sequence + 1] - first_token;
    const i64 prefix = pages->positions[first_token], length = prefix + tokens;
    const i64 width = job->cache->width, tiles = CEIL_DIV(tokens, TILE_QUERIES);

    Keys keys = {.key_width = job->key_up->outputs + width - job->key_up->inputs,
                 .value_width = job->value_up->outputs};
    keys.stride = keys.key_width + keys.value_width;
    const i64 tile_bytes = queries_bytes(&keys);
    char *memory = scratch(SCRATCH_TASK, tiles * tile_bytes +
                                             EXPANDED_KEYS * (width + keys.stride) * sizeof(float));
    float *entries = (float *)(memory + tiles * tile_bytes);
    float *expanded = entries + EXPANDED_KEYS * width;
    keys.keys = expanded;
    keys.values = expanded + keys.key_width;

    for (i64 t = 0; t < tokens; t++) {
        Queries *tile = (Queries *)(memory + t / TILE_QUERIES * tile_bytes);
        i64 lane = t % TILE_QUERIES;
        if (lane == 0) clear_queries(tile, &keys, MIN(TILE_QUERIES, tokens - t));
        const float *q = job->q + (first_token + t) * job->q_stride + head * keys.key_width;
        set_query(tile, lane, 0, q, keys.key_width, job->scale);
        tile->last_key[lane / LANES][lane % LANES] = prefix + t;
    }
    for (i64 first = 0; first < length; first += EXPANDED_KEYS) {
        i64 count = MIN(EXPANDED_KEYS, length - first);
        gather_entries(job->cache, pages->block_tables + sequence * pages->table_stride, first,
                       count, entries);
        expand(job, head, entries, count, expanded, &keys);
        for (i64 t = 0; t < tiles; t++) {
            i64 visible = MIN(count, prefix + (t + 1) * TILE_QUERIES - first);
            for (i64 row = 0; row < visible; row += KEY_RUN)
                attend((Queries *)(memory + t * tile_bytes), &keys, row,
                       MIN(KEY_RUN, visible - row), first + row);
        }
    }
    for (i64 t = 0; t < tokens; t += TILE_QUERIES)
        write_outputs((Queries *)(memory + t / TILE_QUERIES * tile_bytes), &keys,
                      MIN(TILE_QUERIES, tokens - t),
                      job->out + ((first_token + t) * heads + head) * keys.value_width,
                      heads * keys.value_width);
}

EXPORT void expanded_attention(const Cache *cache, const Pages *pages, i64 sequences,
                               const Matrix *key_up, const Matrix *value_up, const float *q,
                               i64 q_stride, double scale, float *out) {
    Prefill job = {cache, pages, key_up, value_up, q, out, q_stride, scale};
    parallel_for(sequences * key_up->groups, prefill_head, &job);
}
