#include "bfloat.h"

#include "compact.h"
#include "integer_simd.h"
#include "threads.h"

#ifdef HAS_BFLOAT_PRODUCTS

// Not all of AVX-512 has these instructions. With this attribute they need no build of their own.
#define BFLOAT __attribute__((target("avx512bf16,avx512vbmi")))

// A tile spans one panel and as many rows as registers allow, so that it widens weights seldom.
#define TILE_ROWS 12
// A tile that has no others beside it fetches this many bytes ahead.
#define COMPACT_DISTANCE 8192

// Loads the first `count` floats, and zeros after them.
INLINE vec load_within(const float *from, i64 count) {
    return _mm512_maskz_loadu_ps((1 << MAX(0, MIN(LANES, count))) - 1, from);
}

BFLOAT INLINE vec round_to_pairs(const float *from, i64 count) {
    const vec first = load_within(from, count), second = load_within(from + LANES, count - LANES);
    return (vec)_mm512_cvtne2ps_pbh(second, first);
}

INLINE i64 chunk_steps(bool is_exact) { return is_exact ? LANES / 2 : LANES; }

BFLOAT const vec *chunk_inputs(const Matrix *w, const Product *block) {
    const i64 width = 2 * chunk_steps(w->is_exact), count = CEIL_DIV(w->inputs, width);
    // With room for a full block at once, a thread's scratch does not depend on the blocks it wins.
    const i64 bytes = MAX(BLOCK_BYTES, count * block->rows * (i64)sizeof(vec));
    vec *chunks = scratch(SCRATCH_ROUNDED, bytes);
    for (i64 r = 0; r < block->rows; r++)
        for (i64 c = 0; c < count; c++) {
            const float *x = row(&block->x, r) + c * width;
            const i64 left = w->inputs - c * width;
            const vec chunk = w->is_exact ? load_within(x, left) : round_to_pairs(x, left);
            chunks[c * block->rows + r] = chunk;
        }
    return chunks;
}

// Gives each lane one column's weights for the step's two inputs.
BFLOAT INLINE void widen(const Step *step, __m512i high_bytes, vec pairs[2]) {
    const __m512i both = _mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)step->codes));
    const __m512i codes = _mm512_mask_srli_epi32(both, 0xff00, both, 4);
    // The table fills the vector four times over, so the bits above a code do not matter.
    const __m512i high = _mm512_permutexvar_epi8(codes, high_bytes);
    const __m512i low = (__m512i)in_register((ivec)load(step->low_bytes));
    pairs[0] = (vec)_mm512_unpacklo_epi8(low, high);
    pairs[1] = (vec)_mm512_unpackhi_epi8(low, high);
}

// A patch is one more step, in which all the other weights are zero.
INLINE void widen_patch(Patch patch, vec pairs[2]) {
    const uint64_t places = (uint64_t)1 << patch.place;
    UNROLL for (int v = 0; v < 2; v++)
        pairs[v] = (vec)_mm512_maskz_set1_epi16(places >> v * 2 * LANES, patch.value);
}

BFLOAT INLINE vec add_bfloat_products(vec sums, vec a, ivec b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// These products are quick enough to wait for the second-level cache, so this fills the first.
INLINE void fetch(const int rows, const char *weights) {
    if (rows > 1) __builtin_prefetch(weights, 0, 3);
    else fetch_ahead(rows, true, weights);
}

// `chunk` has the tile's rows, and `step` counts from that chunk's start.
BFLOAT INLINE void add_step(const int rows, const bool is_exact, const vec *chunk, i64 step,
                            const vec pairs[2], vec sums[][2]) {
    UNROLL for (int r = 0; r < rows; r++) {
        const float *x = (const float *)&chunk[r];
        UNROLL for (int v = 0; v < 2; v++) {
            if (is_exact) {
                vec weights[2];
                load_bf16_pairs(&pairs[v], weights);
                sums[r][v] += weights[0] * x[2 * step];
                sums[r][v] += weights[1] * x[2 * step + 1];
            } else {
                sums[r][v] = add_bfloat_products(sums[r][v], pairs[v], repeat(x + step));
            }
        }
    }
}

BFLOAT INLINE void multiply_tile(const int rows, const bool is_exact, const Matrix *w,
                                 const Product *block, const vec *chunks, Tile tile) {
    const CompactPanel *panel = (const CompactPanel *)tile.weights;
    const __m512i high_bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((void *)panel->high_bytes));
    if (panel->patch_count) __builtin_prefetch(patches_of(panel));
    vec sums[TILE_ROWS][2], pairs[2];
    UNROLL for (int r = 0; r < rows; r++) {
        const float *y = row(&block->y, tile.first_row + r) + tile.first_column;
        UNROLL for (int v = 0; v < 2; v++) {
            sums[r][v] = splat(0);
            __builtin_prefetch(y + v * LANES, 1);
        }
    }
    const i64 steps = w->inputs / 2, span = chunk_steps(is_exact);
    const vec *chunk = chunks + tile.first_row;
    for (i64 first = 0; first < steps; first += span, chunk += block->rows)
        for (i64 step = 0, end = MIN(span, steps - first); step < end; step++) {
            fetch(rows, tile.ahead);
            fetch(rows, tile.ahead + tile.ahead_step);
            tile.ahead += 2 * tile.ahead_step;
            widen(&panel->steps[first + step], high_bytes, pairs);
            add_step(rows, is_exact, chunk, step, pairs, sums);
        }
    for (i64 i = 0; i < panel->patch_count; i++) {
        const Patch patch = patches_of(panel)[i];
        chunk = chunks + patch.step / span * block->rows + tile.first_row;
        widen_patch(patch, pairs);
        add_step(rows, is_exact, chunk, patch.step % span, pairs, sums);
    }
    UNROLL for (int r = 0; r < rows; r++)
        store_columns(w, row(&block->y, tile.first_row + r), tile.first_column, sums[r]);
}

BFLOAT static void dispatch_tile(i64 rows, const Matrix *w, const Product *block,
                                 const vec *chunks, Tile tile) {
#define CASE(ROWS)                                                          \
    case ROWS:                                                              \
        if (w->is_exact) multiply_tile(ROWS, true, w, block, chunks, tile); \
        else multiply_tile(ROWS, false, w, block, chunks, tile);            \
        break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(TILE_ROWS)
    }
#undef CASE
}

void multiply_compact_pair(const Matrix *w, const Product *block, const vec *chunks, i64 pair) {
    const i64 bytes = compact_bytes(w), tiles = CEIL_DIV(block->rows, TILE_ROWS);
    for (i64 panel = 2 * pair; panel < MIN(panel_count(w), 2 * pair + 2); panel++) {
        const char *weights = (const char *)compact_at(w, block->group, panel);
        for (i64 t = 0; t < tiles; t++) {
            // Each tile fetches its share of the next panel, so memory and arithmetic overlap.
            const i64 ahead = tiles == 1 ? COMPACT_DISTANCE : bytes + t * bytes / tiles;
            const i64 first = t * block->rows / tiles, end = (t + 1) * block->rows / tiles;
            const Tile tile = {weights, weights + ahead, CEIL_DIV(sizeof(Step) / 2, tiles), first,
                               panel * panel_columns(w)};
            dispatch_tile(end - first, w, block, chunks, tile);
        }
    }
}

BFLOAT float multiply_bfloat_chains(i64 rounds) {
    vec chains[CHAINS], factors = splat(1), total = splat(0);
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = splat(c);
    for (i64 round = 0; round < rounds; round++)
        UNROLL for (int c = 0; c < CHAINS; c++)
            chains[c] = add_bfloat_products(chains[c], factors, (ivec)factors);
    UNROLL for (int c = 0; c < CHAINS; c++) total += chains[c];
    return vec_sum(total);
}

#endif
