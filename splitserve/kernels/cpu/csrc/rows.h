#pragma once

#include "simd.h"

void normalize(const float *x, const float *weight, i64 width, float eps, float *y);
// `cos_sin` holds a cosine and a sine for each pair of neighbours in x.
void rotate(float *restrict x, const float *cos_sin, i64 width);
