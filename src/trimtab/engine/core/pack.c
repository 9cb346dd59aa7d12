// From GGUF's rows to a panel, and from a panel back to floats.
#include "layout.h"

// BLOCK inputs of STRIP outputs, on their way.
typedef struct {
    uint8_t codes[STRIP][BLOCK];
    uint16_t scales[2][STRIP], offsets[STRIP];
} Patch;

INLINE size_t stored_bytes(Type type, size_t inputs) {
    if (type == Q4_K || type == Q6_K) return inputs / 256 * (type == Q4_K ? 144 : 210);
    return inputs / BLOCK * (type == Q4_0 ? 18 : type == Q5_0 ? 22 : 34);
}

INLINE void split_nibbles(uint8_t *restrict codes, const uint8_t *restrict bytes) {
    for (int i = 0; i < 16; i++) codes[i] = bytes[i] & 15;
    for (int i = 0; i < 16; i++) codes[i + 16] = bytes[i] >> 4;
}

// Bit i of the byte becomes bit 4 of code i.
INLINE void add_fifth_bits(uint8_t *codes, uint8_t bits) {
    uint64_t word, picked = bits * 0x0101010101010101u & 0x8040201008040201u;
    memcpy(&word, codes, 8);
    word |= (picked + 0x7f7f7f7f7f7f7f7fu) >> 3 & 0x1010101010101010u;
    memcpy(codes, &word, 8);
}

INLINE void read_q4_k(Patch *restrict patch, int output, const uint8_t *restrict block, int part) {
    const uint8_t *six = block + 4 + part % 4, *nibbles = block + 16 + part / 2 * 32;
    int times = part < 4 ? six[0] & 63 : (six[8] & 15) | six[0] >> 6 << 4;
    int minimum = part < 4 ? six[4] & 63 : six[8] >> 4 | six[4] >> 6 << 4;
    float scale = half_at(block) * times;
    patch->scales[0][output] = to_half(scale);
    patch->offsets[output] = to_half(8 * scale - half_at(block + 2) * minimum);
    for (int i = 0; i < BLOCK; i++) patch->codes[output][i] = part % 2 ? nibbles[i] >> 4 : nibbles[i] & 15;
}

INLINE void read_q6_k(Patch *restrict patch, int output, const uint8_t *restrict block, int part) {
    const uint8_t *low = block + part / 4 * 64 + part % 2 * 32, *high = block + 128 + part / 4 * 32;
    for (int half = 0; half < 2; half++)
        patch->scales[half][output] = to_half(half_at(block + 208) * (int8_t)block[192 + 2 * part + half]);
    for (int i = 0; i < BLOCK; i++)
        patch->codes[output][i] = (low[i] >> (part & 2) * 2 & 15) | (high[i] >> part % 4 * 2 & 3) << 4;
}

INLINE void read_block(Patch *restrict patch, int output, Type type, const uint8_t *restrict row, int input) {
    const uint8_t *block = row + stored_bytes(type, input);
    uint8_t *codes = patch->codes[output];
    if (type == Q4_K) read_q4_k(patch, output, block, input / BLOCK % 8);
    else if (type == Q6_K) read_q6_k(patch, output, block, input / BLOCK % 8);
    else memcpy(&patch->scales[0][output], block, 2);

    if (type == Q4_0) split_nibbles(codes, block + 2);
    if (type == Q5_0) {
        split_nibbles(codes, block + 6);
        for (int i = 0; i < 4; i++) add_fifth_bits(codes + 8 * i, block[2 + i]);
    }
    if (type == Q8_0)
        for (int i = 0; i < BLOCK; i++) codes[i] = block[2 + i] ^ 128;
}

// Writes `bits` bits of each code, from bit `shift` up, into the runs of BLOCK inputs.
INLINE void write_plane(const Patch *patch, int shift, int bits, uint8_t *const runs[2], size_t run) {
    int size = 8 * bits, mask = (1 << bits) - 1, side = 0;
    uint8_t bytes[2][32 * BLOCK];  // [size][BLOCK], and in the end [BLOCK][size]
    memset(bytes[0], 0, size * BLOCK);
    for (int output = 0; output < 32; output++) {
        int byte = byte_of(output);
        const uint8_t *first = patch->codes[output], *second = patch->codes[output + 32];
        for (int i = 0; i < BLOCK; i++) {
            uint8_t both = (first[i] >> shift & mask) | (second[i] >> shift & mask) << 4;
            bytes[0][byte % size * BLOCK + i] |= bits == 4 ? both : both << byte / size * bits;
        }
    }
    // A perfect shuffle rotates an index's bits by one place, so log2(size) of them transpose.
    for (int turn = 1; turn < size; turn *= 2, side ^= 1) {
        const uint8_t *restrict from = bytes[side];
        uint8_t *restrict to = bytes[side ^ 1];
        for (int i = 0; i < size * BLOCK / 2; i++) to[2 * i] = from[i], to[2 * i + 1] = from[i + size * BLOCK / 2];
    }
    for (int i = 0; i < BLOCK; i++) memcpy(runs[i / 16] + i % 16 * run, bytes[side] + i * size, size);
}

INLINE void pack_as(Type type, const Panel *panel, int first, const uint8_t *rows, int count) {
    Format format = format_of(type);
    size_t stride = stored_bytes(type, panel->inputs);
    for (int input = 0; input < panel->inputs; input += BLOCK) {
        for (int done = 0; done < count; done += STRIP) {
            Patch patch;
            if (count - done < STRIP) memset(&patch, 0, sizeof patch);
            for (int output = 0; output < least(STRIP, count - done); output++)
                read_block(&patch, output, type, rows + (done + output) * stride, input);

            uint8_t *low[2], *high[2];
            for (int half = 0; half < 2; half++) {
                int within = 16 * half % format.group;
                Strip strip = strip_at(panel, format, (input + 16 * half) / format.group, first + done);
                low[half] = strip.low + within * strip.run, high[half] = strip.high + within * strip.run;
                if (!within) memcpy(strip.scales, patch.scales[half], sizeof patch.scales[half]);
                if (format.has_offsets) memcpy(strip.offsets, patch.offsets, sizeof patch.offsets);
            }
            write_plane(&patch, 0, 4, low, run_bytes(format, panel->width));
            if (format.high_bits) write_plane(&patch, 4, format.high_bits, high, run_bytes(format, panel->width));
        }
    }
}

INLINE void pack_floats(size_t size, const Panel *panel, int first, const uint8_t *rows, int count) {
    for (int done = 0; done < count; done += BAND) {
        uint8_t *band = band_at(panel, first + done);
        for (size_t input = 0; input < (size_t)panel->inputs; input++)
            for (size_t output = 0; output < (size_t)least(BAND, count - done); output++)
                memcpy(band + (input * BAND + output) * size, rows + ((done + output) * panel->inputs + input) * size,
                       size);
    }
}

void pack(const Panel *panel, int first, const uint8_t *rows, int count) {
    switch (panel->type) {
        case Q4_0: pack_as(Q4_0, panel, first, rows, count); break;
        case Q5_0: pack_as(Q5_0, panel, first, rows, count); break;
        case Q8_0: pack_as(Q8_0, panel, first, rows, count); break;
        case Q4_K: pack_as(Q4_K, panel, first, rows, count); break;
        case Q6_K: pack_as(Q6_K, panel, first, rows, count); break;
        case F32: pack_floats(4, panel, first, rows, count); break;
        default: pack_floats(2, panel, first, rows, count);
    }
}

size_t panel_bytes(const Panel *panel) {
    if (is_float(panel->type)) return (size_t)panel->width * panel->inputs * float_bytes(panel->type);
    Format format = format_of(panel->type);
    return panel->inputs / format.group * group_bytes(format, panel->width);
}

void read_weights(const Panel *panel, int output, float *weights) {
    if (is_float(panel->type)) {
        const uint8_t *band = band_at(panel, output - output % BAND);
        for (int input = 0; input < panel->inputs; input++)
            weights[input] = float_at(panel->type, band, (size_t)input * BAND + output % BAND);
        return;
    }
    Format format = format_of(panel->type);
    int place = output % STRIP;
    for (int group = 0; group < panel->inputs / format.group; group++) {
        Strip strip = strip_at(panel, format, group, output - place);
        float scale = from_half(strip.scales[place]), offset = format.has_offsets ? from_half(strip.offsets[place]) : 0;
        for (int input = 0; input < format.group; input++)
            *weights++ = scale * (code_at(strip, format, input, place) - format.zero) + offset;
    }
}
