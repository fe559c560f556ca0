// Products of narrow integers, several to each 32-bit lane of a vector.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "simd.h"

typedef int16_t short_vec __attribute__((vector_size(4 * LANES)));
typedef uint16_t ushort_vec __attribute__((vector_size(4 * LANES)));

// Adding this to a float leaves the nearest whole number in its low bits.
#define ROUNDER 0x1.8p23f

INLINE uint32_t rounded_bits(float x) {
    const float shifted = x + ROUNDER;
    uint32_t word;
    memcpy(&word, &shifted, sizeof word);
    return word;
}

INLINE bool has_vnni(void) {
#if defined(__AVX512F__) && defined(__F16C__)
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

// Each lane holds two 16-bit numbers. This adds both of their products to the lane's sum.
INLINE ivec add_pair_products(const bool vnni, ivec sums, ivec a, ivec b) {
#if defined(__AVX512F__) && defined(__F16C__)
    // As assembly, the instruction needs no build of its own.
    if (vnni) __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    else sums += (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
    __asm__("" : "+v"(sums));
#elif defined(__AVX2__) && defined(__F16C__)
    sums += (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    // This stops the compiler from reordering the additions, which would spill the products.
    __asm__("" : "+x"(sums));
#elif defined(__SSE2__) && LANES == 4
    sums += (ivec)_mm_madd_epi16((__m128i)a, (__m128i)b);
    __asm__("" : "+x"(sums));
#else
    const ivec low_a = (ivec)((uvec)a << 16) >> 16, low_b = (ivec)((uvec)b << 16) >> 16;
    sums += low_a * low_b + (a >> 16) * (b >> 16);
#endif
    return sums;
}

// Each lane holds four bytes, of which a's are unsigned. With VNNI, this adds their products to the
// lane's sum. Otherwise the lane has two 16-bit sums, which a whole group's products cannot overflow.
INLINE ivec add_quad_products(const bool vnni, ivec sums, ivec a, ivec b) {
    short_vec products;
#if defined(__AVX512F__) && defined(__F16C__)
    if (vnni) {
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
        return sums;
    }
    products = (short_vec)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && defined(__F16C__)
    products = (short_vec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
    const short_vec low_b = (short_vec)((ushort_vec)b << 8) >> 8;
    products = ((short_vec)a & 0xff) * low_b + ((short_vec)a >> 8) * ((short_vec)b >> 8);
#endif
    sums = (ivec)((short_vec)sums + products);
#ifdef __F16C__
    __asm__("" : "+v"(sums));
#endif
    return sums;
}

// The compiler would otherwise load an operand again for each product.
INLINE ivec in_register(ivec v) {
#ifdef __F16C__
    __asm__("" : "+v"(v));
#endif
    return v;
}

// Repeats 32 bits in every lane.
INLINE ivec repeat(const void *from) {
#if defined(__AVX2__) && defined(__F16C__) && LANES == 8
    // On AMD, only the form for floats leaves the arithmetic units free.
    return (ivec)_mm256_broadcast_ss(from);
#else
    int32_t bits;
    memcpy(&bits, from, sizeof bits);
    return bits + (ivec){0};
#endif
}
