#pragma once

#include "simd.h"

void normalize(const float *x, const float *weight, i64 width, float eps, float *y);
// `turns` holds a cosine and a sine for each pair of neighbours in x.
void rotate(float *restrict x, const float *turns, i64 width);
