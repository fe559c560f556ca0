// Products of compact bfloat16 panels. Unless a matrix is exact, its inputs are rounded to bfloat16
// too, as a GPU's are. One instruction then does two multiplications in each lane. The sums stay in
// float32.
#pragma once

#include "matmul.h"

#if defined(__AVX512F__) && defined(__F16C__)
#define HAS_BFLOAT_PRODUCTS
#endif

// A loop that measures arithmetic has this many independent sums.
#define CHAINS 12

// Only AMD's processors are known to run the instruction as often as a float32 one.
INLINE bool bfloat_pays(void) {
#ifdef HAS_BFLOAT_PRODUCTS
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
           __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// The functions below exist only in the builds where `bfloat_pays` can be true.

// Returns a block's inputs in the calling thread's scratch, as [chunks][rows]. A chunk is a vector
// of inputs, which are floats for an exact matrix and otherwise pairs of bfloat16.
const vec *chunk_inputs(const Matrix *w, const Product *block);

void multiply_compact_pair(const Matrix *w, const Product *block, const vec *chunks, i64 pair);

// Multiplies and adds in registers and does nothing else. Returns a sum of the results.
float multiply_bfloat_chains(i64 rounds);
