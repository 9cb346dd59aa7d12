// Interleaved panels, one output at a time: packing, and the reference kernel.
#include <math.h>

#include "interleaved.h"

enum { WIDTH = 1 };
typedef uint32_t Words __attribute__((vector_size(4)));
typedef int32_t Ints __attribute__((vector_size(4)));
typedef float Floats __attribute__((vector_size(4)));

INLINE Floats load_halves(const uint8_t *at) { return (Floats){half_at(at)}; }
INLINE Words find_codewords(const uint16_t *codewords, int size, Words pairs) {
    return (Words){codewords[pairs[0] & 0xffff] | (uint32_t)codewords[pairs[0] >> 16] << 16};
}

#include "interleaved_decode.h"

static Part part_at(const Panel *panel, int input, int output) {
    Part part = {0};
    Fields fields = fields_at(panel, panel->type, input - input % SPAN, output);
    FOR_INTERLEAVED(panel->type, decode, fields, input % SPAN / BLOCK, &part);
    return part;
}

INLINE int value_at(const Panel *panel, const Part *part, int input) {
    return panel->codebook->values[part->quads[input / 4][0] >> input % 4 * 8 & 255];
}

static float dot(const Panel *panel, int output, Row row) {
    int size = BLOCK / groups_of(panel->type);
    float result = 0;
    for (int first = 0; first < panel->inputs; first += BLOCK) {
        Part part = part_at(panel, first, output);
        float scale = row.blocks[first / BLOCK].scale;
        for (int group = 0; group < BLOCK / size; group++) {
            int products = 0, inputs = 0;
            for (int i = group * size; i < (group + 1) * size; i++)
                products += value_at(panel, &part, i) * row.codes[first + i], inputs += row.codes[first + i];
            result = fmaf(products, part.scales[group][0] * scale, result);
            if (panel->type == Q2_K) result = fmaf(part.offsets[group][0], inputs * scale, result);
        }
    }
    return result;
}

void multiply_interleaved_plain(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    for (int output = 0; output < panel->width; output++)
        for (int row = 0; row < count; row++) out[row * stride + output] = dot(panel, output, rows[row]);
}

void read_interleaved(const Panel *panel, int output, float *weights) {
    int size = BLOCK / groups_of(panel->type);
    for (int first = 0; first < panel->inputs; first += BLOCK) {
        Part part = part_at(panel, first, output);
        for (int i = 0; i < BLOCK; i++)
            *weights++ = part.scales[i / size][0] * value_at(panel, &part, i) + part.offsets[i / size][0];
    }
}

INLINE void pack_as(Type type, const Panel *panel, int output, const uint8_t *row) {
    BlockSize size = BLOCK_SIZES[type];
    for (int input = 0; input < panel->inputs; input += size.weights, row += size.bytes) {
        uint8_t *band = band_in(panel, type, input - input % SPAN, output) + stored_bytes(type, input % SPAN) * BAND;
        int at = 0, lane = output % BAND;
        for (; at < words_start(type); at += 2) memcpy(band + at * BAND + 2 * lane, row + at, 2);
        for (; at < words_stop(type); at += 4) memcpy(band + at * BAND + 4 * lane, row + at, 4);
        for (; at < size.bytes; at += 2) memcpy(band + at * BAND + 2 * lane, row + at, 2);
    }
}

void pack_interleaved(const Panel *panel, int first, const uint8_t *rows, int count) {
    size_t stride = stored_bytes(panel->type, panel->inputs);
    for (int row = 0; row < count; row++)
        FOR_INTERLEAVED(panel->type, pack_as, panel, first + row, rows + row * stride);
}
