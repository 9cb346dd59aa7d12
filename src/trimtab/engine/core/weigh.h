// The product of a band of floats with a few rows: float weights, and both products of attention. Besides tile.h's
// operations, a file defines `load_bfloats`, and WEIGHED, the rows whose sums fit the registers.
#pragma once

#include "blocks.h"

INLINE Floats load_as(Type type, const void *band, size_t index) {
    const uint8_t *at = (const uint8_t *)band + index * float_bytes(type);
    return type == F32    ? load((const float *)at)
           : type == F16  ? load_halves(at)
           : type == BF16 ? load_bfloats(at)
                          : load_bytes(at);
}

INLINE void weigh_rows(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    Floats sums[WEIGHED][BAND / WIDTH];
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int i = 0; i < BAND / WIDTH; i++)
            sums[row][i] = splat(0);
    }
    for (size_t input = 0; input < (size_t)inputs; input++) {
        look_ahead((uintptr_t)band + input * BAND * float_bytes(type) + 2048, BAND * float_bytes(type));
        UNROLLED for (int i = 0; i < BAND / WIDTH; i++) {
            Floats weights = load_as(type, band, input * BAND + WIDTH * i);
            UNROLLED for (int row = 0; row < count; row++) {
                sums[row][i] = fused(weights, splat(rows[row].values[input]), sums[row][i]);
                PIN(sums[row][i]);
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int i = 0; i < BAND / WIDTH; i++)
            store(out + row * stride + WIDTH * i, sums[row][i]);
    }
}

INLINE void weigh_as(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    for (int some; count; count -= some, rows += some, out += some * stride) {
        if (count >= WEIGHED) weigh_rows(type, band, inputs, rows, some = WEIGHED, out, stride);
        else if (count >= 3) weigh_rows(type, band, inputs, rows, some = 3, out, stride);
        else if (count == 2) weigh_rows(type, band, inputs, rows, some = 2, out, stride);
        else weigh_rows(type, band, inputs, rows, some = 1, out, stride);
    }
}

static void weigh(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    if (type == F16) weigh_as(F16, band, inputs, rows, count, out, stride);
    else if (type == BF16) weigh_as(BF16, band, inputs, rows, count, out, stride);
    else if (type == I8) weigh_as(I8, band, inputs, rows, count, out, stride);
    else weigh_as(F32, band, inputs, rows, count, out, stride);
}
