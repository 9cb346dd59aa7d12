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

enum {
    QUARTERS = STRIP / 16,
    SWEEP = 4,    // inputs whose runs are read side by side
    LEAD = 2048,  // bytes by which prefetching leads them
    DEPTH = 4,    // groups unpacked at once for many rows, so that their outputs are fetched less often
    FEW = 8,      // up to this many rows, reading the weights is what takes the time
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

// Two of a group's inputs, by their places in it.
INLINE void load_plane_pair(Codes codes[QUARTERS], Format format, Strip strip, int plane, int first, int second) {
    const uint8_t *runs = plane ? strip.high : strip.low;
    load_codes(codes, runs + first * strip.run, runs + second * strip.run, plane ? format.high_bits : 4);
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

// SWEEP of a group's inputs, which a few rows take across a panel's whole width. That reads memory almost in order.
typedef struct {
    int places[SWEEP], group, count;
    bool opens, closes;  // its group
    const Inputs *inputs;  // for each row
    Pair (*pairs)[SWEEP / 2];
} Sweep;

INLINE void sweep_strip(Format format, Strip strip, const Sweep *sweep, Partial *kept, float *out, size_t stride) {
    int planes = format.high_bits ? 2 : 1;
    Partial sums[FEW];
    UNROLLED for (int plane = 0; plane < planes; plane++) {
        Codes codes[SWEEP / 2][QUARTERS];
        UNROLLED for (int i = 0; i < SWEEP / 2; i++)
            load_plane_pair(codes[i], format, strip, plane, sweep->places[2 * i], sweep->places[2 * i + 1]);
        ROLLED for (int row = 0; row < sweep->count; row++) {
            UNROLLED for (int q = 0; q < QUARTERS; q++) {
                Sums sum = sweep->opens ? start_sums(format, plane, sweep->inputs[row]) : kept[row][plane][q];
                UNROLLED for (int i = 0; i < SWEEP / 2; i++)
                    sum = add_products(sum, codes[i][q], sweep->pairs[row][i]);
                (sweep->closes ? sums : kept)[row][plane][q] = sum;
            }
        }
    }
    ROLLED for (int row = 0; row < sweep->count; row++)
        if (sweep->closes) finish(format, strip, sums[row], sweep->inputs[row], sweep->group, out + row * stride);
}

INLINE void multiply_few(Format format, Panel panel, const Row *rows, int count, float *out, size_t stride) {
    Partial kept[WIDEST / STRIP];
    size_t lead = scale_bytes(format, panel.width) + SWEEP * run_bytes(format, panel.width) + LEAD;
    uintptr_t ahead = (uintptr_t)panel.data + lead;
    for (int group = 0; group < panel.inputs / format.group; group++) {
        Inputs inputs[FEW];
        Pair pairs[FEW][SWEEP / 2];
        Sweep sweep = {.group = group, .count = count, .inputs = inputs, .pairs = pairs};
        ROLLED for (int row = 0; row < count; row++)
            inputs[row] = inputs_of(format, rows[row], group);
        UNROLLED for (int input = 0; input < format.group; input += SWEEP) {
            sweep.opens = !input, sweep.closes = input + SWEEP == format.group;
            UNROLLED for (int i = 0; i < SWEEP; i++)
                sweep.places[i] = input + i;
            ROLLED for (int row = 0; row < count; row++) {
                UNROLLED for (int i = 0; i < SWEEP / 2; i++)
                    pairs[row][i] = load_pair(inputs[row].pairs[input / 2 + i]);
            }
            for (int first = 0; first < panel.width; first += STRIP) {
                ahead = look_ahead(ahead, group_bytes(format, STRIP) * SWEEP / format.group);
                sweep_strip(format, strip_at(&panel, format, group, first), &sweep, kept + first / STRIP * count,
                            out + first, stride);
            }
        }
    }
}

// Each input prefetches the run of the live one that is `lead` after it. A group's end prefetches the next one's scales.
INLINE void sweep_live(Format format, Panel panel, Row row, int group, const int32_t *live, int count, int lead,
                       bool opens, bool closes, Partial *kept, float *out) {
    Inputs inputs = inputs_of(format, row, group);
    Pair pairs[SWEEP / 2];
    Sweep sweep = {.group = group, .count = 1, .opens = opens, .closes = closes, .inputs = &inputs, .pairs = &pairs};
    uintptr_t ahead[SWEEP];
    int8_t codes[SWEEP];
    UNROLLED for (int i = 0; i < SWEEP; i++) {
        int at = !closes || i < count ? i : 0;  // a short sweep takes its first input again, times zero
        size_t later = live[at + lead];
        sweep.places[i] = (uint32_t)live[at] % format.group, codes[i] = at == i ? row.codes[live[i]] : 0;
        ahead[i] = (uintptr_t)panel.data + (later / format.group + 1) * scale_bytes(format, panel.width) +
                   later * run_bytes(format, panel.width);
    }
    UNROLLED for (int i = 0; i < SWEEP; i += 2)
        pairs[i / 2] = load_pair((int8_t[]){codes[i], codes[i + 1], codes[i], codes[i + 1]});
    uintptr_t scales = (uintptr_t)panel.data + (group + 1) * group_bytes(format, panel.width);
    for (int first = 0; first < panel.width; first += STRIP) {
        UNROLLED for (int i = 0; i < SWEEP; i++)
            look_ahead(ahead[i] + run_bytes(format, first), 1);
        if (closes) scales = look_ahead(scales, scale_bytes(format, STRIP));
        sweep_strip(format, strip_at(&panel, format, group, first), &sweep, kept + first / STRIP, out + first, 0);
    }
}

INLINE void multiply_live_as(Type type, Panel panel, Row row, float *out) {
    Format format = format_of(type);
    Partial kept[WIDEST / STRIP];
    int lead = least(SWEEP + LEAD / (int)run_bytes(format, panel.width), SPARE - SWEEP);
    const int32_t *live = row.live;
    for (int group = 0; group < panel.inputs / format.group; group++) {
        const int32_t *end = live;
        while (*end < (group + 1) * format.group) end++;
        if (end == live) {  // it adds nothing, but for a NaN
            Partial none = {0};
            for (int first = 0; first < panel.width; first += STRIP)
                finish(format, strip_at(&panel, format, group, first), none, inputs_of(format, row, group), group,
                       out + first);
        } else if (end - live <= SWEEP) {
            sweep_live(format, panel, row, group, live, end - live, lead, true, true, kept, out);
        } else {
            sweep_live(format, panel, row, group, live, SWEEP, lead, true, false, kept, out);
            for (live += SWEEP; end - live > SWEEP; live += SWEEP)
                sweep_live(format, panel, row, group, live, SWEEP, lead, false, false, kept, out);
            sweep_live(format, panel, row, group, live, end - live, lead, false, true, kept, out);
        }
        live = end;
    }
}

static void multiply_live(const Panel *panel, Row row, float *out) {
    FOR_FORMATS(panel->type, multiply_live_as, *panel, row, out);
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
        load_plane_pair(tile->codes[0][pair], format, strip, 0, 2 * pair, 2 * pair + 1);
        if (format.high_bits) load_plane_pair(tile->codes[1][pair], format, strip, 1, 2 * pair, 2 * pair + 1);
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
    if (count == 1) multiply_few(format_of(type), *panel, rows, 1, out, stride);  // compiled apart
    else if (count <= FEW && count * panel->width <= WIDEST)
        multiply_few(format_of(type), *panel, rows, count, out, stride);
    else multiply_many(format_of(type), *panel, rows, count, out, stride);
}

static void multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    FOR_FORMATS(panel->type, multiply_as, panel, rows, count, out, stride);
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
