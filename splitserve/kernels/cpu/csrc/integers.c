#include "integers.h"

#include "integer_simd.h"
#include "threads.h"

// A tile's integer sums stay in registers.
#define TILE_ROWS (REGISTERS == 32 ? 6 : 4)
#define CACHE_LINE 64

// `bits` is the width of the weights, here and below.
INLINE void round_group(const int bits, const float *restrict x, RoundedGroup *restrict group) {
    // Sizes are compared by their bits, so that a NaN is the largest and reaches the result.
    int32_t largest_bits = 0;
    // The compiler vectorises this loop only if it has not unrolled it first.
    _Pragma("GCC unroll 1") for (int k = 0; k < INT_GROUP; k++) {
        int32_t word;
        memcpy(&word, x + k, sizeof word);
        largest_bits = MAX(largest_bits, word & INT32_MAX);
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    const float largest_code = (1 << (2 * bits - 1)) - 1;
    const float inverse = largest > 1e-30f ? largest_code / largest : 0;
    int32_t sum = 0;
    _Pragma("GCC unroll 1") for (int k = 0; k < INT_GROUP; k++) {
        const uint32_t word = rounded_bits(x[k] * inverse);
        if (bits == 4) group->codes.narrow[k] = word;
        else group->codes.wide[k] = word;
        sum += (int16_t)word;
    }
    group->scale = largest / largest_code;
    group->start = -(1 << (bits - 1)) * sum;
}

// The parts are stored `stride` apart.
INLINE void round_parts(const int bits, const float *x, i64 parts, i64 stride, RoundedGroup *part) {
    round_group(bits, x, part);
    float left_over[INT_GROUP];
    for (i64 done = 1; done < parts; done++, part += stride, x = left_over) {
        for (int k = 0; k < INT_GROUP; k++)
            left_over[k] =
                x[k] - (bits == 4 ? part->codes.narrow[k] : part->codes.wide[k]) * part->scale;
        round_group(bits, left_over, part + stride);
    }
}

const RoundedGroup *round_inputs(const Matrix *w, const Product *block) {
    const i64 parts = input_parts(w), count = block->rows * int_groups(w) * parts;
    RoundedGroup *rounded = scratch(SCRATCH_ROUNDED, count * sizeof(RoundedGroup));
    for (i64 r = 0; r < block->rows; r++) {
        RoundedGroup *next = rounded + r;
        for (i64 k = 0; k < w->inputs; k += INT_GROUP, next += parts * block->rows) {
            const float *x = row(&block->x, r) + k;
            float padded[INT_GROUP];
            if (k + INT_GROUP > w->inputs) {
                memset(padded, 0, sizeof padded);
                x = memcpy(padded, x, (w->inputs - k) * sizeof(float));
            }
            if (w->type == INT4) round_parts(4, x, parts, block->rows, next);
            else round_parts(8, x, parts, block->rows, next);
        }
    }
    return rounded;
}

// The codes of a run of 16 / bits neighbouring inputs, for each column of one of a group's vectors.
INLINE ivec load_codes(const int bits, const char *group, const int run, const int vector) {
    const ushort_vec words = (ushort_vec)load(group + (run / 2 * 2 + vector) * sizeof(vec));
    if (bits == 8) return (ivec)(run % 2 ? words >> 8 : words & 0xff);
    return (ivec)((run % 2 ? words >> 4 : words) & 0x0f0f);
}

// Gives each row's products with one group of weights.
INLINE void multiply_group(const int rows, const int bits, const bool vnni, const char *group,
                           const RoundedGroup *x, ivec sums[][2]) {
    const bool has_short_sums = bits == 4 && !vnni;
    UNROLL for (int r = 0; r < rows; r++)
        sums[r][0] = sums[r][1] = has_short_sums ? (ivec){0} : repeat(&x[r].start);
    UNROLL for (int run = 0; run < INT_GROUP * bits / 16; run++) {
        const ivec codes[2] = {load_codes(bits, group, run, 0), load_codes(bits, group, run, 1)};
        UNROLL for (int r = 0; r < rows; r++) {
            const ivec inputs = repeat((const int32_t *)&x[r].codes + run);
            UNROLL for (int v = 0; v < 2; v++)
                sums[r][v] = bits == 4 ? add_quad_products(vnni, sums[r][v], codes[v], inputs)
                                       : add_pair_products(vnni, sums[r][v], codes[v], inputs);
        }
    }
    if (!has_short_sums) return;
    const ivec ones = 0x10001 + (ivec){0};
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2; v++)
            sums[r][v] = add_pair_products(false, repeat(&x[r].start), sums[r][v], ones);
}

static __attribute__((noinline)) void store_tile(i64 rows, const Matrix *w, const Product *block,
                                                 const Tile *tile, vec totals[][2]) {
    for (i64 r = 0; r < rows; r++)
        store_columns(w, row(&block->y, tile->first_row + r), tile->first_column, totals[r]);
}

// Each step multiplies a group of weights by one part of its inputs.
INLINE void multiply_tile(const int rows, const int bits, const bool vnni, const Matrix *w,
                          const Product *block, const RoundedGroup *x, const Tile *tile) {
    const i64 parts = input_parts(w), steps = int_groups(w) * parts;
    const int part_bits = __builtin_ctzll(parts);
    const i64 group_bytes = int_group_bytes(bits);
    const bool bypasses = bypassing_pays();
    vec totals[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) {
        totals[r][0] = totals[r][1] = splat(0);
        __builtin_prefetch(row(&block->y, tile->first_row + r) + tile->first_column, 1);
    }
    x += tile->first_row;
    for (i64 step = 0; step < steps; step++, x += block->rows) {
        const i64 index = step >> part_bits;
        const char *group = tile->weights + index * group_bytes;
        for (i64 at = 0; at < (rows == 1 ? group_bytes : tile->ahead_step); at += CACHE_LINE)
            fetch_ahead(rows, bypasses, tile->ahead + index * tile->ahead_step + at);
        ivec sums[TILE_ROWS][2];
        multiply_group(rows, bits, vnni, group, x, sums);
        vec scales[2];
        load_bf16_pairs(group + group_bytes - sizeof(vec), scales);
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int v = 0; v < 2; v++)
                totals[r][v] +=
                    __builtin_convertvector(sums[r][v], vec) * (scales[v] * x[r].scale);
        }
    }
    store_tile(rows, w, block, tile, totals);
}

static void dispatch_tile(i64 rows, const Matrix *w, const Product *block, const RoundedGroup *x,
                          const Tile *tile) {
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
            dispatch_tile((t + 1) * rows / tiles - first, w, block, x, &tile);
        }
    }
}
