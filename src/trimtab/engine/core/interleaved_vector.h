// The fast product of an interleaved panel, written once. A span is decoded into int8 weights, which stay in the
// nearest cache while every row is multiplied with them. Besides what interleaved_decode.h needs, a file defines:
//
//     BIAS                            what its dot product needs added to each weight
//     look_up(values, codes)          each byte's entry in a table of 16, plus BIAS
//     add_dots(sums, weights, quad)   adds the products of each lane's four weights with four inputs, exactly
//     fused(a, b, sum), splat(value)
#pragma once

#include "interleaved_decode.h"

enum {
    VECTORS = 2,  // of outputs in a tile
    ROWS = 4,     // whose sums fit the registers
    LEAD = 8192,  // bytes by which prefetching leads
};

typedef Part Tile[SPAN / BLOCK][VECTORS];  // its quads are weights, and no longer codes

INLINE void unpack_as(Type type, Panel panel, int span, int first, Tile tile) {
    Fields fields = fields_at(&panel, type, span, first);
    int parts = least(SPAN, panel.inputs - span) / BLOCK;
    // `ahead` runs straight through the panel, and past its end, by `share` bytes for each part that is decoded.
    size_t share = stored_bytes(type, SPAN) * VECTORS * WIDTH / (SPAN / BLOCK);
    uintptr_t ahead = (uintptr_t)band_in(&panel, type, span, 0) + first / (VECTORS * WIDTH) * parts * share + LEAD;
    ROLLED for (int i = 0; i < parts; i++) {
        UNROLLED for (size_t at = 0; at < share; at += LINE)
            __builtin_prefetch((const void *)(ahead + i * share + at));
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Part part, *out = &tile[i][v];
            fields.lane = first % BAND + v * WIDTH;
            decode(type, fields, i, &part);
            UNROLLED for (int q = 0; q < BLOCK / 4; q++)
                out->quads[q] = look_up(panel.codebook->values, part.quads[q]);
            UNROLLED for (int group = 0; group < groups_of(type); group++) {
                out->scales[group] = part.scales[group];
                if (type == Q2_K) out->offsets[group] = part.offsets[group];
            }
        }
    }
}

static void unpack(const Panel *panel, int span, int first, Part (*restrict tile)[VECTORS]) {
    FOR_INTERLEAVED(panel->type, unpack_as, *panel, span, first, tile);
}

// Adds one group's products to the results of `count` rows.
INLINE void apply_group(Type type, const Part parts[VECTORS], int input, int group, const Row *rows, int count,
                        Floats results[][VECTORS]) {
    int quads = BLOCK / 4 / groups_of(type), input_sums[ROWS];
    Ints sums[ROWS][VECTORS];
    UNROLLED for (int row = 0; row < count; row++) {
        const int16_t *halves = rows[row].blocks[input / BLOCK].sums;
        input_sums[row] = groups_of(type) == 1 ? halves[0] + halves[1] : halves[group];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] = (Ints){0} - BIAS * input_sums[row];
    }
    UNROLLED for (int i = 0; i < quads; i++) {
        int q = group * quads + i;
        UNROLLED for (int row = 0; row < count; row++) {
            int32_t quad;
            memcpy(&quad, rows[row].codes + input + 4 * q, sizeof quad);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] = add_dots(sums[row][v], parts[v].quads[q], quad);
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        float scale = rows[row].blocks[input / BLOCK].scale;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats *result = &results[row][v];
            *result = fused(to_floats((Words)sums[row][v]), parts[v].scales[group] * scale, *result);
            if (type == Q2_K) *result = fused(parts[v].offsets[group], splat(input_sums[row] * scale), *result);
        }
    }
}

INLINE void apply_rows(Type type, Tile tile, int span, int stop, const Row *rows, int count, float *out,
                       size_t stride) {
    Floats results[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < count * VECTORS; i++) {
        Floats before = {0};
        if (span) memcpy(&before, out + i / VECTORS * stride + i % VECTORS * WIDTH, sizeof before);
        results[i / VECTORS][i % VECTORS] = before;
    }
    ROLLED for (unsigned input = span; input < (unsigned)stop; input += BLOCK) {
        ROLLED for (int group = 0; group < groups_of(type); group++)
            apply_group(type, tile[input % SPAN / BLOCK], input, group, rows, count, results);
    }
    UNROLLED for (int i = 0; i < count * VECTORS; i++) {
        Floats after = results[i / VECTORS][i % VECTORS];
        memcpy(out + i / VECTORS * stride + i % VECTORS * WIDTH, &after, sizeof after);
    }
}

INLINE void apply(Type type, Tile tile, int span, int stop, const Row *rows, int count, float *out, size_t stride) {
    int row = 0;
    for (; row + ROWS <= count; row += ROWS)
        apply_rows(type, tile, span, stop, rows + row, ROWS, out + row * stride, stride);
    for (; row < count; row++) apply_rows(type, tile, span, stop, rows + row, 1, out + row * stride, stride);
}

INLINE void multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    for (int span = 0; span < panel->inputs; span += SPAN) {
        int stop = least(span + SPAN, panel->inputs);
        for (int first = 0; first < panel->width; first += VECTORS * WIDTH) {
            Tile tile;
            unpack(panel, span, first, tile);
            // Unpacked, every type is like one of these three.
            if (panel->type == Q2_K) apply(Q2_K, tile, span, stop, rows, count, out + first, stride);
            else if (groups_of(panel->type) == 2) apply(Q3_K, tile, span, stop, rows, count, out + first, stride);
            else apply(IQ4_XS, tile, span, stop, rows, count, out + first, stride);
        }
    }
}
