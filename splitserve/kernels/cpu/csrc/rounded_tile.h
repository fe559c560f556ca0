// A tile's attention in 16-bit integers, for results in bfloat16. Each query, key and value is
// scaled to a length of 32767 and rounded, so that no product of two can overflow. That errs by a
// fraction of what storing the vector in bfloat16 does. RoPE keys stay in floats, because a trained
// model's can be far larger than the rest of the key, which would then get few of the bits.
#pragma once

#include "integer_simd.h"
#include "tile.h"

// Up to KEY_RUN keys and their values. A word has two codes, which one instruction multiplies.
typedef struct {
    // These are the lengths that the vectors had.
    float key_lengths[KEY_RUN], value_lengths[KEY_RUN];
    // These are [KEY_RUN][key_words].
    uint32_t *keys;
    // These are [KEY_RUN / 2][value_words], with those of two neighbouring keys side by side.
    uint32_t *values;
    // These are [KEY_RUN][rope_width].
    float *ropes;
} RoundedRun;

// Integers are quicker than floats only on x86, and with AVX-512 only if it has VNNI.
INLINE bool rounding_pays(void) {
#ifdef __SSE2__
    return LANES < 16 || has_vnni();
#else
    return false;
#endif
}

// Other entries would take as long to round as their products would save.
INLINE bool can_round_entries(const Cache *cache) {
    return cache->type == BFLOAT16 && cache->latent % (2 * LANES) == 0;
}

// Call this once, when all of a tile's queries are set.
void round_queries(Queries *tile, const Keys *keys);
// Rounds at most KEY_RUN keys, from row `row`, into the calling thread's scratch.
void round_keys(RoundedRun *rounded, const Keys *keys, i64 row, i64 count);
// Does the same for cache entries, whose latent is also their value. It uses only `keys`' widths.
void round_entries(RoundedRun *rounded, const Keys *keys, const Cache *cache, const Run *run);
// Adds the first `count` of the rounded keys to the tile's softmax. The first is at `position`.
// Unless `next` is NULL, one portion of it is fetched for each TILE_ROWS of the values' width.
void attend_rounded(Queries *tile, const Keys *keys, const RoundedRun *rounded, i64 count,
                    i64 position, Fetch *next);
