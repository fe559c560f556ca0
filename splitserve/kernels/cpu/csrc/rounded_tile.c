#include "rounded_tile.h"

#include "threads.h"

#define CODED_LENGTH 32767.0f
// Anything smaller counts as zero, which keeps slow subnormal numbers out of later products.
#define NEGLIGIBLE 1e-15f

// A code is half of a word, which the compiler must allow for.
typedef int16_t __attribute__((may_alias)) Code;

INLINE i64 rounded_width(const Keys *keys) { return keys->key_width - keys->rope_width; }

INLINE i64 key_words(const Keys *keys) { return CEIL_DIV(rounded_width(keys), 2); }

// An odd number of cache lines keeps the rows in different sets of the first-level cache.
INLINE i64 value_words(const Keys *keys) { return 16 * (CEIL_DIV(keys->value_width, 16) | 1); }

static void find_room(RoundedRun *rounded, const Keys *keys) {
    const i64 for_keys = KEY_RUN * key_words(keys), for_values = KEY_RUN / 2 * value_words(keys);
    const i64 words = for_keys + for_values + KEY_RUN * keys->rope_width;
    rounded->keys = scratch(SCRATCH_ROUNDED_KEYS, words * sizeof(uint32_t));
    rounded->values = rounded->keys + for_keys;
    rounded->ropes = (float *)(rounded->values + for_values);
}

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
    return (vec)(((uvec)(low + ROUNDER) & 0xffff) | (uvec)(high + ROUNDER) << 16);
}

// Replaces `count` vectors, which lie `stride` apart, with half as many vectors of pairs of codes.
INLINE void round_column(vec *column, i64 stride, i64 count, vec gains) {
    for (i64 i = 0; i < count; i += 2) {
        const vec second = i + 1 < count ? column[(i + 1) * stride] : splat(0);
        column[i / 2 * stride] = code_pairs(column[i * stride] * gains, second * gains);
    }
}

void round_queries(Queries *tile, const Keys *keys) {
    const i64 vectors = tile->vectors, width = rounded_width(keys);
    for (i64 v = 0; v < vectors; v++) {
        vec *column = tile->columns + v;
        vec lengths = splat(0);
        for (i64 i = 0; i < width; i++) lengths += column[i * vectors] * column[i * vectors];
        for (int lane = 0; lane < LANES; lane++) lengths[lane] = sqrtf(lengths[lane]);
        round_column(column, vectors, width, gains_for(lengths));
        tile->steps[v] = lengths / (CODED_LENGTH * CODED_LENGTH);
    }
}

INLINE void round_key(RoundedRun *rounded, const Keys *keys, i64 index, const float *key) {
    const i64 width = rounded_width(keys);
    uint32_t *restrict words = rounded->keys + index * key_words(keys);
    rounded->key_lengths[index] = length_of(key, width);
    const float gain = gain_for(rounded->key_lengths[index]);
    for (i64 i = 0; i < width / 2; i++) words[i] = code_pair(key[2 * i] * gain, key[2 * i + 1] * gain);
    if (width % 2) words[width / 2] = code_pair(key[width - 1] * gain, 0);
    memcpy(rounded->ropes + index * keys->rope_width, key + width, keys->rope_width * sizeof(float));
}

// Rounds the values at an even `index` and the next, whose lengths are known.
INLINE void round_values(RoundedRun *rounded, const Keys *keys, i64 index, const float *first,
                         const float *second) {
    uint32_t *restrict words = rounded->values + index / 2 * value_words(keys);
    const float first_gain = gain_for(rounded->value_lengths[index]);
    const float second_gain = gain_for(rounded->value_lengths[index + 1]);
    for (i64 i = 0; i < keys->value_width; i++)
        words[i] = code_pair(first[i] * first_gain, second[i] * second_gain);
}

// An odd last key is repeated to fill its pair. It gets no weight there.
void round_keys(RoundedRun *rounded, const Keys *keys, i64 row, i64 count) {
    find_room(rounded, keys);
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

INLINE float length_of_entry(const char *entry, i64 words) {
    vec squares[2] = {0}, halves[2];
    for (i64 i = 0; i < words; i += LANES) {
        load_bf16_pairs(entry + i * sizeof(uint32_t), halves);
        UNROLL for (int v = 0; v < 2; v++) squares[v] += halves[v] * halves[v];
    }
    return sqrtf(vec_sum(squares[0] + squares[1]));
}

INLINE void interleave(const Code *first, const Code *second, i64 count, Code *restrict to) {
    for (i64 i = 0; i < count; i++) {
        to[2 * i] = first[i];
        to[2 * i + 1] = second[i];
    }
}

void round_entries(RoundedRun *rounded, const Keys *keys, const Cache *cache, const Run *run) {
    const i64 words = key_words(keys), latent = keys->value_width;
    find_room(rounded, keys);
    // Finding all the lengths first lets the processor work on several at once.
    for (i64 index = 0; index < run->count; index++) {
        rounded->key_lengths[index] = length_of_entry(run->entries[index], words);
        rounded->value_lengths[index] = rounded->key_lengths[index];
    }
    for (i64 index = 0; index < run->count; index++) {
        const char *entry = run->entries[index];
        const float gain = gain_for(rounded->key_lengths[index]);
        uint32_t *codes = rounded->keys + index * words;
        for (i64 i = 0; i < words; i += LANES) {
            vec halves[2];
            load_bf16_pairs(entry + i * sizeof(uint32_t), halves);
            store((float *)(codes + i), code_pairs(halves[0] * gain, halves[1] * gain));
        }
        read_rope(cache, entry, rounded->ropes + index * keys->rope_width);
        const bool ends_pair = index % 2 == 1 || index + 1 == run->count;
        if (ends_pair)
            interleave((Code *)(codes - index % 2 * words), (Code *)codes, latent,
                       (Code *)(rounded->values + index / 2 * value_words(keys)));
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

INLINE void mix_rows(i64 rows, i64 vectors, const Mix *mix, Fetch *next) {
    // With AVX-512, nothing is rounded unless there is VNNI.
    const bool vnni = LANES == 16;
#define CALL(ROWS) \
    (vectors == 2 ? mix_tile(ROWS, 2, vnni, mix, first) : mix_tile(ROWS, 1, vnni, mix, first))
    for (i64 first = 0; first < rows; first += TILE_ROWS) {
        if (next) fetch_some(next);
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
        round_column(column, vectors, count, gains_for(total));
        steps[v] = choose(total <= NEGLIGIBLE, splat(0), total) / (CODED_LENGTH * CODED_LENGTH);
    }
}

void attend_rounded(Queries *tile, const Keys *keys, const RoundedRun *rounded, i64 count,
                    i64 position, Fetch *next) {
    const i64 vectors = tile->vectors;
    vec scores[KEY_RUN * 2], keep[2], steps[2];
    const Mix with_keys = {.a = rounded->keys, .a_row = key_words(keys), .a_step = 1,
                           .b = tile->columns, .depth = key_words(keys),
                           .steps = tile->steps, .c = scores};
    mix_rows(count, vectors, &with_keys, NULL);
    for (i64 i = 0; i < count; i++)
        for (i64 v = 0; v < vectors; v++) scores[i * vectors + v] *= rounded->key_lengths[i];
    add_rope_scores(tile, keys, rounded->ropes, count, scores);
    weigh(tile, scores, count, position, keep);
    round_weights(scores, vectors, rounded, count, steps);
    const Mix with_values = {.a = rounded->values, .a_row = 1, .a_step = value_words(keys),
                             .b = scores, .depth = CEIL_DIV(count, 2),
                             .steps = steps, .keep = keep, .c = outputs(tile, keys)};
    mix_rows(keys->value_width, vectors, &with_values, next);
}
