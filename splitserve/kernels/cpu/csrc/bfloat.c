// As assembly, the two bfloat16 instructions need no build of their own.
#include "bfloat.h"

#include "integer_simd.h"
#include "threads.h"

#ifdef HAS_BFLOAT_PRODUCTS

#define TILE_ROWS PRODUCT_TILE_ROWS

// Loads the first `count` floats, and zeros after them.
INLINE vec load_within(const float *from, i64 count) {
    return _mm512_maskz_loadu_ps((1 << MAX(0, MIN(LANES, count))) - 1, from);
}

Rows round_to_bfloat(const Matrix *w, const Product *block) {
    const i64 stride = CEIL_DIV(w->inputs, 2 * LANES) * LANES;
    float *rounded = scratch(SCRATCH_ROUNDED, block->rows * stride * sizeof(float));
    for (i64 r = 0; r < block->rows; r++) {
        const float *x = row(&block->x, r);
        for (i64 k = 0; k < w->inputs; k += 2 * LANES) {
            const vec first = load_within(x + k, w->inputs - k);
            const vec second = load_within(x + k + LANES, w->inputs - k - LANES);
            vec pairs;
            __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
            store(rounded + r * stride + k / 2, pairs);
        }
    }
    return (Rows){rounded, stride, NULL};
}

// Gives each lane one column's weights for two neighbouring inputs. This shuffles the columns, which
// costs less than keeping their order.
INLINE void load_pairs(const char *from, vec pairs[2]) {
    const __m512i first = (__m512i)in_register((ivec)load(from));
    const __m512i second = (__m512i)in_register((ivec)load(from + sizeof(vec)));
    pairs[0] = (vec)_mm512_unpacklo_epi16(first, second);
    pairs[1] = (vec)_mm512_unpackhi_epi16(first, second);
}

// Puts the sums of those columns back in order.
INLINE void unshuffle(const vec sums[2], vec columns[2]) {
    columns[0] = _mm512_shuffle_ps(sums[0], sums[1], _MM_SHUFFLE(2, 0, 2, 0));
    columns[1] = _mm512_shuffle_ps(sums[0], sums[1], _MM_SHUFFLE(3, 1, 3, 1));
}

INLINE vec add_bfloat_products(vec sums, vec a, ivec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

// These products are quick enough to wait for the second-level cache, so this fills the first.
INLINE void fetch(const int rows, const char *weights) {
    if (rows > 1) __builtin_prefetch(weights, 0, 3);
    else fetch_ahead(rows, true, weights);
}

INLINE void multiply_tile(const int rows, const int panels, const Matrix *w, const Product *block,
                          Tile tile) {
    const i64 panel = panel_bytes(w), stride = block->x.stride;
    const float *x = row(&block->x, tile.first_row);
    vec sums[TILE_ROWS][2][2];
    UNROLL for (int r = 0; r < rows; r++) {
        float *y = row(&block->y, tile.first_row + r) + tile.first_column;
        UNROLL for (int v = 0; v < 2 * panels; v++) {
            sums[r][v / 2][v % 2] = splat(0);
            __builtin_prefetch(y + v * LANES, 1);
        }
    }
    for (const float *end = x + w->inputs / 2; x < end; x++) {
        vec pairs[2][2];
        UNROLL for (int p = 0; p < panels; p++) {
            fetch(rows, tile.ahead + p * panel);
            fetch(rows, tile.ahead + p * panel + tile.ahead_step);
            load_pairs(tile.weights + p * panel, pairs[p]);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            const ivec inputs = repeat(x + r * stride);
            UNROLL for (int v = 0; v < 2 * panels; v++) {
                vec *sum = &sums[r][v / 2][v % 2];
                *sum = add_bfloat_products(*sum, pairs[v / 2][v % 2], inputs);
            }
        }
        tile.weights += 2 * sizeof(vec);
        tile.ahead += 2 * tile.ahead_step;
    }
    UNROLL for (int r = 0; r < rows; r++) {
        float *y = row(&block->y, tile.first_row + r);
        UNROLL for (int p = 0; p < panels; p++) {
            vec columns[2];
            unshuffle(sums[r][p], columns);
            store_columns(w, y, tile.first_column + p * panel_columns(w), columns);
        }
    }
}

void multiply_bfloat_tile(i64 rows, i64 panels, const Matrix *w, const Product *block, Tile tile) {
#define CALL(ROWS) \
    (panels == 2 ? multiply_tile(ROWS, 2, w, block, tile) : multiply_tile(ROWS, 1, w, block, tile))
    WITH_CONSTANT_ROWS(rows, CALL)
#undef CALL
}

float multiply_bfloat_chains(i64 rounds) {
    vec chains[CHAINS], factors = splat(1), total = splat(0);
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = splat(c);
    for (i64 round = 0; round < rounds; round++)
        UNROLL for (int c = 0; c < CHAINS; c++)
            chains[c] = add_bfloat_products(chains[c], factors, (ivec)factors);
    UNROLL for (int c = 0; c < CHAINS; c++) total += chains[c];
    return vec_sum(total);
}

#endif
