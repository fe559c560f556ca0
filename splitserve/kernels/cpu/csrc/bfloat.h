// Products of bfloat16 weights with inputs that are rounded to bfloat16 too, as a GPU's are. One
// instruction then does two multiplications in each lane. The sums stay in float32.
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
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
    return false;
#endif
}

INLINE bool multiplies_in_bfloat(const Matrix *w) {
    return bfloat_pays() && w->type == BFLOAT16 && !w->is_exact && w->inputs % 2 == 0;
}

// The functions below exist only in the builds where `bfloat_pays` can be true.

// Returns a block's inputs in the calling thread's scratch, with two in the place of each float.
Rows round_to_bfloat(const Matrix *w, const Product *block);

// The block's inputs must be those that `round_to_bfloat` returned.
void multiply_bfloat_tile(i64 rows, i64 panels, const Matrix *w, const Product *block, Tile tile);

// Multiplies and adds in registers and does nothing else. Returns a sum of the results.
float multiply_bfloat_chains(i64 rounds);
