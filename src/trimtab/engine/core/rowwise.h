// The steps between the matrix products. They are plain C, which each set of kernels compiles for its own CPU.
#pragma once

#include <math.h>

#include "layout.h"

INLINE float total(const float lanes[LANES]) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

// Within 3e-7 of exp(x). The clamp keeps whatever is multiplied by it clear of subnormals, which are slow.
INLINE float exponential(float x) {
    x = x < -60 ? -60 : x;
    x = x > 60 ? 60 : x;
    float rounded = x * 1.44269504f + ROUNDER, twos = rounded - ROUNDER;
    float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * from_bits((to_bits(rounded) + 127) << 23);
}

INLINE void list_live(Row row, int size) {
    int32_t *end = row.live;
    for (int i = 0; i < size; i++) *end = i, end += row.codes[i] != 0;
    for (int i = 0; i < SPARE; i++) end[i] = padded(size, BLOCK);
}

INLINE void add_up(Block *restrict block, const int8_t *codes) {
    int16_t fours[BLOCK / 4];
    for (int i = 0; i < BLOCK / 4; i++)
        fours[i] = codes[4 * i] + codes[4 * i + 1] + codes[4 * i + 2] + codes[4 * i + 3];
    UNROLLED for (int half = 0; half < 2; half++)
        block->sums[half] = fours[4 * half] + fours[4 * half + 1] + fours[4 * half + 2] + fours[4 * half + 3];
    UNROLLED for (int i = 0; i < BLOCK / 4; i++)
        block->unbias[i / 2][i % 2] = -IQ2_BIAS * fours[input_of(i / 2 * 2, i % 2 * 2) / 4];
}

static void quantize(Row row, int size, float threshold) {
    for (int first = 0; first < size; first += BLOCK) {
        const float *restrict values = row.values + first;
        Block *restrict block = row.blocks + first / BLOCK;
        float largest = largest_of(values, BLOCK);
        int8_t codes[BLOCK];
        for (int i = 0; i < BLOCK; i++) codes[i] = to_code(fabsf(values[i]) < threshold ? 0 : values[i], largest);
        memcpy(row.codes + first, codes, BLOCK);
        UNROLLED for (int pair = 0; pair < BLOCK / 2; pair++)
            memcpy(&block->quads[pair / 2][pair % 2 * 2], codes + input_of(pair / 2, pair % 2 * 2), 2);
        add_up(block, codes);
        block->scale = largest / 127;
    }
    if (threshold > 0) list_live(row, size);
}

// RMSNorm. `out` may be `values`, and `gains` may be NULL.
static void normalize(float *out, const float *values, const float *gains, int size, float epsilon) {
    float squares[LANES] = {0};
    int whole = size - size % LANES;
    for (int i = 0; i < whole; i += LANES)
        for (int lane = 0; lane < LANES; lane++) squares[lane] += values[i + lane] * values[i + lane];
    for (int i = whole; i < size; i++) squares[0] += values[i] * values[i];
    float scale = 1 / sqrtf(total(squares) / size + epsilon);
    if (gains)
        for (int i = 0; i < size; i++) out[i] = values[i] * scale * gains[i];
    else
        for (int i = 0; i < size; i++) out[i] = values[i] * scale;
}

// In place, with room for LANES more scores after the last.
static void softmax(float *scores, int size, float scale) {
    int whole = padded(size, LANES);
    for (int i = size; i < whole; i++) scores[i] = -INFINITY;
    int32_t best = INT32_MIN;  // as integers that sort like the floats, because only their maximum vectorizes
    for (int i = 0; i < whole; i++) {
        int32_t bits = (int32_t)to_bits(scores[i]), ordered = bits < 0 ? bits ^ INT32_MAX : bits;
        best = ordered > best ? ordered : best;
    }
    float largest = from_bits(best < 0 ? best ^ INT32_MAX : best), sums[LANES] = {0};
    for (int i = 0; i < whole; i++) scores[i] = exponential((scores[i] - largest) * scale);
    for (int i = 0; i < whole; i += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += scores[i + lane];
    float share = 1 / total(sums);
    for (int i = 0; i < whole; i++) scores[i] *= share;
}

// SiLU is x * sigmoid(x), and GELU's tanh form is x * sigmoid(a * x + b * x^3).
static void activate(float *restrict out, const float *gate, const float *up, int size, Activation activation) {
    if (activation == SIGMOID) {
        for (int i = 0; i < size; i++) out[i] = up[i] / (1 + exponential(-gate[i]));
    } else if (activation == CLAMPED_SILU) {
        const float limit = 7;
        for (int i = 0; i < size; i++) {
            float x = gate[i] > limit ? limit : gate[i], y = up[i] > limit ? limit : up[i];
            out[i] = x / (1 + exponential(-1.702f * x)) * ((y < -limit ? -limit : y) + 1);
        }
    } else {
        float linear = activation == GELU ? 1.59576912f : 1, cubic = activation == GELU ? 0.0713548163f : 0;
        for (int i = 0; i < size; i++) {
            float x = gate[i];
            out[i] = x / (1 + exponential(-x * (linear + cubic * x * x))) * up[i];
        }
    }
}

// Scales a band of floats, [size][BAND], and adds the outer product of `size` keys and BAND values.
static void decay_and_add(float *restrict band, float decay, const float *restrict keys, const float *restrict values,
                          int size) {
    for (int i = 0; i < size; i++, band += BAND) {
        ROLLED for (int j = 0; j < BAND; j++)
            band[j] = fmaf(band[j], decay, keys[i] * values[j]);
    }
}

static void narrow(uint16_t *halves, const float *values, int size) {
    for (int i = 0; i < size; i++) halves[i] = to_half(values[i]);
}

// It reads as a planar panel is read, which is the fastest way.
static uint64_t read_words(const uint64_t *words, size_t count) {
    size_t stream = count / STREAMS;
    uint64_t sum = 0;
    for (size_t i = 0; i < stream; i++) {
        UNROLLED for (int s = 0; s < STREAMS; s++)
            sum += words[s * stream + i];
    }
    for (size_t i = STREAMS * stream; i < count; i++) sum += words[i];
    return sum;
}

// Takes the set's first three kernels.
#define KERNELS(...) {__VA_ARGS__, weigh, quantize, normalize, softmax, activate, decay_and_add, narrow, read_words}
