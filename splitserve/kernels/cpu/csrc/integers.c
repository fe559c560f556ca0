#include "integers.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "threads.h"

// A tile's integer sums stay in registers.
#define TILE_ROWS (REGISTERS == 32 ? 6 : 4)
#define LARGEST_CODE 32767
#define CACHE_LINE 64

typedef int16_t short_vec __attribute__((vector_size(2 * LANES)));
typedef uint16_t pair_vec __attribute__((vector_size(4 * LANES)));

INLINE void round_group(const float *x, int32_t offset, RoundedGroup *group) {
    // Sizes are compared by their bits, so that a NaN is the largest and reaches the result.
    int32_t largest_bits = 0;
    // The compiler vectorises this loop only if it has not unrolled it first.
    _Pragma("GCC unroll 1") for (int k = 0; k < INT_GROUP; k++) {
        int32_t bits;
        memcpy(&bits, x + k, sizeof bits);
        largest_bits = MAX(largest_bits, bits & INT32_MAX);
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    const float inverse = largest > 1e-30f ? LARGEST_CODE / largest : 0;
    // Adding this leaves a whole number in the low bits.
    const vec rounder = splat(0x1.8p23f);
    uvec sums = {0};
    UNROLL for (int k = 0; k < INT_GROUP; k += LANES) {
        const uvec codes = (uvec)(load(x + k) * inverse + rounder) - (uvec)rounder;
        const short_vec narrow = __builtin_convertvector(codes, short_vec);
        memcpy(group->codes + k, &narrow, sizeof narrow);
        sums += codes;
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    group->scale = largest / LARGEST_CODE;
    group->start = -offset * sum;
}

INLINE void round_parts(const Matrix *w, const float *x, RoundedGroup *parts) {
    const int32_t offset = 1 << (int_bits(w->type) - 1);
    round_group(x, offset, &parts[0]);
    if (w->input_parts == 1) return;
    float left_over[INT_GROUP];
    for (int k = 0; k < INT_GROUP; k++) left_over[k] = x[k] - parts[0].codes[k] * parts[0].scale;
    round_group(left_over, offset, &parts[1]);
}

const RoundedGroup *round_inputs(const Matrix *w, const Product *block) {
    const i64 count = block->rows * int_groups(w) * w->input_parts;
    RoundedGroup *rounded = scratch(SCRATCH_ROUNDED, count * sizeof(RoundedGroup)), *next = rounded;
    for (i64 r = 0; r < block->rows; r++) {
        for (i64 k = 0; k < w->inputs; k += INT_GROUP, next += w->input_parts) {
            const float *x = row(&block->x, r) + k;
            float padded[INT_GROUP];
            if (k + INT_GROUP > w->inputs) {
                memset(padded, 0, sizeof padded);
                x = memcpy(padded, x, (w->inputs - k) * sizeof(float));
            }
            round_parts(w, x, next);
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

// The codes of two neighbouring inputs, for each column of one of a group's two vectors.
INLINE ivec load_code_pairs(const int bits, const char *group, const int pair, const int vector) {
    const int pairs_per_word = 16 / bits, shift = pair % pairs_per_word * bits;
    const vec words = load(group + (pair / pairs_per_word * 2 + vector) * sizeof(vec));
    const pair_vec shifted = (pair_vec)words >> shift;
    return (ivec)(shift + bits == 16 ? shifted : shifted & (uint16_t)((1 << bits) - 1));
}

static __attribute__((noinline)) void store_tile(i64 rows, const Matrix *w, const Product *block,
                                                 Tile tile, vec totals[][2]) {
    for (i64 r = 0; r < rows; r++)
        store_columns(w, row(&block->y, tile.first_row + r), tile.first_column, totals[r]);
}

// Each step multiplies a group of weights by one part of its inputs.
INLINE void multiply_tile(const int rows, const int bits, const bool vnni, const Matrix *w,
                          const Product *block, const RoundedGroup *x, Tile tile) {
    const i64 parts = w->input_parts, steps = int_groups(w) * parts;
    const i64 group_bytes = int_group_bytes(bits);
    const bool bypasses = bypassing_pays();
    vec totals[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) totals[r][0] = totals[r][1] = splat(0);
    x += tile.first_row * steps;
    for (i64 step = 0; step < steps; step++, x++) {
        const i64 index = parts == 2 ? step >> 1 : step;
        const char *group = tile.weights + index * group_bytes;
        for (i64 at = 0; at < (rows == 1 ? group_bytes : tile.ahead_step); at += CACHE_LINE)
            fetch_ahead(rows, bypasses, tile.ahead + index * tile.ahead_step + at);
        ivec sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = repeat(&x[r * steps].start);
        UNROLL for (int pair = 0; pair < INT_GROUP / 2; pair++) {
            const ivec left = load_code_pairs(bits, group, pair, 0);
            const ivec right = load_code_pairs(bits, group, pair, 1);
            UNROLL for (int r = 0; r < rows; r++) {
                const ivec inputs = repeat(x[r * steps].codes + 2 * pair);
                sums[r][0] = add_pair_products(vnni, sums[r][0], left, inputs);
                sums[r][1] = add_pair_products(vnni, sums[r][1], right, inputs);
            }
        }
        vec scales[2];
        load_bf16_columns(group + group_bytes - sizeof(vec), scales);
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int v = 0; v < 2; v++)
                totals[r][v] +=
                    __builtin_convertvector(sums[r][v], vec) * (scales[v] * x[r * steps].scale);
        }
    }
    store_tile(rows, w, block, tile, totals);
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
