#pragma once

#include "simd.h"

// A slice of an entry is a whole number of tiles, and of vectors.
#define SLICE (REGISTERS == 32 ? 64 : 48)

// One layer of the paged cache. An entry is a token's latent, then its RoPE key. In FP8 it is a
// scale for each FP8_BLOCK of the latent, then the RoPE key in bf16, then the latent.
typedef struct {
    char *data;
    i64 type, block_stride, block_size, entry_bytes, latent, width;
} Cache;

INLINE char *cache_entry(const Cache *cache, i64 block, i64 offset) {
    return cache->data + block * cache->block_stride + offset * cache->entry_bytes;
}

INLINE char *slot_entry(const Cache *cache, i64 slot) {
    return cache_entry(cache, slot / cache->block_size, slot % cache->block_size);
}

void read_entry(const Cache *cache, const char *entry, float *to);
void read_rope(const Cache *cache, const char *entry, float *to);
// Reads up to SLICE values of what lies `offset` bytes into each entry, as rows of SLICE floats. In
// FP8, `first` is a multiple of LANES.
void read_slices(const Cache *cache, const char *const *entries, i64 rows, i64 offset, i64 first,
                 i64 count, float *to);
void write_entry(const Cache *cache, char *entry, const float *from);
