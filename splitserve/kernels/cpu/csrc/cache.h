#pragma once

#include "simd.h"

// One layer of the paged cache. An entry is a token's latent, then its RoPE key.
typedef struct {
    char *data;
    i64 type, block_stride, block_size, width;  // the stride counts elements
} Cache;

INLINE void *cache_entry(const Cache *cache, i64 block, i64 offset) {
    return cache->data +
           (block * cache->block_stride + offset * cache->width) * element_bytes(cache->type);
}

INLINE void read_entry(const Cache *cache, const void *entry, float *restrict to) {
    if (cache->type == FLOAT32) memcpy(to, entry, cache->width * sizeof(float));
    else for (i64 i = 0; i < cache->width; i++) to[i] = from_bf16(((const bf16 *)entry)[i]);
}

INLINE void write_entry(const Cache *cache, void *restrict entry, const float *from) {
    if (cache->type == FLOAT32) memcpy(entry, from, cache->width * sizeof(float));
    else for (i64 i = 0; i < cache->width; i++) ((bf16 *)entry)[i] = to_bf16(from[i]);
}
