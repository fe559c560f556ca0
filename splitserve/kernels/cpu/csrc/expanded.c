// MLA for prompts. A tile's lanes are one head's tokens, and keys are expanded from the entries.
#include "matmul.h"
#include "rounded_tile.h"
#include "threads.h"

#define EXPANDED_KEYS (4 * KEY_RUN)

typedef struct {
    const Cache *cache;
    const Pages *pages;
    const Matrix *key_up, *value_up;
    const float *q;
    float *out;
    i64 q_stride;
    float scale;
    bool rounds;
} Prefill;

// Fills `expanded` with one head's rows of [key without RoPE, RoPE key, value].
static void expand(const Prefill *job, i64 head, float *entries, i64 count, float *expanded,
                   const Keys *keys) {
    const i64 width = job->cache->width, latent = job->key_up->inputs, nope = job->key_up->outputs;
    Rows x = {entries, width, NULL};
    const Product products[2] = {{head, count, x, {expanded, keys->stride, NULL}},
                                 {head, count, x, {expanded + keys->key_width, keys->stride, NULL}}};
    multiply_both((const Matrix *[]){job->key_up, job->value_up}, products);
    for (i64 i = 0; i < count; i++)
        memcpy(expanded + i * keys->stride + nope, entries + i * width + latent,
               (width - latent) * sizeof(float));
}

// One head's queries for one sequence's chunk, which begins at position `prefix`.
typedef struct {
    i64 head, first_token, tokens, prefix;
    Keys keys;
    void *tiles;
} Head;

static void read_queries(const Prefill *job, const Head *head) {
    const Keys *keys = &head->keys;
    for (i64 start = 0; start < head->tokens; start += TILE_QUERIES) {
        Queries *tile = tile_at(head->tiles, keys, start / TILE_QUERIES);
        const i64 lanes = MIN(TILE_QUERIES, head->tokens - start);
        const float *q[TILE_QUERIES];
        clear_queries(tile, keys, lanes);
        for (i64 lane = 0; lane < lanes; lane++) {
            const i64 token = head->first_token + start + lane;
            q[lane] = job->q + token * job->q_stride + head->head * keys->key_width;
            tile->last_key[lane / LANES][lane % LANES] = head->prefix + start + lane;
        }
        set_queries(tile, 0, q, lanes, keys->key_width, job->scale);
        if (job->rounds) round_queries(tile, keys);
    }
}

// Adds the expanded keys from row `row`, which is at `position`, to every tile that sees any.
static void attend_run(const Prefill *job, const Head *head, i64 row, i64 count, i64 position) {
    const Keys *keys = &head->keys;
    RoundedRun rounded;
    if (job->rounds) round_keys(&rounded, keys, row, count);
    for (i64 start = 0; start < head->tokens; start += TILE_QUERIES) {
        Queries *tile = tile_at(head->tiles, keys, start / TILE_QUERIES);
        const i64 visible = MIN(count, head->prefix + start + TILE_QUERIES - position);
        if (visible <= 0) continue;
        if (job->rounds) attend_rounded(tile, keys, &rounded, visible, position, NULL);
        else attend(tile, keys, row, visible, position);
    }
}

static void write_results(const Prefill *job, const Head *head) {
    const Keys *keys = &head->keys;
    for (i64 start = 0; start < head->tokens; start += TILE_QUERIES) {
        const i64 lanes = MIN(TILE_QUERIES, head->tokens - start);
        float *out[TILE_QUERIES];
        for (i64 lane = 0; lane < lanes; lane++) {
            const i64 token = head->first_token + start + lane;
            out[lane] = job->out + (token * job->key_up->groups + head->head) * keys->value_width;
        }
        write_outputs(tile_at(head->tiles, keys, start / TILE_QUERIES), keys, out, lanes);
    }
}

static void prefill_head(const void *argument, i64 task) {
    const Prefill *job = argument;
    const Pages *pages = job->pages;
    const i64 heads = job->key_up->groups, sequence = task / heads, width = job->cache->width;
    Head head = {.head = task % heads, .first_token = pages->query_starts[sequence]};
    head.tokens = pages->query_starts[sequence + 1] - head.first_token;
    head.prefix = pages->positions[head.first_token];
    const i64 length = head.prefix + head.tokens;

    Keys *keys = &head.keys;
    keys->rope_width = width - job->key_up->inputs;
    keys->key_width = job->key_up->outputs + keys->rope_width;
    keys->value_width = job->value_up->outputs;
    keys->stride = keys->key_width + keys->value_width;
    const i64 tiles_bytes = CEIL_DIV(head.tokens, TILE_QUERIES) * queries_bytes(keys);
    const i64 rows_bytes = EXPANDED_KEYS * (width + keys->stride) * sizeof(float);
    head.tiles = scratch(SCRATCH_TASK, tiles_bytes + rows_bytes);
    float *entries = (float *)((char *)head.tiles + tiles_bytes);
    float *expanded = entries + EXPANDED_KEYS * width;
    keys->keys = expanded;
    keys->values = expanded + keys->key_width;

    read_queries(job, &head);
    for (i64 first = 0; first < length; first += EXPANDED_KEYS) {
        const i64 count = MIN(EXPANDED_KEYS, length - first);
        for (i64 row = 0; row < count; row += KEY_RUN) {
            Run run;
            find_run(&run, job->cache, table_of(pages, head.first_token), first + row, length);
            read_run(&run, job->cache, entries + row * width);
        }
        expand(job, head.head, entries, count, expanded, keys);
        for (i64 row = 0; row < count; row += KEY_RUN)
            attend_run(job, &head, row, MIN(KEY_RUN, count - row), first + row);
    }
    write_results(job, &head);
}

EXPORT void expanded_attention(const Cache *cache, const Pages *pages, i64 sequences,
                               const Matrix *key_up, const Matrix *value_up, const float *q,
                               i64 q_stride, double scale, i64 is_exact, float *out) {
    Prefill job = {cache, pages, key_up, value_up, q, out, q_stride, scale};
    job.rounds = !is_exact && rounding_pays();
    parallel_for(sequences * key_up->groups, prefill_head, &job);
}
