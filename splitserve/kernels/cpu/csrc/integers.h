// Products with 8- and 4-bit weights. They round their inputs to twice the weights' bits, with a
// scale for each group, which changes a result far less than rounding the weights did. For results
// in float32, what that rounding left over is rounded and multiplied too, as further parts.
#pragma once

#include "matmul.h"

// One part of one group of a row's inputs.
typedef struct {
    float scale;
    // A sum starts here, which cancels the offset that the weights are stored with.
    int32_t start;
    union {
        int16_t wide[INT_GROUP];
        int8_t narrow[INT_GROUP];
    } codes;
} RoundedGroup;

// Returns a block's inputs as [groups, parts, rows], in the calling thread's scratch.
const RoundedGroup *round_inputs(const Matrix *w, const Product *block);

void multiply_integer_pair(const Matrix *w, const Product *block, const RoundedGroup *x, i64 pair);
