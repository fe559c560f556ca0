#include "integers.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "threads.h"

// A tile's integer sums stay in registers.
#define TILE_ROWS (REGISTERS == 32 ? 8 : 4)
#define LARGEST_CODE 32767
#define CACHE_LINE 64

typedef int16_t half_vec __attribute__((vector_size(2 * LANES)));

static void round_group(const float *x, i64 offset, RoundedGroup *group) {
    // Sizes are compared by their bits, so that a NaN is the largest and reaches the result.
    int32_t bits[INT_GROUP], largest_bits = 0, sum = 0;
    memcpy(bits, x, sizeof bits);
    for (int k = 0; k < INT_GROUP; k++) largest_bits = MAX(largest_bits, bits[k] & INT32_MAX);
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    const float inverse = largest > 1e-30f ? LARGEST_CODE / largest : 0;
    // Adding this leaves a whole number in the low bits.
    const float rounder = 0x1.8p23f;
    for (int k = 0; k < INT_GROUP; k += LANES) {
        half_vec codes = __builtin_convertvector((ivec)(load(x + k) * inverse + rounder), half_vec);
        memcpy(group->codes + k, &codes, sizeof codes);
    }
    for (int k = 0; k < INT_GROUP; k++) sum += group->codes[k];
    group->scale = largest / LARGEST_CODE;
    group->start = -offset * sum;
}

const RoundedGroup *round_inputs(const Matrix *w, const Product *block) {
    const i64 groups = int_groups(w), offset = 1 << (int_bits(w->type) - 1);
    RoundedGroup *rounded = scratch(SCRATCH_ROUNDED, block->rows * groups * sizeof(RoundedGroup));
    for (i64 r = 0; r < block->rows; r++) {
        const float *x = row(&block->x, r);
        RoundedGroup *next = rounded + r * groups;
        i64 k = 0;
        for (; k + INT_GROUP <= w->inputs; k += INT_GROUP) round_group(x + k, offset, next++);
        if (k < w->inputs) {
            float padded[INT_GROUP] = {0};
            memcpy(padded, x + k, (w->inputs - k) * sizeof(float));
            round_group(padded, offset, next);
        }
    }
    return rounded;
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
    sums += (a & 0xffff) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
    return sums;
}

// The codes of two neighbouring inputs, for each column of one of a group's two vectors.
INLINE ivec load_code_pairs(const int bits, const char *group, const int pair, const int vector) {
    const int pairs_per_word = 16 / bits;
    const uvec words = (uvec)load(group + (pair / pairs_per_word * 2 + vector) * sizeof(vec));
    return (ivec)(words >> pair % pairs_per_word * bits & ((1u << bits) - 1) * 0x10001u);
}

INLINE void multiply_tile(const int rows, const int bits, const bool vnni, const Matrix *w,
                          const Product *block, const RoundedGroup *x, Tile tile) {
    const i64 groups = int_groups(w), group_bytes = int_group_bytes(bits);
    const bool bypasses = bypassing_pays();
    vec totals[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) totals[r][0] = totals[r][1] = splat(0);
    x += tile.first_row * groups;
    for (i64 g = 0; g < groups; g++, tile.weights += group_bytes, tile.ahead += tile.ahead_step) {
        for (i64 at = 0; at < (rows == 1 ? group_bytes : tile.ahead_step); at += CACHE_LINE)
            fetch_ahead(rows, bypasses, tile.ahead + at);
        ivec sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++)
            sums[r][0] = sums[r][1] = x[r * groups + g].start + (ivec){0};
        UNROLL for (int pair = 0; pair < INT_GROUP / 2; pair++) {
            const ivec left = load_code_pairs(bits, tile.weights, pair, 0);
            const ivec right = load_code_pairs(bits, tile.weights, pair, 1);
            UNROLL for (int r = 0; r < rows; r++) {
                int32_t inputs;
                memcpy(&inputs, x[r * groups + g].codes + 2 * pair, sizeof inputs);
                sums[r][0] = add_pair_products(vnni, sums[r][0], left, inputs + (ivec){0});
                sums[r][1] = add_pair_products(vnni, sums[r][1], right, inputs + (ivec){0});
            }
        }
        vec scales[2];
        load_bf16_columns(tile.weights + group_bytes - sizeof(vec), scales);
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int v = 0; v < 2; v++)
                totals[r][v] += __builtin_convertvector(sums[r][v], vec) *
                                (scales[v] * x[r * groups + g].scale);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        store_columns(w, row(&block->y, tile.first_row + r), tile.first_column, totals[r]);
}

static void dispatch_tile(i64 rows, const Matrix *w, const Product *block, const RoundedGroup *x,
                          Tile tile) {
#define TYPED(ROWS, VNNI)                                              \
    (w->type == INT4 ? multiply_tile(ROWS, 4, VNNI, w, block, x, tile) \
                     : multiply_tile(ROWS, 8, VNNI, w, block, x, tile))
#define CALL(ROWS) \
    (has_vnni() ? TYPED(MIN(ROWS, TILE_ROWS), true) : TYPED(MIN(ROWS, TILE_ROWS), false))
    WITH_CONSTANT_ROWS(rows, CALL)
#undef CALL
#undef TYPED
}

void multiply_integer_pair(const Matrix *w, const Product *block, const RoundedGroup *x, i64 pair) {
    const i64 bytes = panel_bytes(w), rows = block->rows, tiles = CEIL_DIV(rows, TILE_ROWS);
    const i64 ahead_step = CEIL_DIV(int_group_bytes(int_bits(w->type)), tiles);
    for (i64 panel = 2 * pair; panel < MIN(panel_count(w), 2 * pair + 2); panel++) {
        const char *weights = panel_at(w, block->group, panel);
        for (i64 t = 0; t < tiles; t++) {
            // Each tile fetches its share of the next panel, so memory and arithmetic overlap.
            i64 ahead = tiles == 1 ? STREAMING_DISTANCE : bytes + t * bytes / tiles;
            i64 first = t * rows / tiles;
            Tile tile = {weights, weights + ahead, ahead_step, first, panel * panel_columns(w)};
            dispatch_tile((t + 1) * rows / tiles - first, w, block, x, tile);
        }
    }
}
