// Grouped-query attention. A tile's lanes are a group's heads, for as many tokens as fit.
#include "threads.h"
#include "tile.h"

typedef struct {
    // This describes the first group's keys. The strides below, in bytes, lead to the rest.
    const Cache *cache;
    const Pages *pages;
    const float *q;
    float *out;
    i64 group_stride, value_offset, q_stride, groups, members;
    float scale;
} Grouped;

// There is a task for each token and group. Those of a tile's first token do all its work.
static void attend_group(const void *argument, i64 task) {
    const Grouped *job = argument;
    const Pages *pages = job->pages;
    const i64 token = task / job->groups, group = task % job->groups, members = job->members;
    const int32_t *bounds = pages->query_starts + pages->sequence_of[token];
    const i64 together = MAX(1, TILE_QUERIES / members), tokens = MIN(together, bounds[1] - token);
    if ((token - bounds[0]) % together) return;
    Cache cache = *job->cache;
    cache.data += group * job->group_stride;
    const i64 width = cache.width, end = pages->positions[token] + tokens;
    const Keys keys = {.key_width = width, .value_width = width};
    Queries *tile = scratch(SCRATCH_TASK, queries_bytes(&keys));

    for (i64 start = 0; start < tokens * members; start += TILE_QUERIES) {
        const i64 lanes = MIN(TILE_QUERIES, tokens * members - start);
        const float *q[TILE_QUERIES];
        float *out[TILE_QUERIES];
        clear_queries(tile, &keys, lanes);
        for (i64 lane = 0; lane < lanes; lane++) {
            i64 t = token + (start + lane) / members, head = group * members + (start + lane) % members;
            q[lane] = job->q + t * job->q_stride + head * width;
            out[lane] = job->out + (t * job->groups * members + head) * width;
            tile->last_key[lane / LANES][lane % LANES] = pages->positions[t];
        }
        set_queries(tile, 0, q, lanes, width, job->scale);
        Run run, ahead;
        find_run(&run, &cache, table_of(pages, token), 0, end);
        for (i64 first = 0; first < end; first += KEY_RUN, run = ahead) {
            find_run(&ahead, &cache, table_of(pages, token), first + KEY_RUN, end);
            attend_entries(tile, 1, &keys, &cache, job->value_offset, &run, first, &ahead);
        }
        write_outputs(tile, &keys, out, lanes);
    }
}

EXPORT void grouped_attention(const Cache *cache, i64 group_stride, i64 value_offset,
                              const Pages *pages, const float *q, i64 q_stride, i64 tokens,
                              i64 groups, i64 members, double scale, float *out) {
    Grouped job = {cache, pages, q, out, group_stride, value_offset, q_stride, groups, members, scale};
    parallel_for(tokens * groups, attend_group, &job);
}
