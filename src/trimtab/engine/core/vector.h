// The fast kernels, written once. avx2.c and neon.c define these types and their few operations, then include this:
//
//     Floats  8 floats
//     Codes   codes of up to 4 bits, for 16 outputs and 2 inputs
//     Pair    2 inputs
//     Sums    16 int16 sums, which wrap
//
// A plane's codes less their centre are within [-8, 7], so a group's true sum fits int16: 32 * 8 * 127 < 2^15. A sum
// starts at -centre * (the inputs' sum), and may wrap on the way there.
#pragma once

#include "layout.h"
#include "rowwise.h"

#define UNROLLED _Pragma("GCC unroll 16")

enum {
    QUARTERS = STRIP / 16,
    DEPTH = 4,  // groups unpacked at once for many rows, so that their outputs are fetched less often
    FEW = 8,    // up to this many rows, reading the weights is what takes the time
    LINE = 64,
};

// A strip, unpacked.
typedef struct {
    Codes planes[2][BLOCK / 2][QUARTERS];
    Floats scales[STRIP / 8], offsets[STRIP / 8];
} Tile;

// A strip's bytes are scattered over its group, which no hardware prefetcher follows. So for each byte unpacked, one
// is asked for at `ahead`, which runs straight through the groups to come.
INLINE uintptr_t unpack(Format format, Strip strip, Tile *tile, uintptr_t ahead) {
    size_t share = group_bytes(format, STRIP), pairs = format.group / 2, lines = (share / pairs + LINE - 1) / LINE;
    for (size_t pair = 0; pair < pairs; pair++) {
        UNROLLED for (size_t line = 0; line < lines; line++)
            __builtin_prefetch((const void *)(ahead + pair * (share / pairs) + line * LINE));
        load_codes(tile->planes[0][pair], strip.low + 2 * pair * strip.run, strip.run, 4);
        if (format.high_bits) load_codes(tile->planes[1][pair], strip.high + 2 * pair * strip.run, strip.run, format.high_bits);
    }
    UNROLLED for (int i = 0; i < STRIP / 8; i++) {
        tile->scales[i] = load_halves(strip.scales + 8 * i);
        if (format.has_offsets) tile->offsets[i] = load_halves(strip.offsets + 8 * i);
    }
    return ahead + share;
}

// Adds one group's products to `count` rows of outputs; 1 or 2.
INLINE void apply(Format format, const Tile *tile, int group, const Row *rows, int count, float *out, size_t stride) {
    const Block *blocks[2];
    int inputs[2], half = format.group < BLOCK ? group % 2 : 0;
    Sums sums[2][2][QUARTERS];  // [plane][row]
    UNROLLED for (int row = 0; row < count; row++) {
        blocks[row] = rows[row].blocks + (format.group < BLOCK ? group / 2 : group);
        inputs[row] = blocks[row]->sums[half] + (format.group < BLOCK ? 0 : blocks[row]->sums[1]);
    }
    UNROLLED for (int plane = 0; plane < (format.high_bits ? 2 : 1); plane++) {
        UNROLLED for (int row = 0; row < count; row++)
            UNROLLED for (int q = 0; q < QUARTERS; q++)
                sums[plane][row][q] = splat_sums(-(plane ? format.zero / 16 : 8) * inputs[row]);
        _Pragma("GCC unroll 2") for (int pair = 0; pair < format.group / 2; pair++) {
            UNROLLED for (int row = 0; row < count; row++) {
                Pair both = load_pair(blocks[row]->pairs[8 * half + pair]);
                UNROLLED for (int q = 0; q < QUARTERS; q++)
                    sums[plane][row][q] = add_products(sums[plane][row][q], tile->planes[plane][pair][q], both);
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        Floats scale = splat(blocks[row]->scale), all_inputs = splat(inputs[row] * blocks[row]->scale);
        UNROLLED for (int i = 0; i < STRIP / 8; i++) {
            Floats products = format.high_bits ? join(sums[0][row][i / 2], sums[1][row][i / 2], i % 2, 8 * inputs[row])
                                               : widen(sums[0][row][i / 2], i % 2);
            Floats result = fused(products, times(tile->scales[i], scale), load(out + row * stride + 8 * i));
            store(out + row * stride + 8 * i, format.has_offsets ? fused(tile->offsets[i], all_inputs, result) : result);
        }
    }
}

INLINE void multiply_as(Type type, const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    Format format = format_of(type);
    int groups = panel->inputs / format.group, step = count > FEW ? DEPTH : 1;
    uintptr_t ahead = (uintptr_t)panel->data + step * group_bytes(format, panel->width);
    for (int row = 0; row < count; row++) memset(out + row * stride, 0, panel->width * sizeof(float));
    for (int group = 0; group < groups; group += step) {
        int depth = least(step, groups - group);
        for (int first = 0; first < panel->width; first += STRIP) {
            Tile tiles[DEPTH];
            for (int d = 0; d < depth; d++) ahead = unpack(format, strip_at(panel, format, group + d, first), tiles + d, ahead);
            for (int row = 0; row < count; row += 2) {
                float *at = out + row * stride + first;
                for (int d = 0; d < depth; d++) {
                    if (row + 1 < count) apply(format, tiles + d, group + d, rows + row, 2, at, stride);
                    else apply(format, tiles + d, group + d, rows + row, 1, at, stride);
                }
            }
        }
    }
}

static void multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    switch (panel->type) {
        case Q4_0: multiply_as(Q4_0, panel, rows, count, out, stride); break;
        case Q5_0: multiply_as(Q5_0, panel, rows, count, out, stride); break;
        case Q8_0: multiply_as(Q8_0, panel, rows, count, out, stride); break;
        case Q4_K: multiply_as(Q4_K, panel, rows, count, out, stride); break;
        default: multiply_as(Q6_K, panel, rows, count, out, stride);
    }
}

INLINE void weigh_rows(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    Floats sums[TILE][BAND / 8];
    UNROLLED for (int row = 0; row < count; row++)
        UNROLLED for (int i = 0; i < BAND / 8; i++) sums[row][i] = splat(0);
    for (size_t input = 0; input < (size_t)inputs; input++) {
        __builtin_prefetch((const void *)((uintptr_t)band + (input + 32) * BAND * float_bytes(type)));
        UNROLLED for (int i = 0; i < BAND / 8; i++) {
            size_t at = input * BAND + 8 * i;
            Floats weights = type == F32   ? load((const float *)band + at)
                             : type == F16 ? load_halves((const uint16_t *)band + at)
                                           : load_bfloats((const uint16_t *)band + at);
            UNROLLED for (int row = 0; row < count; row++)
                sums[row][i] = fused(weights, splat(rows[row].values[input]), sums[row][i]);
        }
    }
    UNROLLED for (int row = 0; row < count; row++)
        UNROLLED for (int i = 0; i < BAND / 8; i++) store(out + row * stride + 8 * i, sums[row][i]);
}

INLINE void weigh_as(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    if (count == 1) weigh_rows(type, band, inputs, rows, 1, out, stride);
    else if (count == 2) weigh_rows(type, band, inputs, rows, 2, out, stride);
    else weigh_rows(type, band, inputs, rows, TILE, out, stride);
}

static void weigh(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    if (type == F16) weigh_as(F16, band, inputs, rows, count, out, stride);
    else if (type == BF16) weigh_as(BF16, band, inputs, rows, count, out, stride);
    else weigh_as(F32, band, inputs, rows, count, out, stride);
}
