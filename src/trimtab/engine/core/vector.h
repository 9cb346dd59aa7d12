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
#define ROLLED _Pragma("GCC unroll 1")

enum {
    QUARTERS = STRIP / 16,
    SWEEP = 4,    // inputs whose runs are read side by side, for one row
    LEAD = 2048,  // bytes by which prefetching leads them
    DEPTH = 4,    // groups unpacked at once for many rows, so that their outputs are fetched less often
    FEW = 8,      // up to this many rows, reading the weights is what takes the time
    LINE = 64,
};

typedef Sums Partial[2][QUARTERS];  // a strip's, for each plane

// One row's inputs to one group.
typedef struct {
    const int8_t (*pairs)[4];
    int sum;
    float scale;
} Inputs;

INLINE Inputs inputs_of(Format format, Row row, int group) {
    const Block *block = row.blocks + (format.group == BLOCK ? group : group >> 1);
    if (format.group == BLOCK) return (Inputs){block->pairs, block->sums[0] + block->sums[1], block->scale};
    return (Inputs){block->pairs + (group & 1) * 8, block->sums[group & 1], block->scale};
}

// The hardware's prefetcher alone reaches half the bandwidth. So for each byte that a kernel reads, it asks for one at
// `ahead`, which runs straight through the panel. It is an integer because it runs past the end.
INLINE uintptr_t look_ahead(uintptr_t ahead, size_t bytes) {
    UNROLLED for (size_t at = 0; at < bytes; at += LINE)
        __builtin_prefetch((const void *)(ahead + at));
    return ahead + bytes;
}

INLINE void load_plane_pair(Codes codes[QUARTERS], Format format, Strip strip, int plane, int pair) {
    load_codes(codes, (plane ? strip.high : strip.low) + 2 * pair * strip.run, strip.run, plane ? format.high_bits : 4);
}

INLINE Sums start_sums(Format format, int plane, Inputs inputs) {
    return splat_sums(-(plane ? format.zero / 16 : 8) * inputs.sum);
}

// Scales a strip's sums, and adds them to its outputs.
INLINE void finish(Format format, Strip strip, Partial sums, Inputs inputs, int group, float *out) {
    static const float ZEROS[STRIP];
    const float *before = group ? out : ZEROS;
    UNROLLED for (int i = 0; i < STRIP / 8; i++) {
        Floats products = format.high_bits ? join(sums[0][i / 2], sums[1][i / 2], i % 2, 8 * inputs.sum)
                                           : widen(sums[0][i / 2], i % 2);
        Floats result =
            fused(products, times(load_halves(strip.scales + 8 * i), splat(inputs.scale)), load(before + 8 * i));
        if (format.has_offsets)
            result = fused(load_halves(strip.offsets + 8 * i), splat(inputs.sum * inputs.scale), result);
        store(out + 8 * i, result);
    }
}

// Takes SWEEP inputs of a group, from `input` on, across the whole width, which reads memory almost in order.
INLINE uintptr_t sweep(Format format, Panel panel, int group, int input, Inputs inputs, Partial *kept, uintptr_t ahead,
                       float *out) {
    int planes = format.high_bits ? 2 : 1;
    Pair pairs[SWEEP / 2];
    UNROLLED for (int i = 0; i < SWEEP / 2; i++)
        pairs[i] = load_pair(inputs.pairs[input / 2 + i]);
    for (int first = 0; first < panel.width; first += STRIP, kept++) {
        Strip strip = strip_at(&panel, format, group, first);
        Partial sums;
        ahead = look_ahead(ahead, group_bytes(format, STRIP) * SWEEP / format.group);
        UNROLLED for (int plane = 0; plane < planes; plane++) {
            UNROLLED for (int q = 0; q < QUARTERS; q++)
                sums[plane][q] = input ? (*kept)[plane][q] : start_sums(format, plane, inputs);
            UNROLLED for (int i = 0; i < SWEEP / 2; i++) {
                Codes codes[QUARTERS];
                load_plane_pair(codes, format, strip, plane, input / 2 + i);
                UNROLLED for (int q = 0; q < QUARTERS; q++)
                    sums[plane][q] = add_products(sums[plane][q], codes[q], pairs[i]);
            }
            UNROLLED for (int q = 0; q < QUARTERS; q++)
                if (input + SWEEP < format.group) (*kept)[plane][q] = sums[plane][q];
        }
        if (input + SWEEP == format.group) finish(format, strip, sums, inputs, group, out + first);
    }
    return ahead;
}

INLINE void multiply_one(Format format, Panel panel, Row row, float *out) {
    Partial kept[WIDEST / STRIP];
    size_t lead = scale_bytes(format, panel.width) + SWEEP * run_bytes(format, panel.width) + LEAD;
    uintptr_t ahead = (uintptr_t)panel.data + lead;
    for (int group = 0; group < panel.inputs / format.group; group++) {
        Inputs inputs = inputs_of(format, row, group);
        UNROLLED for (int input = 0; input < format.group; input += SWEEP)
            ahead = sweep(format, panel, group, input, inputs, kept, ahead, out);
    }
}

// A strip with its codes unpacked, for many rows to use.
typedef struct {
    Codes codes[2][BLOCK / 2][QUARTERS];
    Strip strip;
} Tile;

INLINE void unpack(Format format, Strip strip, uintptr_t ahead, Tile *tile) {
    tile->strip = strip;
    UNROLLED for (int pair = 0; pair < format.group / 2; pair++) {
        ahead = look_ahead(ahead, group_bytes(format, STRIP) * 2 / format.group);
        load_plane_pair(tile->codes[0][pair], format, strip, 0, pair);
        if (format.high_bits) load_plane_pair(tile->codes[1][pair], format, strip, 1, pair);
    }
}

// Adds one group's products to `count` rows of outputs: 1 or 2.
INLINE void apply(Format format, const Tile *tile, int group, const Row *rows, int count, float *out, size_t stride) {
    int planes = format.high_bits ? 2 : 1;
    Inputs inputs[2] = {inputs_of(format, rows[0], group), inputs_of(format, rows[count - 1], group)};
    Partial sums[2];
    UNROLLED for (int plane = 0; plane < planes; plane++) {
        UNROLLED for (int row = 0; row < count; row++) {
            UNROLLED for (int q = 0; q < QUARTERS; q++)
                sums[row][plane][q] = start_sums(format, plane, inputs[row]);
        }
        ROLLED for (int pair = 0; pair < format.group / 2; pair++) {
            Pair pairs[2] = {load_pair(inputs[0].pairs[pair]), load_pair(inputs[1].pairs[pair])};
            UNROLLED for (int q = 0; q < QUARTERS; q++) {
                Codes codes = in_register(tile->codes[plane][pair][q]);
                UNROLLED for (int row = 0; row < count; row++)
                    sums[row][plane][q] = add_products(sums[row][plane][q], codes, pairs[row]);
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++)
        finish(format, tile->strip, sums[row], inputs[row], group, out + row * stride);
}

INLINE void multiply_many(Format format, Panel panel, const Row *rows, int count, float *out, size_t stride) {
    int groups = panel.inputs / format.group, step = count > FEW ? DEPTH : 1;
    uintptr_t ahead = (uintptr_t)panel.data + step * group_bytes(format, panel.width);
    for (int group = 0; group < groups; group += step) {
        int depth = least(step, groups - group);
        for (int first = 0; first < panel.width; first += STRIP) {
            Tile tiles[DEPTH];
            for (int d = 0; d < depth; d++, ahead += group_bytes(format, STRIP))
                unpack(format, strip_at(&panel, format, group + d, first), ahead, tiles + d);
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

INLINE void multiply_as(Type type, const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    if (count == 1) multiply_one(format_of(type), *panel, *rows, out);
    else multiply_many(format_of(type), *panel, rows, count, out, stride);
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
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int i = 0; i < BAND / 8; i++)
            sums[row][i] = splat(0);
    }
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
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int i = 0; i < BAND / 8; i++)
            store(out + row * stride + 8 * i, sums[row][i]);
    }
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
