// From GGUF's rows to a panel, and from a panel back to floats.
#include "interleaved.h"
#include "stored.h"

// Writes `bits` bits of each code, from bit `shift` up, into the runs of BLOCK inputs.
INLINE void write_plane(const Patch *patch, int shift, int bits, uint8_t *const runs[2], Strip strip) {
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
    for (int i = 0; i < BLOCK; i++) memcpy(runs[i / 16] + run_offset(strip, i % 16), bytes[side] + i * size, size);
}

INLINE void write_scales(Strip strip, Format format, const uint16_t scales[STRIP], const uint16_t offsets[STRIP]) {
    for (int first = 0; first < STRIP; first += SHARE) {
        memcpy(scales_at(strip, first), scales + first, SHARE * sizeof *scales);
        if (format.has_offsets) memcpy(offsets_at(strip, first), offsets + first, SHARE * sizeof *offsets);
    }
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
            Strip strip;
            for (int half = 0; half < 2; half++) {
                int within = 16 * half % format.group;
                strip = strip_at(panel, format, (input + 16 * half) / format.group, first + done);
                low[half] = strip.low + run_offset(strip, within);
                high[half] = strip.high + run_offset(strip, within);
                if (!within) write_scales(strip, format, patch.scales[half], patch.offsets);
            }
            write_plane(&patch, 0, 4, low, strip);
            if (format.high_bits) write_plane(&patch, 4, format.high_bits, high, strip);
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
    if (panel->type == F32) pack_floats(4, panel, first, rows, count);
    else if (is_float(panel->type)) pack_floats(2, panel, first, rows, count);
    else if (is_interleaved(panel->type)) pack_interleaved(panel, first, rows, count);
    else FOR_PLANAR(panel->type, pack_as, panel, first, rows, count);
}

size_t panel_bytes(const Panel *panel) {
    if (is_float(panel->type)) return (size_t)panel->width * panel->inputs * float_bytes(panel->type);
    if (is_interleaved(panel->type)) return panel->width * interleaved_bytes(panel->type, panel->inputs);
    return STREAMS * stream_bytes(format_of(panel->type), panel);
}

void read_weights(const Panel *panel, int output, float *weights) {
    if (is_interleaved(panel->type)) {
        read_interleaved(panel, output, weights);
        return;
    }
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
        float scale = from_half(*scales_at(strip, place));
        float offset = format.has_offsets ? from_half(*offsets_at(strip, place)) : 0;
        for (int input = 0; input < format.group; input++)
            *weights++ = scale * (code_at(strip, format, input, place) - format.zero) + offset;
    }
}

void read_output(const Matrix *matrix, int output, float *weights) {
    const Panel *panel = matrix->panels;
    while (output >= panel->first + panel->width) panel++;
    read_weights(panel, output - panel->first, weights);
}
