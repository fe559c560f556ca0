// Products with 8- and 4-bit weights. They round their inputs to 16 bits, with a scale for each
// group, which changes a result far less than rounding the weights did. For results
// in float32, what that rounding left over is rounded and multiplied too, as a second part.
#pragma once

#include "matmul.h"

// One part of one group of a row's inputs.
typedef struct {
    int16_t codes[INT_GROUP];
    float scale;
    // A sum starts here, which cancels the offset that the weights are stored with.
    int32_t start;
} RoundedGroup;

// Returns a block's inputs as [rows, groups, parts], in the calling thread's scratch.
const RoundedGroup *round_inputs(const Matrix *w, const Product *block);

void multiply_integer_pair(const Matrix *w, const Product *block, const RoundedGroup *x, i64 pair);
