// Vectors of floats, written with the compiler's vector extensions so that one source serves
// every instruction set.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// Expands CALL(n) with `rows`, at most TILE_ROWS, as a constant, so that sums stay in registers.
#define WITH_CONSTANT_ROWS(rows, CALL)      \
    switch (rows) {                         \
    case 1: CALL(1); break;                 \
    case 2: CALL(2); break;                 \
    case 3: CALL(3); break;                 \
    case 4: CALL(4); break;                 \
    case 5: CALL(5); break;                 \
    case 6: CALL(6); break;                 \
    case 7: CALL(MIN(7, TILE_ROWS)); break; \
    default: CALL(TILE_ROWS);               \
    }

typedef int64_t i64;
typedef uint16_t bf16;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

enum { FLOAT32, BFLOAT16, FP8, FP4, INT8, INT4 };

#define FP8_BLOCK 128
#define FP4_BLOCK 32
#define INT_GROUP 32

INLINE i64 element_bytes(i64 type) { return type == FP8 ? 1 : type == BFLOAT16 ? 2 : 4; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// Stores the lanes that fit in `room` floats, which may be none.
INLINE void store_within(float *to, vec v, i64 room) {
    if (room >= LANES) store(to, v);
    else for (i64 i = 0; i < room; i++) to[i] = v[i];
}

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec vec_max(vec a, vec b) { return choose(a > b, a, b); }

INLINE float vec_sum(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where a short Taylor series is exact to rounding.
// Below -80 it gives zero, which keeps slow subnormal numbers out of later products.
INLINE vec vec_exp(vec x) {
    // Adding this leaves a whole number in the low bits.
    const float rounder = 0x1.8p23f;
    ivec vanishes = x < -80.0f;
    x = choose(x > 88.0f, splat(88.0f), x);
    vec shifted = x * (float)M_LOG2E + rounder;
    vec n = shifted - rounder;
    // The two constants add up to ln(2), more exactly than one float could.
    vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    vec series = splat(1.0f / 720);
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(vanishes, splat(0), series * power);
}

INLINE vec vec_silu(vec x) { return x / (1.0f + vec_exp(-x)); }

INLINE float from_bf16(bf16 x) {
    uint32_t bits = (uint32_t)x << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE vec load_bf16(const bf16 *from) {
#if defined(__AVX512F__) && defined(__F16C__)
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#elif defined(__AVX2__) && defined(__F16C__)
    return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
#else
    uvec bits;
    for (int i = 0; i < LANES; i++) bits[i] = from[i];
    return (vec)(bits << 16);
#endif
}

// Widens 2 * LANES numbers: the even ones with a shift, and the odd ones with a mask.
INLINE void load_bf16_pairs(const void *from, vec halves[2]) {
    halves[0] = (vec)((uvec)load(from) << 16);
    halves[1] = (vec)((uvec)load(from) & 0xffff0000);
}

INLINE uvec load_bytes(const void *from) {
#if defined(__AVX512F__) && defined(__F16C__)
    return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#elif defined(__AVX2__) && defined(__F16C__)
    return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#else
    uvec bytes;
    for (int i = 0; i < LANES; i++) bytes[i] = ((const uint8_t *)from)[i];
    return bytes;
#endif
}

// Widens the e2m1 value in each lane's low four bits. Codes 0 and 1 are 0 and a half.
INLINE vec from_fp4(uvec codes) {
    ivec size = (ivec)codes & 7;
    ivec bits = (size > 0) & (((size & (size > 1)) << 22) + (126 << 23));
    return (vec)((uvec)bits | (codes & 8) << 28);
}

INLINE bf16 to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    // Ties round to even.
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Widens e4m3 to its value / FP8_GAIN. Its bits, shifted, are a half float 2^8 times smaller, and
// processors widen subnormal halves at full speed.
#define FP8_GAIN 0x1p8f
INLINE vec load_fp8(const void *from) {
#if defined(__AVX512F__) && defined(__F16C__)
    __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(bits, _mm256_set1_epi16(~0x4000)));
#elif defined(__AVX2__) && defined(__F16C__)
    __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(bits, _mm_set1_epi16(~0x4000)));
#else
    ivec bits;
    for (int i = 0; i < LANES; i++) bits[i] = ((const int8_t *)from)[i];
    return (vec)((uvec)bits << 20 & 0x87f00000) * (0x1p120f / FP8_GAIN);
#endif
}

// This needs |x| <= 448. Scaling lines the exponents up, and then ties go to even.
INLINE uint8_t to_fp8(float x) {
    float small = fabsf(x) * 0x1p-120f;
    uint32_t bits;
    memcpy(&bits, &small, sizeof bits);
    return (signbit(x) ? 0x80 : 0) | ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20 & 0x7f);
}
