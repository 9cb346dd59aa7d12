// The reference kernels, which any CPU runs. The fast ones must give the same bits.
#include "rowwise.h"
#include "stored.h"

enum { WIDTH = 1 };
#include "vectors.h"

INLINE Floats load_halves(const uint8_t *at) { return (Floats){half_at(at)}; }
INLINE Floats round_to_halves(Floats values) { return (Floats){from_half(to_half(values[0]))}; }
INLINE Floats load_bytes(const uint8_t *at) { return (Floats){(int8_t)*at}; }
INLINE Words fetch_codewords(const uint16_t *codewords, const uint16_t *indices) {
    return (Words){codewords[indices[0]] | (uint32_t)codewords[indices[1]] << 16};
}
INLINE Words look_up(const int8_t *values, Words nibbles) {
    Words found = {0};
    for (int shift = 0; shift < 32; shift += 8) found |= (uint32_t)(uint8_t)values[nibbles[0] >> shift & 15] << shift;
    return found;
}

#include "codewords.h"
#include "interleaved_decode.h"

static float dot_planar(const Panel *panel, int output, Row row) {
    Format format = format_of(panel->type);
    int place = output % STRIP;
    float result = 0;
    for (int first = 0; first < panel->inputs; first += format.group) {
        Strip strip = strip_at(panel, format, first / format.group, output - place);
        float scale = row.blocks[first / BLOCK].scale;
        int products = 0, inputs = 0;
        for (int i = 0; i < format.group; i++)
            products += row.codes[first + i] * (code_at(strip, format, i, place) - format.zero),
                inputs += row.codes[first + i];
        result = fmaf(products, from_half(*scales_at(strip, place)) * scale, result);
        if (format.has_offsets) result = fmaf(from_half(*offsets_at(strip, place)), inputs * scale, result);
    }
    return result;
}

// One output's part, with its values in the inputs' order.
static Part part_at(const Panel *panel, int input, int output, int8_t values[BLOCK]) {
    Part part = {0};
    Fields fields = {band_in(panel, panel->type, input - input % SPAN, output), output % BAND, panel->codebook, NULL};
    if (panel->codebook) fields.values = panel->codebook->values;
    Indices indices[2];
    if (coding_of(panel->type).is_lattice) read_indices(panel->type, fields, input % SPAN / BLOCK, indices);
    FOR_INTERLEAVED(panel->type, decode, fields, input % SPAN / BLOCK, indices, &part);
    int bias = panel->type & COMPACT ? coding_of(panel->type).zero : 0;
    for (int i = 0; i < BLOCK; i++) values[input_of(i / 4, i % 4)] = (int8_t)(part.quads[i / 4][0] >> i % 4 * 8) - bias;
    return part;
}

static float dot_interleaved(const Panel *panel, int output, Row row) {
    int size = BLOCK / coding_of(panel->type).groups;
    float result = 0;
    for (int first = 0; first < panel->inputs; first += BLOCK) {
        int8_t values[BLOCK];
        Part part = part_at(panel, first, output, values);
        float scale = row.blocks[first / BLOCK].scale;
        for (int group = 0; group < BLOCK / size; group++) {
            int products = 0, inputs = 0;
            for (int i = group * size; i < (group + 1) * size; i++)
                products += values[i] * row.codes[first + i], inputs += row.codes[first + i];
            result = fmaf(products, part.scales[group][0] * scale, result);
            if (has_minima(panel->type)) result = fmaf(part.offsets[group][0], inputs * scale, result);
        }
    }
    return result;
}

void read_interleaved(const Panel *panel, int output, float *weights) {
    int size = BLOCK / coding_of(panel->type).groups;
    for (int first = 0; first < panel->inputs; first += BLOCK) {
        int8_t values[BLOCK];
        Part part = part_at(panel, first, output, values);
        for (int i = 0; i < BLOCK; i++) *weights++ = part.scales[i / size][0] * values[i] + part.offsets[i / size][0];
    }
}

static void multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    for (int output = 0; output < panel->width; output++)
        for (int row = 0; row < count; row++)
            out[row * stride + output] =
                (is_interleaved(panel->type) ? dot_interleaved : dot_planar)(panel, output, rows[row]);
}

static void multiply_live(const Panel *panel, Row row, float *out) { multiply(panel, &row, 1, out, 0); }

static float multiply_stored(Type type, const uint8_t *weights, Row row, int size) {
    FOR_PLANAR(type, return multiply_stored_as, weights, row, size);
}

static void weigh(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    for (int row = 0; row < count; row++) {
        for (int output = 0; output < BAND; output++) {
            float sum = 0;
            for (size_t input = 0; input < (size_t)inputs; input++)
                sum = fmaf(float_at(type, band, input * BAND + output), rows[row].values[input], sum);
            out[row * stride + output] = sum;
        }
    }
}

const Kernels PLAIN = KERNELS(multiply, multiply_live, multiply_stored);
