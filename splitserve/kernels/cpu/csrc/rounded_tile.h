// A tile's attention in 16-bit integers, for keys that many tiles meet. Each query, key and value is
// scaled to a length of 32767 and rounded, so that no product of two can overflow. That errs by a
// fraction of what storing the vector in bfloat16 does.
#pragma once

#include "integer_simd.h"
#include "tile.h"

// Up to KEY_RUN keys and their values. A word has two codes, which one instruction multiplies.
typedef struct {
    // These are the lengths that the vectors had.
    float key_lengths[KEY_RUN], value_lengths[KEY_RUN];
    // These are the keys [KEY_RUN][key_words], each with its halves side by side, and then the
    // values [KEY_RUN / 2][value_words], of two neighbouring keys side by side.
    _Alignas(64) uint32_t words[];
} RoundedRun;

INLINE i64 key_words(const Keys *keys) { return CEIL_DIV(keys->key_width, 2); }

// An odd number of cache lines keeps the rows in different sets of the first-level cache.
INLINE i64 value_words(const Keys *keys) { return 16 * (CEIL_DIV(keys->value_width, 16) | 1); }

INLINE i64 rounded_run_bytes(const Keys *keys) {
    const i64 words = KEY_RUN * key_words(keys) + KEY_RUN / 2 * value_words(keys);
    return sizeof(RoundedRun) + words * sizeof(uint32_t);
}

// Integers are quicker than floats only on x86, and with AVX-512 only if it has VNNI.
INLINE bool rounding_pays(void) {
#ifdef __SSE2__
    return LANES < 16 || has_vnni();
#else
    return false;
#endif
}

// Call this once, when all of a tile's queries are set.
void round_queries(Queries *tile, const Keys *keys);
// Rounds at most KEY_RUN keys, from row `row`.
void round_keys(RoundedRun *rounded, const Keys *keys, i64 row, i64 count);
// Adds the first `count` of the rounded keys to the tile's softmax. The first is at `position`.
void attend_rounded(Queries *tile, const Keys *keys, const RoundedRun *rounded, i64 count,
                    i64 position);
