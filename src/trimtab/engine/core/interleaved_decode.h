// Decodes interleaved blocks, one output in each lane of a vector. A file defines these, and then includes this:
//
//     Words, Ints, Floats                     vectors of WIDTH uint32, int32 and float
//     load_halves(at)                         WIDTH halves, as Floats
//     find_codewords(codewords, size, pairs)  the codeword for each 16-bit index
#pragma once

#include "interleaved.h"

typedef uint16_t Shorts __attribute__((vector_size(2 * WIDTH)));

// BLOCK inputs of WIDTH outputs: weight = scale * values[code] + offset.
typedef struct {
    Words quads[BLOCK / 4];        // four inputs' codes, a byte each
    Floats scales[2], offsets[2];  // by group. Only Q2_K has offsets
} Part;

// WIDTH outputs' blocks. Their fields are named by where they are in a stored block.
typedef struct {
    Type type;
    const uint8_t *band;
    int lane;
    const uint16_t *codewords;
} Fields;

INLINE Fields fields_at(const Panel *panel, Type type, int span, int output) {
    return (Fields){type, band_in(panel, type, span, output), output % BAND, panel->codebook->codewords};
}

INLINE Words word_at(Fields block, size_t at) {
    Words words;
    memcpy(&words, block.band + at * BAND + 4 * block.lane, sizeof words);
    return words;
}

INLINE Words byte_at(Fields block, size_t at) {
    int within = (at - words_start(block.type)) % 4;
    return word_at(block, at - within) >> 8 * within & 255;
}

INLINE Words short_at(Fields block, size_t at) {
    Shorts shorts;
    memcpy(&shorts, block.band + at * BAND + 2 * block.lane, sizeof shorts);
    return __builtin_convertvector(shorts, Words);
}

INLINE Floats scale_at(Fields block, size_t at) { return load_halves(block.band + at * BAND + 2 * block.lane); }
INLINE Floats to_floats(Words words) { return __builtin_convertvector((Ints)words, Floats); }

INLINE void decode_q2_k(Part *out, Fields block, unsigned part) {
    UNROLLED for (int q = 0; q < 8; q++)
        out->quads[q] = word_at(block, 16 + part / 4 * 32 + 4 * q) >> part % 4 * 2 & 0x03030303;
    UNROLLED for (int half = 0; half < 2; half++) {
        Words both = byte_at(block, 2 * part + half);
        out->scales[half] = scale_at(block, 80) * to_floats(both & 15);
        out->offsets[half] = scale_at(block, 82) * to_floats(-(both >> 4));
    }
}

INLINE void decode_q3_k(Part *out, Fields block, unsigned part) {
    UNROLLED for (int q = 0; q < 8; q++) {
        Words low = word_at(block, 32 + part / 4 * 32 + 4 * q) >> part % 4 * 2 & 0x03030303;
        out->quads[q] = low | (word_at(block, 4 * q) >> part & 0x01010101) << 2;
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        unsigned group = 2 * part + half;
        Words low = byte_at(block, 96 + group % 8) >> group / 8 * 4 & 15;
        Words high = byte_at(block, 104 + group % 4) >> group / 4 * 2 & 3;
        out->scales[half] = scale_at(block, 108) * to_floats((low | high << 4) - 32);
    }
}

INLINE void decode_iq4(Part *out, Fields block, unsigned part) {
    size_t start = block.type == IQ4_NL ? 2 : 8 + 16 * part;
    UNROLLED for (int q = 0; q < 8; q++)
        out->quads[q] = word_at(block, start + q % 4 * 4) >> q / 4 * 4 & 0x0f0f0f0f;
    out->scales[0] = scale_at(block, 0);
    if (block.type == IQ4_XS) {
        Words low = word_at(block, 4) >> 4 * part & 15, high = short_at(block, 2) >> 2 * part & 3;
        out->scales[0] *= to_floats((low | high << 4) - 32);
    }
}

// Four codewords become 4 quads, or 8 if each has 8 weights. `even` holds indices 0 and 2, and `odd` 1 and 3.
INLINE void spell(Words *quads, int weights, Fields block, int size, Words even, Words odd) {
    Words found[2] = {find_codewords(block.codewords, size, even), find_codewords(block.codewords, size, odd)};
    UNROLLED for (int i = 0; i < 4; i++) {
        Words codeword = i < 2 ? found[i] & 0xffff : found[i - 2] >> 16, spread = codeword | codeword << 12;
        if (weights == 4) quads[i] = spread & 0x07070707;
        else quads[2 * i] = spread & 0x03030303, quads[2 * i + 1] = spread >> 2 & 0x03030303;
    }
}

// The same for four indices whose low bytes are one word, and whose `bits` high bits lie side by side in `high`.
INLINE void spell_bytes(Words *quads, int weights, Fields block, Words low, int bits, Words high) {
    Words pairs[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        Words own = high >> i * bits;
        pairs[i] = (low >> 8 * i & 0x00ff00ff) | ((own << 8 | own << (24 - 2 * bits)) & 0x01000100 * ((1 << bits) - 1));
    }
    spell(quads, weights, block, 256 << bits, pairs[0], pairs[1]);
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

// Exchanges the bits under the mask with those `distance` above them.
INLINE Words delta_swap(Words word, uint32_t mask, int distance) {
    Words changed = (word ^ word >> distance) & mask;
    return word ^ changed ^ changed << distance;
}

// Bit 4q + i becomes bit 3 of quad q's byte i. The swaps first move it to bit q % 2 * 4 + q / 2 of byte i.
INLINE void add_signs(Words quads[BLOCK / 4], Words signs) {
    signs = delta_swap(delta_swap(signs, 0x00aa00aa, 7), 0x0000cccc, 14);
    UNROLLED for (int q = 0; q < 8; q++)
        quads[q] |= (q % 2 ? signs >> (1 + q / 2) : signs << (3 - q / 2)) & 0x08080808;
}

// The lattice types store codewords of magnitudes, a sign for each weight, and s in a scale of d * (2s + 1) * unit.
INLINE void decode_lattice(Part *out, Fields block, unsigned part) {
    Type type = block.type;
    Words signs, steps, none = {0};
    if (type == IQ2_XXS) {
        spell_bytes(out->quads, 8, block, word_at(block, 2 + 8 * part), 0, none);
        Words rest = word_at(block, 6 + 8 * part);
        signs = with_parity(sevens_to_bytes(rest)), steps = rest >> 28;
    } else if (type == IQ2_XS) {
        Words first = word_at(block, 2 + 8 * part), second = word_at(block, 6 + 8 * part);
        Words even = (first & 0xffff) | second << 16, odd = first >> 16 | (second & 0xffff0000);
        spell(out->quads, 8, block, 512, even & 0x01ff01ff, odd & 0x01ff01ff);
        signs = with_parity((even >> 9 & 0x007f007f) | (odd >> 1 & 0x7f007f00)), steps = byte_at(block, 66 + part);
    } else if (type == IQ2_S) {
        spell_bytes(out->quads, 8, block, word_at(block, 2 + 4 * part), 2, byte_at(block, 66 + part));
        signs = word_at(block, 34 + 4 * part), steps = byte_at(block, 74 + part);
    } else {
        Words rest = type == IQ3_S ? byte_at(block, 66 + part) : word_at(block, 66 + 4 * part);
        UNROLLED for (int i = 0; i < 2; i++)
            spell_bytes(out->quads + 4 * i, 4, block, word_at(block, 2 + 8 * part + 4 * i), type == IQ3_S,
                        rest >> 4 * i);
        if (type == IQ3_S) signs = word_at(block, 74 + 4 * part), steps = word_at(block, 106) >> 4 * part;
        else signs = with_parity(sevens_to_bytes(rest)), steps = rest >> 28;
    }
    add_signs(out->quads, signs);
    float unit = type == IQ3_S ? 1 : type == IQ3_XXS ? 0.25f : 0.125f;
    UNROLLED for (int half = 0; half < groups_of(type); half++)
        out->scales[half] = scale_at(block, 0) * unit * to_floats(2 * (steps >> 4 * half & 15) + 1);
}

// Decodes one of a span's parts. No scale is rounded.
INLINE void decode(Type type, Fields block, unsigned part, Part *out) {
    block.type = type, block.band += stored_bytes(type, part * BLOCK) * BAND;
    if (type == Q2_K) decode_q2_k(out, block, part);
    else if (type == Q3_K) decode_q3_k(out, block, part);
    else if (type == IQ4_NL || type == IQ4_XS) decode_iq4(out, block, part);
    else decode_lattice(out, block, part);
}
