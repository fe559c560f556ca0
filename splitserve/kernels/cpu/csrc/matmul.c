// Products of float32 activations and packed weights. Each sum has a fixed order of inputs,
// so a row's result is the same whatever its batch and the number of threads.
#include "matmul.h"

#include <stdatomic.h>

#include "bfloat.h"
#include "integers.h"
#include "threads.h"

// A tile has at most this many rows, whose sums stay in registers.
#define TILE_ROWS 6
// A tile spans two panels if their sums fit in registers beside the operands.
#define WIDE_TILE_ROWS (REGISTERS == 32 ? 6 : 3)
#define MIN_BLOCK_ROWS (8 * TILE_ROWS)

INLINE void load_columns(const int type, const char *from, const char *scales, vec columns[2]) {
    if (type == BFLOAT16) {
        load_bf16_pairs(from, columns);
        return;
    }
    if (type == FP4) {
        UNROLL for (int v = 0; v < 2; v++)
            columns[v] = from_fp4(load_bytes(from) >> 4 * v) * (vec)(load_bytes(scales + v * LANES) << 23);
        return;
    }
    UNROLL for (int v = 0; v < 2; v++)
        columns[v] = type == FP8 ? load_fp8(from + v * LANES) * load(scales + v * sizeof(vec))
                                 : load(from + v * sizeof(vec));
}

INLINE void multiply_tile(const int rows, const int panels, const int type, const Matrix *w,
                          const Product *block, Tile tile) {
    const i64 step = step_bytes(type), inputs = w->inputs, panel = panel_bytes(w);
    const bool bypasses = bypassing_pays();
    const float *x[TILE_ROWS];
    vec sums[TILE_ROWS][2][2];
    UNROLL for (int r = 0; r < rows; r++) {
        x[r] = row(&block->x, tile.first_row + r);
        float *y = row(&block->y, tile.first_row + r) + tile.first_column;
        UNROLL for (int v = 0; v < 2 * panels; v++) {
            sums[r][v / 2][v % 2] = splat(0);
            __builtin_prefetch(y + v * LANES, 1);
        }
    }
    const char *scales = tile.weights + inputs * step;
    const i64 span = type == FP8 ? FP8_BLOCK : type == FP4 ? FP4_BLOCK : inputs;
    const i64 scale_step = 2 * LANES * (type == FP4 ? 1 : sizeof(float));
    i64 span_end = span - (type == FP8 ? w->phases[block->group] : 0);
    for (i64 k = 0; k < inputs; span_end += span, scales += scale_step) {
        for (const i64 end = MIN(inputs, span_end); k < end; k++, tile.ahead += tile.ahead_step) {
            UNROLL for (int p = 0; p < panels; p++) {
                vec columns[2];
                fetch_ahead(rows, bypasses, tile.ahead + p * panel);
                load_columns(type, tile.weights + p * panel + k * step, scales + p * panel, columns);
                UNROLL for (int r = 0; r < rows; r++) {
                    sums[r][p][0] += columns[0] * x[r][k];
                    sums[r][p][1] += columns[1] * x[r][k];
                }
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        float *y = row(&block->y, tile.first_row + r);
        UNROLL for (int p = 0; p < panels; p++)
            store_columns(w, y, tile.first_column + p * panel_columns(w), sums[r][p]);
    }
}

static void dispatch_tile(i64 rows, i64 panels, const Matrix *w, const Product *block, Tile tile) {
#define TYPED(ROWS, PANELS)                                                        \
    (w->type == BFLOAT16 ? multiply_tile(ROWS, PANELS, BFLOAT16, w, block, tile)   \
     : w->type == FP8    ? multiply_tile(ROWS, PANELS, FP8, w, block, tile)        \
     : w->type == FP4    ? multiply_tile(ROWS, PANELS, FP4, w, block, tile)        \
                         : multiply_tile(ROWS, PANELS, FLOAT32, w, block, tile))
#define CALL(ROWS) (ROWS <= WIDE_TILE_ROWS && panels == 2 ? TYPED(ROWS, 2) : TYPED(ROWS, 1))
    WITH_CONSTANT_ROWS(rows, CALL)
#undef CALL
#undef TYPED
}

static void multiply_plain_pair(const Matrix *w, const Product *block, i64 pair) {
    const i64 bytes = panel_bytes(w), rows = block->rows, tiles = CEIL_DIV(rows, TILE_ROWS);
    const i64 end = MIN(panel_count(w), 2 * pair + 2);
    const i64 ahead_step = CEIL_DIV(step_bytes(w->type), tiles);
    const i64 panels = MIN(rows, TILE_ROWS) <= WIDE_TILE_ROWS ? end - 2 * pair : 1;
    for (i64 panel = 2 * pair; panel < end; panel += panels) {
        const char *weights = panel_at(w, block->group, panel);
        for (i64 t = 0; t < tiles; t++) {
            // Each tile fetches its share of the next panels, so memory and arithmetic overlap.
            i64 ahead = tiles == 1 ? STREAMING_DISTANCE : panels * bytes + t * bytes / tiles;
            i64 first = t * rows / tiles;
            Tile tile = {weights, weights + ahead, ahead_step, first, panel * panel_columns(w)};
            dispatch_tile((t + 1) * rows / tiles - first, panels, w, block, tile);
        }
    }
}

// Returns the first of `count` numbers that no other block has had.
static i64 number_blocks(i64 count) {
    static _Atomic i64 next = 1;
    return atomic_fetch_add_explicit(&next, count, memory_order_relaxed);
}

// A thread takes a run of a block's units, so it prepares the block's inputs once for all.
static _Thread_local struct {
    i64 block_number;
    const RoundedGroup *groups;
    const vec *chunks;
} prepared;

static bool needs_preparing(i64 block_number) {
    const bool is_new = prepared.block_number != block_number;
    prepared.block_number = block_number;
    return is_new;
}

// The unit of work is one block of rows against one pair of panels.
static void multiply_pair(const Matrix *w, const Product *block, i64 block_number, i64 pair) {
    if (is_integer(w->type)) {
        if (needs_preparing(block_number)) prepared.groups = round_inputs(w, block);
        multiply_integer_pair(w, block, prepared.groups, pair);
    } else if (bfloat_pays() && w->is_compact[block->group]) {
        // The first condition removes these calls from the builds that lack the functions.
        if (needs_preparing(block_number)) prepared.chunks = chunk_inputs(w, block);
        multiply_compact_pair(w, block, prepared.chunks, pair);
    } else {
        multiply_plain_pair(w, block, pair);
    }
}

INLINE i64 pair_count(const Matrix *w) { return CEIL_DIV(panel_count(w), 2); }

INLINE i64 block_count(const Matrix *w, const Product *product) {
    return CEIL_DIV(product->rows, MAX(MIN_BLOCK_ROWS, BLOCK_BYTES / (4 * w->inputs)));
}

INLINE Rows rows_from(Rows rows, i64 first) {
    if (rows.index) rows.index += first;
    else rows.base += first * rows.stride;
    return rows;
}

static Product block_of(const Matrix *w, const Product *product, i64 index) {
    i64 tiles = CEIL_DIV(product->rows, TILE_ROWS), blocks = block_count(w, product);
    i64 first = index * tiles / blocks * TILE_ROWS;
    i64 end = MIN(product->rows, (index + 1) * tiles / blocks * TILE_ROWS);
    return (Product){product->group, end - first, rows_from(product->x, first),
                     rows_from(product->y, first)};
}

void multiply_both(const Matrix *const w[2], const Product products[2]) {
    for (i64 index = 0; index < block_count(w[0], &products[0]); index++) {
        // The two blocks have one number, so their inputs are rounded only once.
        const i64 number = number_blocks(1);
        for (int i = 0; i < 2; i++) {
            const Product block = block_of(w[i], &products[i], index);
            for (i64 pair = 0; pair < pair_count(w[i]); pair++)
                multiply_pair(w[i], &block, number, pair);
        }
    }
}

typedef struct {
    const Matrix *w;
    const Product *blocks;
    i64 first_number;
} Job;

static void multiply_unit(const void *argument, i64 unit) {
    const Job *job = argument;
    const i64 index = unit / pair_count(job->w), pair = unit % pair_count(job->w);
    multiply_pair(job->w, &job->blocks[index], job->first_number + index, pair);
}

void multiply_all(const Matrix *w, const Product *products, i64 count) {
    i64 total = 0;
    for (i64 p = 0; p < count; p++) total += block_count(w, &products[p]);
    Product *blocks = scratch(SCRATCH_BLOCKS, total * sizeof(Product)), *next = blocks;
    for (i64 p = 0; p < count; p++)
        for (i64 index = 0; index < block_count(w, &products[p]); index++)
            *next++ = block_of(w, &products[p], index);
    parallel_in_runs(total * pair_count(w), multiply_unit, &(Job){w, blocks, number_blocks(total)});
}

// y[row, group] = x[row, group] @ w[group].T, where y is contiguous.
EXPORT void linear(const Matrix *w, float *x, i64 row_stride, i64 group_stride, i64 rows,
                   float *y) {
    Product *products = scratch(SCRATCH_PRODUCTS, w->groups * sizeof(Product));
    for (i64 group = 0; group < w->groups; group++)
        products[group] = (Product){group, rows, {x + group * group_stride, row_stride, NULL},
                                    {y + group * w->outputs, w->groups * w->outputs, NULL}};
    multiply_all(w, products, w->groups);
}
