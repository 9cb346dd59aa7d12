// The products of quantized panels by dot products of bytes, written once. A tile of weights is unpacked into bytes,
// four inputs to each lane, and stays in the nearest cache while every row is multiplied with it.
//
// Besides what interleaved_decode.h needs, a file defines:
//
//     ROWS, COLUMNS                   how many rows and vectors of outputs have their sums in registers
//     FEW                             up to this many rows, a planar panel is swept instead
//     SWEEP_LEAD                      the bytes by which prefetching then leads in each stream
//     load_quads(runs, bits, output)  the bytes that hold WIDTH outputs, from a plane of a quad's four runs
//     Partial, begin(sums, start, more), add_products(partial, weights, quad, is_signed), end(sums, partial)
//                                     adds up the products of each lane's four weights with four inputs
//     WIDE_SUMS                       whether a `Partial` has 32 bits. If not, it holds only a short run, in an int16
//                                     for each pair of inputs. Those begin as the halves of `start` plus those of
//                                     `more`, and may wrap
//     UNSIGNED_BYTES                  whether weights may be any unsigned byte. If not, they are under 128, or signed
//     fused(a, b, sum)
#pragma once

#include "interleaved_decode.h"
#include "layout.h"

enum {
    VECTORS = STRIP / WIDTH,
    LEAD = 6144,  // bytes by which prefetching leads in an interleaved panel: over a band, whose scales come last
    COMPACT_LEAD = 10240,  // their bands are longer
};

typedef Part Tile[SPAN / BLOCK][VECTORS];

// What a type is like once it is unpacked.
typedef struct {
    int groups, bias;  // the second was added to each weight
    int run;           // quads whose products fit a `Partial`: an int16 holds 2 * run * (2 * zero - 1) * 127
    bool has_offsets, is_signed;
    bool unbiases_runs;  // whether each run begins by taking the bias out, so that one of twice the length fits
} Bytes;

INLINE Bytes bytes_of(Type type) {
    int groups = is_interleaved(type) ? coding_of(type).groups : BLOCK / format_of(type).group;
    int zero = is_interleaved(type) ? coding_of(type).zero : format_of(type).zero, quads = BLOCK / 4 / groups;
    bool is_signed = zero == 128 && !UNSIGNED_BYTES;
    bool has_offsets = has_minima(type) || format_of(type).has_offsets;
    bool unbiases_runs = !WIDE_SUMS && zero == IQ2_BIAS;
    int run = WIDE_SUMS ? quads : unbiases_runs ? 2 : zero == 128 ? 1 : least(quads, 64 / zero);
    return (Bytes){groups, is_signed ? 0 : zero, run, has_offsets, is_signed, unbiases_runs};
}

// In a run of four quads, each int16 takes an IQ2 type's whole codeword. That fits unless its eight inputs are nearly
// all large. This checks a span of them.
INLINE bool fits_long_runs(const int8_t *codes) {
    int heaviest = 0;
    for (int first = 0; first < SPAN; first += 8) {
        int sum = 0;
        for (int i = 0; i < 8; i++) sum += __builtin_abs(codes[first + i]);
        if (sum > heaviest) heaviest = sum;
    }
    return heaviest * IQ2_LARGEST <= INT16_MAX;
}

INLINE Bytes in_long_runs(Bytes bytes) {
    bytes.run = 4;
    return bytes;
}

INLINE void bias_values(Type type, const Panel *panel, int8_t values[16]) {
    if (type & COMPACT) return;
    for (int i = 0; i < 16; i++) values[i] = (int8_t)(panel->codebook->values[i] + bytes_of(type).bias);
}

// One quad's bits in one plane, at the bottom of each byte. See `code_at`.
INLINE Words plane_quads(Strip strip, const uint8_t *plane, int bits, int first) {
    const uint8_t *runs[4];
    UNROLLED for (int i = 0; i < 4; i++)
        runs[i] = plane + run_offset(strip, input_of(0, i));
    Words shifts;
    UNROLLED for (int i = 0; i < WIDTH; i++)
        shifts[i] = first / 32 * 4 + byte_of(first + i) / (8 * bits) * bits;
    return load_quads(runs, bits, first % 32) >> shifts & 0x01010101 * ((1 << bits) - 1);
}

INLINE void unpack_planes(Type type, Panel panel, int input, int first, Part *restrict parts) {
    Format format = format_of(type);
    int groups = bytes_of(type).groups;
    ROLLED for (int group = 0; group < groups; group++) {
        Strip strip = strip_at(&panel, format, (unsigned)input / format.group + group, first);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            parts[v].scales[group] = load_halves(scales_at(strip, v * WIDTH));
            if (format.has_offsets) parts[v].offsets[group] = load_halves(offsets_at(strip, v * WIDTH));
        }
        ROLLED for (unsigned q = 0; q < (unsigned)format.group / 4; q++) {
            size_t at = run_offset(strip, input_of(q, 0));
            Words codes[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                codes[v] = plane_quads(strip, strip.low + at, 4, v * WIDTH);
                if (format.high_bits) codes[v] |= plane_quads(strip, strip.high + at, format.high_bits, v * WIDTH) << 4;
            }
            UNROLLED for (int v = 0; v < VECTORS; v++)
                parts[v].quads[4 * group + q] = bytes_of(type).is_signed ? codes[v] ^ 0x80808080 : codes[v];
        }
    }
}

INLINE void unpack_interleaved(Type type, Panel panel, const int8_t *values, int span, int part, int first,
                               Part *restrict parts) {
    Fields fields[VECTORS];
    Indices indices[VECTORS][2];
    ROLLED for (unsigned v = 0; v < VECTORS; v++) {
        fields[v] = (Fields){band_in(&panel, type, span, first + v * WIDTH), v * WIDTH % BAND, panel.codebook, values};
        if (coding_of(type).is_lattice) read_indices(type, fields[v], part, indices[v]);
    }
    ROLLED for (unsigned v = 0; v < VECTORS; v++)
        decode(type, fields[v], part, indices[v], parts + v);
}

// Adds one group's products to the results of `count` rows and `columns` vectors.
INLINE void apply_group(Bytes bytes, const Part *parts, int columns, int group, const Block *const *blocks, size_t part,
                        int count, Floats results[][COLUMNS]) {
    int quads = BLOCK / 4 / bytes.groups, input_sums[ROWS];
    Ints sums[ROWS][COLUMNS];
    Partial partials[ROWS][COLUMNS];
    UNROLLED for (int row = 0; row < count; row++) {
        const int16_t *halves = blocks[row][part].sums;
        input_sums[row] = bytes.groups == 1 ? halves[0] + halves[1] : halves[group];
        UNROLLED for (int v = 0; v < columns; v++)
            sums[row][v] = (Ints){0} - (bytes.unbiases_runs ? 0 : bytes.bias * input_sums[row]);
    }
    UNROLLED for (int i = 0; i < quads; i++) {
        Words weights[COLUMNS];
        UNROLLED for (int v = 0; v < columns; v++) {
            weights[v] = parts[v].quads[group * quads + i];
            PIN(weights[v]);
        }
        UNROLLED for (int row = 0; row < count; row++) {
            int32_t quad, starts[2] = {0};
            memcpy(&quad, blocks[row][part].quads[group * quads + i], sizeof quad);
            if (bytes.unbiases_runs && i % bytes.run == 0)
                memcpy(starts, blocks[row][part].unbias[(group * quads + i) / 2], bytes.run / 2 * sizeof *starts);
            UNROLLED for (int v = 0; v < columns; v++) {
                Partial before = i % bytes.run ? partials[row][v] : begin(sums[row][v], starts[0], starts[1]);
                partials[row][v] = add_products(before, weights[v], quad, bytes.is_signed);
                if ((i + 1) % bytes.run == 0) sums[row][v] = end(sums[row][v], partials[row][v]);
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        float scale = blocks[row][part].scale;
        UNROLLED for (int v = 0; v < columns; v++) {
            Floats *result = &results[row][v];
            *result = fused(to_floats(sums[row][v]), parts[v].scales[group] * scale, *result);
            if (bytes.has_offsets) *result = fused(parts[v].offsets[group], splat(input_sums[row] * scale), *result);
        }
    }
}

// Some of a tile's vectors, and the inputs that it covers.
typedef struct {
    const Part *parts;
    int input, depth;  // the second counts parts
} Slice;

INLINE void apply_rows(Bytes bytes, Slice slice, const Row *rows, int count, float *out, size_t stride) {
    Floats results[ROWS][COLUMNS];
    const Block *blocks[ROWS];
    UNROLLED for (int row = 0; row < count; row++) {
        blocks[row] = rows[row].blocks + slice.input / BLOCK;
        UNROLLED for (int v = 0; v < COLUMNS; v++)
            results[row][v] = slice.input ? load(out + row * stride + v * WIDTH) : splat(0);
    }
    ROLLED for (int part = 0; part < slice.depth; part++) {
        ROLLED for (int group = 0; group < bytes.groups; group++)
            apply_group(bytes, slice.parts + part * VECTORS, COLUMNS, group, blocks, part, count, results);
    }
    UNROLLED for (int i = 0; i < count * COLUMNS; i++)
        store(out + i / COLUMNS * stride + i % COLUMNS * WIDTH, results[i / COLUMNS][i % COLUMNS]);
}

INLINE void apply_across(Bytes bytes, Slice slice, const Row *rows, int count, float *out, size_t stride) {
    ROLLED for (int v = 0; v < VECTORS; v += COLUMNS, slice.parts += COLUMNS)
        apply_rows(bytes, slice, rows, count, out + v * WIDTH, stride);
}

// For a type that unbiases its runs, `fits` says of each row whether long ones do.
INLINE void apply(Bytes bytes, Slice slice, const Row *rows, const bool *fits, int count, float *out, size_t stride) {
    int row = 0;
    for (; row + ROWS <= count; row += ROWS) {
        if (bytes.unbiases_runs && !memchr(fits + row, false, ROWS))
            apply_across(in_long_runs(bytes), slice, rows + row, ROWS, out + row * stride, stride);
        else apply_across(bytes, slice, rows + row, ROWS, out + row * stride, stride);
    }
    for (; row < count; row++) apply_across(bytes, slice, rows + row, 1, out + row * stride, stride);
}

INLINE void multiply_tiles(Type type, Panel panel, const Row *rows, int count, float *out, size_t stride) {
    // A planar tile is read from many runs at once, so a shallow one is better unless the outputs' traffic outweighs
    // that.
    int step = is_interleaved(type) || count > 12 ? SPAN : 2 * BLOCK;
    size_t share = is_interleaved(type) ? interleaved_bytes(type, SPAN) * STRIP / (SPAN / BLOCK)
                                        : group_bytes(format_of(type), STRIP) * bytes_of(type).groups;
    uintptr_t ahead =
        (uintptr_t)panel.data + (is_interleaved(type) ? 2 * LEAD : share * step / BLOCK * panel.width / STRIP);
    int8_t values[16];
    if (is_interleaved(type)) bias_values(type, &panel, values);
    for (int input = 0; input < panel.inputs; input += step) {
        int depth = least(step, panel.inputs - input) / BLOCK;
        bool fits[BATCH];
        for (int row = 0; bytes_of(type).unbiases_runs && row < count; row++)
            fits[row] = fits_long_runs(rows[row].codes + input);
        for (int first = 0; first < panel.width; first += STRIP) {
            Tile tile;
            ROLLED for (int part = 0; part < depth; part++) {
                if (is_interleaved(type)) {
                    ahead = look_ahead(ahead, share);
                    unpack_interleaved(type, panel, values, input, part, first, tile[part]);
                } else {
                    ahead = look_ahead_in_streams(ahead, share, stream_bytes(format_of(type), &panel));
                    unpack_planes(type, panel, input + part * BLOCK, first, tile[part]);
                }
            }
            apply(bytes_of(type), (Slice){(const Part *)tile, input, depth}, rows, fits, count, out + first, stride);
        }
    }
}

// One row cannot share the decoding, so the weights go from registers straight into its products.
INLINE void multiply_row(Type type, Panel panel, Row row, float *out) {
    size_t share = interleaved_bytes(type, SPAN) * WIDTH / (SPAN / BLOCK);
    uintptr_t ahead = (uintptr_t)panel.data + (type & COMPACT ? COMPACT_LEAD : LEAD);
    int8_t values[16];
    bias_values(type, &panel, values);
    for (int span = 0; span < panel.inputs; span += SPAN) {
        const Block *blocks = row.blocks + span / BLOCK;
        for (int first = 0; first < panel.width; first += WIDTH) {
            Fields fields = {band_in(&panel, type, span, first), first % BAND, panel.codebook, values};
            Floats result[1][COLUMNS] = {{span ? load(out + first) : splat(0)}};
            Indices indices[SPAN / BLOCK][2];
            ROLLED for (int part = 0; part < SPAN / BLOCK; part++)
                if (coding_of(type).is_lattice) read_indices(type, fields, part, indices[part]);
            ROLLED for (int part = 0; part < least(SPAN, panel.inputs - span) / BLOCK; part++) {
                Part decoded;
                ahead = look_ahead(ahead, share);
                decode(type, fields, part, indices[part], &decoded);
                UNROLLED for (int group = 0; group < bytes_of(type).groups; group++)
                    apply_group(bytes_of(type), &decoded, 1, group, &blocks, part, 1, result);
            }
            store(out + first, result[0][0]);
        }
    }
}

// Narrow vectors keep up with memory only if the work on a span's inputs is done once for all outputs. The compiler
// does that when the parts are unrolled and the inputs are a local copy.
INLINE void multiply_compact_row(Type type, Panel panel, Row row, float *out) {
    size_t share = interleaved_bytes(type, SPAN) * WIDTH / (SPAN / BLOCK);
    uintptr_t ahead = (uintptr_t)panel.data + COMPACT_LEAD;
    for (int span = 0; span < panel.inputs; span += SPAN) {
        Block copy[SPAN / BLOCK];
        memcpy(copy, row.blocks + span / BLOCK, sizeof copy);
        const Block *blocks = copy;
        for (int first = 0; first < panel.width; first += WIDTH) {
            Fields fields = {.band = band_in(&panel, type, span, first), .lane = first % BAND};
            Floats result[1][COLUMNS] = {{span ? load(out + first) : splat(0)}};
            UNROLLED for (int part = 0; part < SPAN / BLOCK; part++) {
                Part decoded;
                if (part % 2 == 0) ahead = look_ahead_in_loop(ahead, 2 * share);
                decode_compact(type, fields, part, &decoded);
                UNROLLED for (int group = 0; group < bytes_of(type).groups; group++)
                    apply_group(bytes_of(type), &decoded, 1, group, &blocks, part, 1, result);
            }
            store(out + first, result[0][0]);
        }
    }
}

INLINE void multiply_one(Type type, Panel panel, Row row, float *out) {
    if (type & COMPACT && WIDTH < 16) multiply_compact_row(type, panel, row, out);
    else multiply_row(type, panel, row, out);
}

static void multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    if (is_interleaved(panel->type) && count == 1) FOR_INTERLEAVED(panel->type, multiply_one, *panel, *rows, out)
    else if (is_interleaved(panel->type)) FOR_INTERLEAVED(panel->type, multiply_tiles, *panel, rows, count, out, stride)
    else if (count <= FEW && count * panel->width <= WIDEST) sweep(panel, rows, count, out, stride, SWEEP_LEAD);
    else FOR_FORMATS(panel->type, multiply_tiles, *panel, rows, count, out, stride)
}
