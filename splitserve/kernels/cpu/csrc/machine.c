// What this processor can do: its instruction sets, and the ceilings that benchmarks quote.
#include "bfloat.h"
#include "threads.h"

// Returns 0 for portable, 1 for AVX2, 2 for AVX-512.
EXPORT i64 instruction_set_level(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512vl"));
#else
    return 0;
#endif
}

EXPORT i64 reads_compact_panels(void) { return bfloat_pays(); }

#define READ_STREAMS 4

// Writing results here keeps the compiler from dropping the measured work.
static volatile float sink;

typedef struct {
    const char *memory;
    i64 stream_bytes;
} Reading;

static void read_streams(const void *argument, i64 task) {
    const Reading *job = argument;
    const char *from = job->memory + task * READ_STREAMS * job->stream_bytes;
    uvec seen = {0};
    for (i64 at = 0; at < job->stream_bytes; at += sizeof(vec))
        UNROLL for (int s = 0; s < READ_STREAMS; s++)
            seen ^= (uvec)load(from + s * job->stream_bytes + at);
    sink = vec_sum((vec)seen);
}

// Reads memory and does nothing else. Returns the bytes read.
EXPORT i64 read_memory(const char *memory, i64 bytes) {
    i64 tasks = 8 * thread_count();
    Reading job = {memory, bytes / (tasks * READ_STREAMS) / sizeof(vec) * sizeof(vec)};
    parallel_for(tasks, read_streams, &job);
    return tasks * READ_STREAMS * job.stream_bytes;
}

static void multiply_add_chains(const void *argument, i64 task) {
    const i64 rounds = *(const i64 *)argument;
    if (bfloat_pays()) {
        sink = multiply_bfloat_chains(rounds);
        return;
    }
    vec chains[CHAINS], factor = splat(1.0f / (task + 2)), total = splat(0);
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = splat(c + task);
    for (i64 round = 0; round < rounds; round++)
        UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * factor + factor;
    UNROLL for (int c = 0; c < CHAINS; c++) total += chains[c];
    sink = vec_sum(total);
}

// Multiplies and adds in registers, as a product of bfloat16 weights would, and does nothing else.
// Returns the operations done.
EXPORT i64 multiply_add(i64 rounds) {
    i64 tasks = 8 * thread_count();
    parallel_for(tasks, multiply_add_chains, &rounds);
    const i64 products_in_a_lane = bfloat_pays() ? 2 : 1;
    return tasks * rounds * CHAINS * LANES * products_in_a_lane * 2;
}
