// Decodes interleaved blocks, one output in each lane of a vector. A file defines these, and then includes this:
//
//     WIDTH, and vectors.h
//     load_halves(at)           WIDTH halves, as Floats
//     load_bytes(at)            WIDTH signed bytes, as Floats
//     round_to_halves(floats)   the nearest halves, as Floats
//     look_up(values, nibbles)  the entry of a table of 16 for each byte's low nibble
//     Indices, to_indices(low, high, bits)
//                               a lattice's indices, in the form that the CPU looks up. Each of `bits` words in `high`
//                               has one more bit of an index at the bottom of its byte
//     find_codewords(found, codebook, indices, bits)
//                               the codewords of the even bytes' indices, and of the odd ones'
#pragma once

#include "nibbles.h"

// BLOCK inputs of WIDTH outputs: weight = scale * value + offset.
typedef struct {
    Words quads[BLOCK / 4];        // four inputs' values, a byte each
    Floats scales[2], offsets[2];  // by group
} Part;

// WIDTH outputs' blocks in one span.
typedef struct {
    const uint8_t *band;
    int lane;
    const Codebook *codebook;
    const int8_t *values;  // the codebook's, plus any bias
} Fields;

INLINE Words word_at(Fields block, size_t at) {
    Words words;
    memcpy(&words, block.band + at * BAND + 4 * block.lane, sizeof words);
    return words;
}

INLINE Floats scale_at(Fields block, size_t at) { return load_halves(block.band + at * BAND + 2 * block.lane); }

INLINE Floats power_at(Fields block, size_t at) {
    return (Floats)((Words)(load_bytes(block.band + at * BAND + block.lane) + (ROUNDER + 128)) << 23);
}

INLINE Floats step_at(Type type, Fields block, unsigned group, unsigned part) {
    unsigned bits = coding_of(type).step_bits, bit = part * bits;
    Words word = word_at(block, places_of(type).steps + group * bits + (bits == 8 ? bit / 32 * 4 : 0));
    return to_floats((Ints)(word >> bit % 32 & ((1 << bits) - 1)));
}

// The first step in decoding a lattice's part.
INLINE void read_indices(Type type, Fields block, unsigned part, Indices indices[2]) {
    Coding coding = coding_of(type);
    Places places = places_of(type);
    UNROLLED for (int i = 0; i < coding.words; i++) {
        Words high[2];
        UNROLLED for (int bit = 0; bit < coding.high_bits; bit++)
            high[bit] = word_at(block, places.high + 4 * (i + bit)) >> part;
        indices[i] = to_indices(word_at(block, part * places.part + 4 * i), high, coding.high_bits);
    }
}

// It has no codebook. Its quads are the file's codes, which are the values plus `zero`.
INLINE void decode_compact(Type type, Fields block, unsigned part, Part *out) {
    Coding coding = coding_of(type);
    Places places = places_of(type);
    int codes = part * places.part, bits = coding.code_bits - 4;
    UNROLLED for (int quad = 0; quad < BLOCK / 4; quad++) {
        out->quads[quad] = word_at(block, codes + quad / 2 * 4) >> quad % 2 * 4 & 0x0f0f0f0f;
        if (!bits) continue;
        int bit = quad * bits % 8;
        Words high = word_at(block, codes + 16 + quad * bits / 8 * 4);
        out->quads[quad] |= (bit < 4 ? high << (4 - bit) : high >> (bit - 4)) & 0x10101010 * ((1 << bits) - 1);
    }
    UNROLLED for (int group = 0; group < coding.groups; group++) {
        Floats scales = scale_at(block, places.d) * (step_at(type, block, group, part) + coding.centre);
        out->scales[group] = round_to_halves(scales);
        if (!has_minima(type)) continue;
        Floats minima = scale_at(block, places.d + 2) * step_at(type, block, 1, part);
        out->offsets[group] = round_to_halves(scales * (float)coding.zero - minima);
    }
}

// No scale is rounded.
INLINE void decode_by_codebook(Type type, Fields block, unsigned part, const Indices indices[2], Part *out) {
    Coding coding = coding_of(type);
    Places places = places_of(type);
    if (block_of(type).weights == BLOCK) block.band += part * places.end * BAND, part = 0;
    Words codes[4] = {0}, signs = {0};
    UNROLLED for (int i = 0; i < coding.words; i++) {
        if (coding.is_lattice) find_codewords(codes + 2 * i, block.codebook, indices + i, coding.high_bits);
        else codes[i] = word_at(block, part * places.part + 4 * i);
    }
    if (coding.is_lattice) signs = word_at(block, part * places.part + 4 * coding.words);
    UNROLLED for (int n = 0; n < 4; n++) {
        Words nibbles = nibbles_of(coding, codes, signs, n);
        out->quads[2 * n] = look_up(block.values, nibbles), out->quads[2 * n + 1] = look_up(block.values, nibbles >> 4);
    }
    Floats d = type == MXFP4 ? power_at(block, places.d) : scale_at(block, places.d) * coding.unit;
    UNROLLED for (int group = 0; group < coding.groups; group++) {
        out->scales[group] = coding.step_bits ? d * (step_at(type, block, group, part) + coding.centre) : d;
        if (type == Q2_K) out->offsets[group] = -scale_at(block, places.d + 2) * step_at(type, block, 2 + group, part);
    }
}

// Decodes one of a span's parts.
INLINE void decode(Type type, Fields block, unsigned part, const Indices indices[2], Part *out) {
    if (type & COMPACT) decode_compact(type, block, part, out);
    else decode_by_codebook(type, block, part, indices, out);
}
