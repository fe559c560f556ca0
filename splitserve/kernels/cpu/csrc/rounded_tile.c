#include "rounded_tile.h"

#define CODED_LENGTH 32767.0f
// Anything smaller counts as zero, which keeps slow subnormal numbers out of later products.
#define NEGLIGIBLE 1e-15f

INLINE float length_of(const float *x, i64 width) {
    vec squares[4] = {0};
    i64 i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES)
        UNROLL for (int v = 0; v < 4; v++)
            squares[v] += load(x + i + v * LANES) * load(x + i + v * LANES);
    float sum = vec_sum((squares[0] + squares[1]) + (squares[2] + squares[3]));
    for (; i < width; i++) sum += x[i] * x[i];
    return sqrtf(sum);
}

INLINE float gain_for(float length) { return length > NEGLIGIBLE ? CODED_LENGTH / length : 0; }

INLINE vec gains_for(vec lengths) {
    return choose(lengths > NEGLIGIBLE, CODED_LENGTH / lengths, splat(0));
}

INLINE uint32_t code_pair(float low, float high) {
    return (rounded_bits(low) & 0xffff) | rounded_bits(high) << 16;
}

INLINE vec code_pairs(vec low, vec high) {
    uvec words;
    for (int lane = 0; lane < LANES; lane++) words[lane] = code_pair(low[lane], high[lane]);
    return (vec)words;
}

void round_queries(Queries *tile, const Keys *keys) {
    const i64 vectors = tile->vectors, width = keys->key_width, half = key_words(keys);
    for (i64 v = 0; v < vectors; v++) {
        vec *column = tile->columns + v;
        vec lengths = splat(0);
        for (i64 i = 0; i < width; i++) lengths += column[i * vectors] * column[i * vectors];
        for (int lane = 0; lane < LANES; lane++) lengths[lane] = sqrtf(lengths[lane]);
        const vec gains = gains_for(lengths);
        for (i64 i = 0; i < half; i++) {
            const vec high = half + i < width ? column[(half + i) * vectors] : splat(0);
            column[i * vectors] = code_pairs(column[i * vectors] * gains, high * gains);
        }
        tile->steps[v] = lengths / (CODED_LENGTH * CODED_LENGTH);
    }
}

INLINE void round_key(RoundedRun *rounded, const Keys *keys, i64 index, const float *key) {
    const i64 width = keys->key_width, half = key_words(keys);
    uint32_t *restrict words = rounded->words + index * half;
    rounded->key_lengths[index] = length_of(key, width);
    const float gain = gain_for(rounded->key_lengths[index]);
    for (i64 i = 0; i < width / 2; i++) words[i] = code_pair(key[i] * gain, key[half + i] * gain);
    if (width % 2) words[half - 1] = code_pair(key[half - 1] * gain, 0);
}

INLINE const uint32_t *values_of(const RoundedRun *rounded, const Keys *keys) {
    return rounded->words + KEY_RUN * key_words(keys);
}

// Rounds the values at an even `index` and the next, whose lengths are known.
INLINE void round_values(RoundedRun *rounded, const Keys *keys, i64 index, const float *first,
                         const float *second) {
    uint32_t *restrict words = (uint32_t *)values_of(rounded, keys) + index / 2 * value_words(keys);
    const float first_gain = gain_for(rounded->value_lengths[index]);
    const float second_gain = gain_for(rounded->value_lengths[index + 1]);
    for (i64 i = 0; i < keys->value_width; i++)
        words[i] = code_pair(first[i] * first_gain, second[i] * second_gain);
}

// An odd last key is repeated to fill its pair. It gets no weight there.
void round_keys(RoundedRun *rounded, const Keys *keys, i64 row, i64 count) {
    for (i64 index = 0; index < count; index += 2) {
        const float *values[2];
        for (int i = 0; i < 2; i++) {
            const i64 offset = (row + MIN(index + i, count - 1)) * keys->stride;
            round_key(rounded, keys, index + i, keys->keys + offset);
            values[i] = keys->values + offset;
            rounded->value_lengths[index + i] = length_of(values[i], keys->value_width);
        }
        round_values(rounded, keys, index, values[0], values[1]);
    }
}

// This is a product of codes: the sum over k of a[r * a_row + k * a_step] * b[k].
typedef struct {
    const uint32_t *a;
    i64 a_row, a_step;
    const vec *b;
    i64 depth;
    // The result is c[r] = c[r] * keep + product * steps; no `keep` means zero.
    const vec *steps, *keep;
    vec *c;
} Mix;

INLINE void mix_tile(const int rows, const int vectors, const bool vnni, const Mix *mix, i64 first) {
    const uint32_t *a = mix->a + first * mix->a_row;
    ivec sums[TILE_ROWS][2] = {0};
    for (const vec *b = mix->b; b < mix->b + mix->depth * vectors; b += vectors, a += mix->a_step) {
        ivec columns[2];
        UNROLL for (int v = 0; v < vectors; v++) columns[v] = in_register((ivec)b[v]);
        UNROLL for (int r = 0; r < rows; r++) {
            const ivec codes = repeat(a + r * mix->a_row);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = add_pair_products(vnni, sums[r][v], columns[v], codes);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            vec *c = mix->c + (first + r) * vectors + v;
            const vec product = __builtin_convertvector(sums[r][v], vec) * mix->steps[v];
            *c = mix->keep ? *c * mix->keep[v] + product : product;
        }
}

INLINE void mix_rows(i64 rows, i64 vectors, const Mix *mix) {
    // With AVX-512, nothing is rounded unless there is VNNI.
    const bool vnni = LANES == 16;
#define CALL(ROWS) \
    (vectors == 2 ? mix_tile(ROWS, 2, vnni, mix, first) : mix_tile(ROWS, 1, vnni, mix, first))
    for (i64 first = 0; first < rows; first += TILE_ROWS) {
        WITH_CONSTANT_ROWS(MIN(TILE_ROWS, rows - first), CALL)
    }
#undef CALL
}

// Replaces the weights with pairs of codes. Each includes its value's length, and a lane's codes add
// up to 32767, so their products with the values cannot overflow either.
INLINE void round_weights(vec *weights, i64 vectors, const RoundedRun *rounded, i64 count,
                          vec *steps) {
    for (i64 v = 0; v < vectors; v++) {
        vec *column = weights + v;
        vec total = splat(0);
        for (i64 i = 0; i < count; i++) {
            column[i * vectors] *= rounded->value_lengths[i];
            total += column[i * vectors];
        }
        const vec gains = gains_for(total);
        for (i64 i = 0; i < count; i += 2) {
            const vec second = i + 1 < count ? column[(i + 1) * vectors] : splat(0);
            column[i / 2 * vectors] = code_pairs(column[i * vectors] * gains, second * gains);
        }
        steps[v] = choose(total <= NEGLIGIBLE, splat(0), total) / (CODED_LENGTH * CODED_LENGTH);
    }
}

void attend_rounded(Queries *tile, const Keys *keys, const RoundedRun *rounded, i64 count,
                    i64 position) {
    const i64 vectors = tile->vectors;
    vec scores[KEY_RUN * 2], keep[2], steps[2];
    const Mix with_keys = {.a = rounded->words, .a_row = key_words(keys), .a_step = 1,
                           .b = tile->columns, .depth = key_words(keys),
                           .steps = tile->steps, .c = scores};
    mix_rows(count, vectors, &with_keys);
    for (i64 i = 0; i < count; i++)
        for (i64 v = 0; v < vectors; v++) scores[i * vectors + v] *= rounded->key_lengths[i];
    weigh(tile, scores, count, position, keep);
    round_weights(scores, vectors, rounded, count, steps);
    const Mix with_values = {.a = values_of(rounded, keys), .a_row = 1, .a_step = value_words(keys),
                             .b = scores, .depth = CEIL_DIV(count, 2),
                             .steps = steps, .keep = keep, .c = outputs(tile, keys)};
    mix_rows(keys->value_width, vectors, &with_values);
}
