// Cache entries, to and from float32.
#include "cache.h"

INLINE void widen(const bf16 *from, i64 count, float *restrict to) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load_bf16(from + i));
    for (; i < count; i++) to[i] = from_bf16(from[i]);
}

static void narrow(const float *from, i64 count, bf16 *restrict to) {
    for (i64 i = 0; i < count; i++) to[i] = to_bf16(from[i]);
}

INLINE i64 rope_offset(const Cache *cache) { return 4 * CEIL_DIV(cache->latent, FP8_BLOCK); }

INLINE i64 latent_offset(const Cache *cache) {
    return rope_offset(cache) + 2 * (cache->width - cache->latent);
}

INLINE void read_fp8(const Cache *cache, const char *entry, i64 first, i64 count, float *to) {
    const float *scales = (const float *)entry;
    const char *values = entry + latent_offset(cache);
    const i64 end = MIN(first + count, cache->latent), rope = MAX(first, cache->latent);
    for (i64 i = first; i < end; i += LANES) {
        char tail[LANES] = {0};
        const char *from = i + LANES <= end ? values + i : memcpy(tail, values + i, end - i);
        store_within(to + i - first, load_fp8(from) * (scales[i / FP8_BLOCK] * FP8_GAIN), end - i);
    }
    if (rope < first + count)
        widen((const bf16 *)(entry + rope_offset(cache)) + rope - cache->latent,
              first + count - rope, to + rope - first);
}

static void write_fp8(const Cache *cache, char *entry, const float *from) {
    uint8_t *values = (uint8_t *)entry + latent_offset(cache);
    // The padding is cleared, so that all ranks' copies agree.
    memset(entry + cache->entry_bytes - 4, 0, 4);
    for (i64 start = 0; start < cache->latent; start += FP8_BLOCK) {
        i64 end = MIN(cache->latent, start + FP8_BLOCK);
        float largest = 1e-30f;
        // A NaN is kept in the scale, because the values lose it.
        for (i64 i = start; i < end; i++)
            if (fabsf(from[i]) > largest || from[i] != from[i]) largest = fabsf(from[i]);
        float scale = ((float *)entry)[start / FP8_BLOCK] = largest / 448;
        for (i64 i = start; i < end; i++) values[i] = to_fp8(from[i] / scale);
    }
    narrow(from + cache->latent, cache->width - cache->latent,
           (bf16 *)(entry + rope_offset(cache)));
}

INLINE void read_part(const Cache *cache, const char *entry, i64 first, i64 count, float *to) {
    if (cache->type == FLOAT32) memcpy(to, (const float *)entry + first, count * sizeof(float));
    else if (cache->type == BFLOAT16) widen((const bf16 *)entry + first, count, to);
    else read_fp8(cache, entry, first, count, to);
}

void read_entry(const Cache *cache, const char *entry, float *to) {
    read_part(cache, entry, 0, cache->width, to);
}

void read_rope(const Cache *cache, const char *entry, float *to) {
    read_part(cache, entry, cache->latent, cache->width - cache->latent, to);
}

void read_slices(const Cache *cache, const char *const *entries, i64 rows, i64 offset, i64 first,
                 i64 count, float *restrict to) {
    // The usual case has a constant count, so the compiler unrolls it.
    if (count == SLICE && cache->type == BFLOAT16)
        for (i64 i = 0; i < rows; i++)
            widen((const bf16 *)(entries[i] + offset) + first, SLICE, to + i * SLICE);
    else
        for (i64 i = 0; i < rows; i++)
            read_part(cache, entries[i] + offset, first, count, to + i * SLICE);
}

void write_entry(const Cache *cache, char *entry, const float *from) {
    if (cache->type == FLOAT32) memcpy(entry, from, cache->width * sizeof(float));
    else if (cache->type == BFLOAT16) narrow(from, cache->width, (bf16 *)entry);
    else write_fp8(cache, entry, from);
}
