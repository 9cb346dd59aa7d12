// From the blocks that GGUF stores to an interleaved panel, a few outputs at a time.
#include "interleaved.h"

enum { WIDTH = 4 };
typedef uint32_t Words __attribute__((vector_size(4 * WIDTH)));
typedef const uint8_t *Blocks[WIDTH];

#include "nibbles.h"

INLINE Words read_at(const Blocks blocks, size_t at, size_t bytes) {
    uint32_t words[WIDTH] = {0};
    UNROLLED for (int i = 0; i < WIDTH; i++)
        memcpy(words + i, blocks[i] + at, bytes);
    return (Words){words[0], words[1], words[2], words[3]};
}

INLINE Words word_at(const Blocks blocks, size_t at) { return read_at(blocks, at, 4); }

// From a run of bytes, one for each input.
INLINE Words quad_at(const Blocks blocks, size_t run, int quad) {
    size_t at = run + input_of(quad, 0);
    return (word_at(blocks, at) & 0xffff) | (word_at(blocks, at + 6) & 0xffff0000);
}

// Exchanges the bits under the mask with those `distance` above them.
INLINE Words delta_swap(Words word, uint32_t mask, int distance) {
    Words changed = (word ^ word >> distance) & mask;
    return word ^ changed ^ changed << distance;
}

// Each byte has seven signs, and gains the eighth that makes its minus signs even.
INLINE Words with_parity(Words signs) {
    Words parity = signs ^ signs << 4;
    parity ^= parity << 2;
    return signs | ((parity ^ parity << 1) & 0x80808080);
}

INLINE Words sevens_to_bytes(Words word) {
    return (word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) | (word << 3 & 0x7f000000);
}

// Every `step`th of the lowest bits goes to the bottom of a byte.
INLINE Words bits_to_bytes(Words bits, int step) {
    bits &= (1 << 4 * step) - 1;
    bits = (bits | bits << (16 - 2 * step)) & 0x00010001 * (1 | 1 << step);
    return (bits | bits << (8 - step)) & 0x01010101;
}

// One part, with a high bit at the bottom of each byte.
typedef struct {
    Words codes[6], signs, high[2], steps[4];
} Fields;

INLINE void read_q2_or_q3_k(Fields *out, Type type, const Blocks blocks, int part) {
    UNROLLED for (int q = 0; q < BLOCK / 4; q++) {
        Words low = quad_at(blocks, (type == Q2_K ? 16 : 32) + part / 4 * 32, q) >> part % 4 * 2 & 0x03030303;
        if (type == Q2_K) out->codes[q / 4] |= low << (q % 2 * 4 + (q & 2));
        else out->codes[q / 2] |= (low | (quad_at(blocks, 0, q) >> part & 0x01010101) << 3) << q % 2 * 4;
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        int group = 2 * part + half;
        if (type == Q2_K) {
            Words both = read_at(blocks, group, 1);
            out->steps[half] = both & 15, out->steps[2 + half] = both >> 4;
        } else {
            Words low = read_at(blocks, 96 + group % 8, 1) >> group / 8 * 4 & 15;
            out->steps[half] = low | (read_at(blocks, 104 + group % 4, 1) >> group / 4 * 2 & 3) << 4;
        }
    }
}

INLINE void read_q4_or_q5_k(Fields *out, Type type, const Blocks blocks, int part) {
    UNROLLED for (int q = 0; q < BLOCK / 4; q++) {
        Words low = quad_at(blocks, (type == Q5_K ? 48 : 16) + part / 2 * 32, q) >> part % 2 * 4 & 0x0f0f0f0f;
        out->codes[q / 2] |= low << q % 2 * 4;
        if (type == Q5_K) out->codes[4] |= (quad_at(blocks, 16, q) >> part & 0x01010101) << q;
    }
    UNROLLED for (int i = 0; i < 2; i++) {  // the step, and the minimum
        Words first = read_at(blocks, 4 + 4 * i + part % 4, 1), last = read_at(blocks, 12 + part % 4, 1);
        out->steps[i] = part < 4 ? first & 63 : (last >> 4 * i & 15) | first >> 6 << 4;
    }
}

INLINE void read_q6_k(Fields *out, const Blocks blocks, int part) {
    UNROLLED for (int q = 0; q < BLOCK / 4; q++) {
        Words low = quad_at(blocks, part / 4 * 64 + part % 2 * 32, q) >> (part & 2) * 2 & 0x0f0f0f0f;
        Words high = quad_at(blocks, 128 + part / 4 * 32, q) >> part % 4 * 2 & 0x03030303;
        out->codes[q / 2] |= low << q % 2 * 4;
        out->codes[4 + q / 4] |= high << q % 4 * 2;
    }
    UNROLLED for (int half = 0; half < 2; half++)
        out->steps[half] = read_at(blocks, 192 + 2 * part + half, 1) ^ 128;
}

INLINE void read_iq4(Fields *out, Type type, const Blocks blocks, int part) {
    size_t run = type == MXFP4 ? 1 : type == IQ4_NL ? 2 : 8 + 16 * part;  // inputs 0 to 15 are its low nibbles
    UNROLLED for (int n = 0; n < 2; n++) {
        Words even = quad_at(blocks, run, 2 * n), odd = quad_at(blocks, run, 2 * n + 1);
        Words changed = (even >> 4 ^ odd) & 0x0f0f0f0f;
        out->codes[n] = even ^ changed << 4, out->codes[2 + n] = odd ^ changed;
    }
    if (type == IQ4_XS)
        out->steps[0] = (word_at(blocks, 4) >> 4 * part & 15) | (word_at(blocks, 2) >> 2 * part & 3) << 4;
}

// Two indices that are a byte apart are looked up into one word. So IQ2's, whose neighbours share a step, change
// places.
INLINE void read_lattice(Fields *out, Type type, const Blocks blocks, int part) {
    Words first = word_at(blocks, 2 + (type == IQ2_S ? 4 : 8) * part), second = word_at(blocks, 6 + 8 * part), signs,
          steps;
    if (type == IQ2_XS) {
        Words tops = (first >> 8 & 0x00ff00ff) | (second & 0xff00ff00);
        out->codes[0] = (first & 0x00ff00ff) | (second << 8 & 0xff00ff00), out->high[0] = tops & 0x01010101;
        signs = with_parity(delta_swap(tops, 0xff00, 8) >> 1 & 0x7f7f7f7f), steps = read_at(blocks, 66 + part, 1);
    } else if (type == IQ2_S) {
        Words high = delta_swap(read_at(blocks, 66 + part, 1), 0x0c, 2);
        out->codes[0] = delta_swap(first, 0xff00, 8);
        out->high[0] = bits_to_bytes(high, 2), out->high[1] = bits_to_bytes(high >> 1, 2);
        signs = word_at(blocks, 34 + 4 * part), steps = read_at(blocks, 74 + part, 1);
    } else if (type == IQ3_S) {
        Words high = read_at(blocks, 66 + part, 1);
        out->codes[0] = first, out->codes[1] = second;
        out->high[0] = bits_to_bytes(high, 1), out->high[1] = bits_to_bytes(high >> 4, 1);
        signs = word_at(blocks, 74 + 4 * part), steps = word_at(blocks, 106) >> 4 * part;
    } else {
        Words rest = type == IQ2_XXS ? second : word_at(blocks, 66 + 4 * part);
        out->codes[0] = type == IQ2_XXS ? delta_swap(first, 0xff00, 8) : first, out->codes[1] = second;
        signs = with_parity(sevens_to_bytes(rest)), steps = rest >> 28;
    }
    out->steps[0] = steps & 15, out->steps[1] = steps >> 4 & 15;
    // A sign's place is its input's number. These exchange that number's bits 0 and 4, 3 and 4, and 1 and 2.
    out->signs = delta_swap(delta_swap(delta_swap(signs, 0x0000aaaa, 15), 0x0000ff00, 8), 0x0c0c0c0c, 2);
}

// Replaces a lattice's indices and signs with its four words of nibbles.
INLINE void expand(Fields *fields, Coding coding, const Codebook *codebook) {
    Words codewords[4] = {0};
    UNROLLED for (int byte = 0; byte < 4 * coding.words; byte++) {
        int word = byte / 4, shift = byte % 4 * 8;
        Words indices = fields->codes[word] >> shift & 255, found;
        UNROLLED for (int bit = 0; bit < coding.high_bits; bit++)
            indices |= (fields->high[word + bit] >> shift & 1) << (8 + bit);
        UNROLLED for (int i = 0; i < WIDTH; i++)
            found[i] = codebook->codewords[indices[i]];
        codewords[2 * word + byte % 2] |= found << byte % 4 / 2 * 16;
    }
    UNROLLED for (int n = 0; n < 4; n++)
        fields->codes[n] = nibbles_of(coding, codewords, fields->signs, n);
}

INLINE void pack_block(Type type, const Codebook *codebook, const Blocks blocks, uint8_t *band, int lane) {
    Coding coding = coding_of(type), stored = coding_of(stored_type(type));
    Places places = places_of(type);
    Words high[2] = {0}, steps[4] = {0};
    int groups = coding.groups * (has_minima(type) ? 2 : 1);
    uint8_t *words = band + 4 * lane;
    UNROLLED for (int part = 0; part < block_of(type).weights / BLOCK; part++) {
        Fields fields = {0};
        if (stored.is_lattice) read_lattice(&fields, stored_type(type), blocks, part);
        else if (type == Q2_K || type == Q3_K) read_q2_or_q3_k(&fields, type, blocks, part);
        else if (type == Q6_K + COMPACT) read_q6_k(&fields, blocks, part);
        else if (type & COMPACT) read_q4_or_q5_k(&fields, stored_type(type), blocks, part);
        else read_iq4(&fields, type, blocks, part);
        if (type & EXPANDED) expand(&fields, stored, codebook);
        if (coding.code_bits == 3 && !coding.is_lattice) fold(fields.codes);
        UNROLLED for (int i = 0; i < places.part / 4; i++, words += 4 * BAND)
            memcpy(words, i < coding.words ? fields.codes + i : &fields.signs, sizeof(Words));
        high[0] |= fields.high[0] << part, high[1] |= fields.high[1] << part;
        UNROLLED for (int group = 0; group < groups; group++) {
            int bit = (group * SPAN / BLOCK + part) * coding.step_bits;
            steps[bit / 32] |= fields.steps[group] << bit % 32;
        }
    }
    for (int i = 0; i < (places.steps - places.high) / 4; i++, words += 4 * BAND)
        memcpy(words, high + i, sizeof(Words));
    for (int i = 0; i < (places.d - places.steps) / 4; i++, words += 4 * BAND) memcpy(words, steps + i, sizeof(Words));
    if (type == MXFP4) {
        // Its values are doubled, so its scales are halved. The two that would be subnormal become zero.
        for (int i = 0; i < WIDTH; i++) band[places.d * BAND + lane + i] = (blocks[i][0] ? blocks[i][0] - 1 : 0) ^ 128;
        return;
    }
    int stored_d = type == Q2_K ? 80 : type == Q3_K ? 108 : type == Q6_K + COMPACT ? 208 : 0;
    for (int at = 0; at < places.end - places.d; at += 2)
        for (int i = 0; i < WIDTH; i++)
            memcpy(band + (places.d + at) * BAND + 2 * (lane + i), blocks[i] + stored_d + at, 2);
}

INLINE void pack_as(Type type, const Panel *panel, int first, const uint8_t *rows, int count) {
    static const uint8_t NOTHING[SPAN];
    size_t stride = stored_bytes(type, panel->inputs);
    for (int band = 0; band < count; band += BAND) {
        for (int input = 0; input < panel->inputs; input += block_of(type).weights) {
            uint8_t *span = band_in(panel, type, input - input % SPAN, first + band);
            uint8_t *block = span + interleaved_bytes(type, input % SPAN) * BAND;
            for (int row = band; row < least(count, band + BAND); row += WIDTH) {
                Blocks blocks;
                for (int i = 0; i < WIDTH; i++)
                    blocks[i] = row + i < count ? rows + (row + i) * stride + stored_bytes(type, input) : NOTHING;
                pack_block(type, panel->codebook, blocks, block, row - band);
            }
        }
    }
}

void pack_interleaved(const Panel *panel, int first, const uint8_t *rows, int count) {
    FOR_INTERLEAVED(panel->type, pack_as, panel, first, rows, count);
}
