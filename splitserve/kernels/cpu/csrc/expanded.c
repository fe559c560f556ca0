// MLA for prompts. A tile's lanes are one head's tokens, and keys are expanded from the entries.
#include "matmul.h"
#include "threads.h"
#include "tile.h"

#define EXPANDED_KEYS (4 * KEY_RUN)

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
        Queries *tile = tile_at(memory, &keys, t / TILE_QUERIES);
        i64 lane = t % TILE_QUERIES;
        if (lane == 0) clear_queries(tile, &keys, MIN(TILE_QUERIES, tokens - t));
        const float *q = job->q + (first_token + t) * job->q_stride + head * keys.key_width;
        set_query(tile, lane, 0, q, keys.key_width, job->scale);
        tile->last_key[lane / LANES][lane % LANES] = prefix + t;
    }
    for (i64 first = 0; first < length; first += EXPANDED_KEYS) {
        i64 count = MIN(EXPANDED_KEYS, length - first);
        for (i64 row = 0; row < count; row += KEY_RUN) {
            Run run;
            find_run(&run, job->cache, table_of(pages, first_token), first + row, length);
            read_run(&run, job->cache, entries + row * width);
        }
        expand(job, head, entries, count, expanded, &keys);
        for (i64 t = 0; t < tiles; t++) {
            i64 visible = MIN(count, prefix + (t + 1) * TILE_QUERIES - first);
            for (i64 row = 0; row < visible; row += KEY_RUN)
                attend(tile_at(memory, &keys, t), &keys, row,
                       MIN(KEY_RUN, visible - row), first + row);
        }
    }
    for (i64 t = 0; t < tokens; t++)
        write_output(tile_at(memory, &keys, t / TILE_QUERIES), &keys, t % TILE_QUERIES,
                     job->out + ((first_token + t) * heads + head) * keys.value_width);
}

EXPORT void expanded_attention(const Cache *cache, const Pages *pages, i64 sequences,
                               const Matrix *key_up, const Matrix *value_up, const float *q,
                               i64 q_stride, double scale, float *out) {
    Prefill job = {cache, pages, key_up, value_up, q, out, q_stride, scale};
    parallel_for(sequences * key_up->groups, prefill_head, &job);
}
