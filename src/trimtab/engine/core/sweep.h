// The products of a planar panel with a few rows, where reading the weights is what takes the time. sweep_avx2.c and
// sweep_neon.c define these types and their few operations, then include this:
//
//     Floats  8 floats
//     Codes   codes of up to 4 bits, for 16 outputs and 2 inputs
//     Pair    2 inputs
//     Sums    16 int16 sums, which wrap
//
// A plane's codes less their centre are within [-8, 7], so a group's true sum fits int16: 32 * 8 * 127 < 2^15. A sum
// starts at -centre * (the inputs' sum), and may wrap on the way there.
#pragma once

#include "stored.h"

enum {
    QUARTERS = STRIP / 16,
    SWEEP = STREAMS,   // inputs whose runs are read side by side
    LIVE_LEAD = 2048,  // bytes by which prefetching leads them, where it jumps from run to run
    FEW = 3,           // the most rows
};

typedef Sums Partial[2][QUARTERS];  // a strip's, for each plane

// One row's inputs to one group.
typedef struct {
    const int8_t *codes;
    int sum;
    float scale;
} Inputs;

INLINE Inputs inputs_of(Format format, Row row, int group) {
    const Block *block = row.blocks + (format.group == BLOCK ? group : group >> 1);
    if (format.group == BLOCK)
        return (Inputs){row.codes + group * BLOCK, block->sums[0] + block->sums[1], block->scale};
    return (Inputs){row.codes + group * format.group, block->sums[group & 1], block->scale};
}

// Two of a group's inputs, by their places in it.
INLINE void load_plane_pair(Codes codes[QUARTERS], Format format, Strip strip, int plane, int first, int second) {
    const uint8_t *runs = plane ? strip.high : strip.low;
    load_codes(codes, runs + run_offset(strip, first), runs + run_offset(strip, second), plane ? format.high_bits : 4);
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
            fused(products, times(load_halves(scales_at(strip, 8 * i)), splat(inputs.scale)), load(before + 8 * i));
        if (format.has_offsets)
            result = fused(load_halves(offsets_at(strip, 8 * i)), splat(inputs.sum * inputs.scale), result);
        store(out + 8 * i, result);
    }
}

// SWEEP of a group's inputs, which a few rows take across a panel's whole width. That reads each stream in order.
typedef struct {
    int places[SWEEP], group, count;
    bool opens, closes;    // its group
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

// Prefetches each stream's start, which a small panel would otherwise wait for. Returns where to go on from.
INLINE uintptr_t gain_lead(Format format, const Panel *panel, size_t lead) {
    uintptr_t ahead = (uintptr_t)panel->data;
    uintptr_t end = ahead + scale_bytes(format, panel->width) + lead;
    while (ahead < end) ahead = look_ahead_in_streams(ahead, LINE, stream_bytes(format, panel));
    return end;
}

INLINE void sweep_rows(Format format, Panel panel, const Row *rows, int count, float *out, size_t stride, size_t lead) {
    Partial kept[WIDEST / STRIP];
    uintptr_t ahead = gain_lead(format, &panel, lead);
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
                    pairs[row][i] = load_pair(inputs[row].codes + input + 2 * i);
            }
            for (int first = 0; first < panel.width; first += STRIP) {
                Strip strip = strip_at(&panel, format, group, first);
                ahead = look_ahead_in_streams(ahead, group_bytes(format, STRIP) * SWEEP / format.group, strip.stream);
                sweep_strip(format, strip, &sweep, kept + first / STRIP * count, out + first, stride);
            }
        }
    }
}

// Each input prefetches the run of the live one that is `lead` after it. A group's end prefetches the next one's
// scales.
INLINE void sweep_some(Format format, Panel panel, Row row, int group, const int32_t *live, int count, int lead,
                       bool opens, bool closes, Partial *kept, float *out) {
    Inputs inputs = inputs_of(format, row, group);
    Pair pairs[SWEEP / 2];
    Sweep sweep = {.group = group, .count = 1, .opens = opens, .closes = closes, .inputs = &inputs, .pairs = &pairs};
    uintptr_t ahead[SWEEP];
    int8_t codes[SWEEP];
    UNROLLED for (int i = 0; i < SWEEP; i++) {
        int at = !closes || i < count ? i : 0;  // a short sweep takes its first input again, times zero
        unsigned later = live[at + lead];
        Strip strip = strip_at(&panel, format, later / format.group, 0);
        sweep.places[i] = (uint32_t)live[at] % format.group, codes[i] = at == i ? row.codes[live[i]] : 0;
        ahead[i] = (uintptr_t)strip.low + run_offset(strip, later % format.group);
    }
    UNROLLED for (int i = 0; i < SWEEP; i += 2)
        pairs[i / 2] = load_pair(codes + i);
    uintptr_t scales = (uintptr_t)panel.data + (group + 1) * group_bytes(format, panel.width);
    for (int first = 0; first < panel.width; first += STRIP) {
        UNROLLED for (int i = 0; i < SWEEP; i++)
            look_ahead(ahead[i] + run_bytes(format, first), 1);
        if (closes) scales = look_ahead_in_streams(scales, scale_bytes(format, STRIP), stream_bytes(format, &panel));
        sweep_strip(format, strip_at(&panel, format, group, first), &sweep, kept + first / STRIP, out + first, 0);
    }
}

INLINE void sweep_live_as(Type type, Panel panel, Row row, float *out) {
    Format format = format_of(type);
    Partial kept[WIDEST / STRIP];
    int lead = least(SWEEP + LIVE_LEAD / (int)run_bytes(format, panel.width), SPARE - SWEEP);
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
            sweep_some(format, panel, row, group, live, end - live, lead, true, true, kept, out);
        } else {
            sweep_some(format, panel, row, group, live, SWEEP, lead, true, false, kept, out);
            for (live += SWEEP; end - live > SWEEP; live += SWEEP)
                sweep_some(format, panel, row, group, live, SWEEP, lead, false, false, kept, out);
            sweep_some(format, panel, row, group, live, end - live, lead, false, true, kept, out);
        }
        live = end;
    }
}

void sweep_live(const Panel *panel, Row row, float *out) { FOR_FORMATS(panel->type, sweep_live_as, *panel, row, out); }

INLINE void sweep_as(Type type, const Panel *panel, const Row *rows, int count, float *out, size_t stride,
                     size_t lead) {
    if (count == 1) sweep_rows(format_of(type), *panel, rows, 1, out, stride, lead);  // compiled apart
    else sweep_rows(format_of(type), *panel, rows, count, out, stride, lead);
}

void sweep(const Panel *panel, const Row *rows, int count, float *out, size_t stride, size_t lead) {
    FOR_FORMATS(panel->type, sweep_as, panel, rows, count, out, stride, lead);
}

float sweep_stored(Type type, const uint8_t *weights, Row row, int size) {
    FOR_PLANAR(type, return multiply_stored_as, weights, row, size);
}
