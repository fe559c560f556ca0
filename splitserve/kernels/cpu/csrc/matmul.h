#pragma once

#include "simd.h"

// `groups` matrices of outputs x inputs, cut into panels of two vectors of columns. A panel holds
// both vectors for input 0, then for input 1, and so on, so a product reads it front to back.
// In bf16 the two vectors share 32-bit lanes: a shift widens one and a mask widens the other.
// A gated panel pairs a gate's columns with their up columns and yields silu(gate) * up.
// An FP8 panel ends with two vectors of scales for each span of inputs; input i of a group is in
// span (i + phases[group]) / FP8_BLOCK. In FP4 the two vectors share bytes, and a scale is a byte
// of exponent. A gate is capped at `limit`, and so is the size of its up value.
typedef struct {
    char *data;
    const i64 *phases;
    i64 type, gated, groups, outputs, inputs;
    double limit;
} Matrix;

// Row i starts at base + stride * (index ? index[i] : i).
typedef struct {
    float *base;
    i64 stride;
    const int32_t *index;
} Rows;

// y = x @ matrix[group].T for `rows` rows.
typedef struct {
    i64 group, rows;
    Rows x, y;
} Product;

INLINE i64 panel_columns(const Matrix *w) { return w->gated ? LANES : 2 * LANES; }
INLINE i64 panel_count(const Matrix *w) { return CEIL_DIV(w->outputs, panel_columns(w)); }
INLINE i64 scale_spans(const Matrix *w) { return CEIL_DIV(w->inputs + FP8_BLOCK - 1, FP8_BLOCK); }

// Returns the bytes that a panel has for each input.
INLINE i64 step_bytes(i64 type) { return type == FP4 ? LANES : 2 * LANES * element_bytes(type); }

INLINE i64 panel_bytes(const Matrix *w) {
    i64 scale_bytes = w->type == FP8   ? scale_spans(w) * sizeof(float)
                      : w->type == FP4 ? w->inputs / FP4_BLOCK
                                       : 0;
    return w->inputs * step_bytes(w->type) + 2 * LANES * scale_bytes;
}

// Computes one product on the calling thread.
void multiply(const Matrix *w, const Product *product);
// Computes several products on all threads.
void multiply_all(const Matrix *w, const Product *products, i64 count);
