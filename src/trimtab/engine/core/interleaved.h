// The panels of the 2- and 3-bit K types, the IQ types and MXFP4, whose codewords and scales would not fit planes.
//
// They hold the file's own codes, codeword indices and scales, in one form for all these types. A block is cut into
// fields, and each field is stored for BAND outputs in turn. So one load gives the same field of several outputs, and a
// block's bits are picked apart in every lane at once.
//
//     for each span of SPAN inputs, of which the last may be short if a block is one part:
//         for each band:
//             for each of the span's blocks:
//                 for each part of BLOCK inputs:
//                     word codes[words][BAND]    or a lattice's indices, of which these are the low bytes
//                     word signs[BAND]           of a lattice
//                 word high[words * high_bits][BAND]    bit p of each byte belongs to that byte's index in part p
//                 word steps[][BAND]             by group, then by part. Any minima follow as more groups
//                 half d[BAND]                   and any dmin. MXFP4's is one byte: a float's exponent, less 128
//
// A part decodes to four words of nibbles. Word n has quad 2n in its low nibbles and quad 2n + 1 in its high ones, and
// weight = unit * d * (step + centre) * values[nibble] - dmin * minimum. Codes of 2 bits lie two words in one, and a
// sign is its nibble's top bit. Codes of 3 bits leave bit 2 of a nibble free, so three words carry the fourth there.
//
// Looking up a lattice's codewords takes most of the time on a CPU that has no wide permutes. An EXPANDED panel has had
// that done as it was packed: it holds codes of 3 or 4 bits, signs and all, and takes up to half as much memory again.
//
// Q4_K, Q5_K and Q6_K are planar, unless a panel is COMPACT, which takes 7% fewer bytes and more arithmetic.
// Its nibbles are the codes' low bits, and a word follows for each high bit: a byte of those has its inputs' bits for
// one quad after another. Scales are rounded as layout.h's are, so both layouts give the same results.
#pragma once

#include "blocks.h"

enum { SPAN = 256 };

typedef struct {
    int groups;     // of inputs in a part, each with its own step
    int code_bits;  // of a weight, less a lattice's sign
    int words, high_bits, step_bits;
    bool is_lattice;
    int zero;  // every value is within [-zero, zero)
    float unit, centre;
} Coding;

INLINE Coding stored_coding_of(Type type) {
    switch (type) {
        case Q2_K: return (Coding){2, 2, 2, 0, 4, false, 8, 1, 0};
        case Q3_K: return (Coding){2, 3, 3, 0, 8, false, 8, 1, -32};
        case Q4_K: return (Coding){1, 4, 4, 0, 8, false, 8, 1, 0};
        case Q5_K: return (Coding){1, 5, 5, 0, 8, false, 16, 1, 0};
        case Q6_K: return (Coding){2, 6, 6, 0, 8, false, 32, 1, -128};
        case IQ2_XXS: return (Coding){1, 2, 1, 0, 4, true, IQ2_BIAS, 0.25f, 0.5f};
        case IQ2_XS: return (Coding){2, 2, 1, 1, 4, true, IQ2_BIAS, 0.25f, 0.5f};
        case IQ2_S: return (Coding){2, 2, 1, 2, 4, true, IQ2_BIAS, 0.25f, 0.5f};
        case IQ3_XXS: return (Coding){1, 3, 2, 0, 4, true, 32, 1, 0.5f};
        case IQ3_S: return (Coding){1, 3, 2, 1, 4, true, 16, 2, 0.5f};
        case IQ4_XS: return (Coding){1, 4, 4, 0, 8, false, 128, 1, -32};
        case MXFP4: return (Coding){1, 4, 4, 0, 0, false, 16, 1, 1};
        default: return (Coding){1, 4, 4, 0, 0, false, 128, 1, 1};
    }
}

INLINE Coding coding_of(Type type) {
    Coding coding = stored_coding_of(stored_type(type));
    if (type & EXPANDED) {
        coding.code_bits += 1;
        coding.words = coding.code_bits;
        coding.high_bits = 0;
        coding.is_lattice = false;
    }
    return coding;
}

INLINE bool has_minima(Type type) { return type == Q2_K || type == Q4_K + COMPACT || type == Q5_K + COMPACT; }

// Where each kind of field starts in one output's block, in bytes.
typedef struct {
    int part, high, steps, d, end;  // the first is a part's size
} Places;

INLINE Places places_of(Type type) {
    Coding coding = coding_of(type);
    int scales = has_minima(type) ? 2 : 1, part = 4 * (coding.words + coding.is_lattice);
    int high = block_of(type).weights / BLOCK * part, steps = high + 4 * coding.words * coding.high_bits;
    int d = steps + scales * coding.groups * coding.step_bits;
    return (Places){part, high, steps, d, d + (type == MXFP4 ? 1 : 2 * scales)};
}

// Of one output's whole blocks before this input.
INLINE size_t interleaved_bytes(Type type, size_t inputs) {
    return inputs / block_of(type).weights * places_of(type).end;
}

// The band that has this output, in the span that starts at this input.
INLINE uint8_t *band_in(const Panel *panel, Type type, int span, int output) {
    size_t before = interleaved_bytes(type, span) * panel->width;
    return panel->data + before + interleaved_bytes(type, least(SPAN, panel->inputs - span)) * (output - output % BAND);
}

// Calls an inline function with the type as a constant, so that it is compiled once for each.
#define FOR_INTERLEAVED(type, call, ...)                                       \
    switch ((int)(type)) {                                                     \
        case Q2_K: call(Q2_K, __VA_ARGS__); break;                             \
        case Q3_K: call(Q3_K, __VA_ARGS__); break;                             \
        case Q4_K + COMPACT: call(Q4_K + COMPACT, __VA_ARGS__); break;         \
        case Q5_K + COMPACT: call(Q5_K + COMPACT, __VA_ARGS__); break;         \
        case Q6_K + COMPACT: call(Q6_K + COMPACT, __VA_ARGS__); break;         \
        case IQ2_XXS: call(IQ2_XXS, __VA_ARGS__); break;                       \
        case IQ2_XS: call(IQ2_XS, __VA_ARGS__); break;                         \
        case IQ2_S: call(IQ2_S, __VA_ARGS__); break;                           \
        case IQ3_XXS: call(IQ3_XXS, __VA_ARGS__); break;                       \
        case IQ3_S: call(IQ3_S, __VA_ARGS__); break;                           \
        case IQ2_XXS + EXPANDED: call(IQ2_XXS + EXPANDED, __VA_ARGS__); break; \
        case IQ2_XS + EXPANDED: call(IQ2_XS + EXPANDED, __VA_ARGS__); break;   \
        case IQ2_S + EXPANDED: call(IQ2_S + EXPANDED, __VA_ARGS__); break;     \
        case IQ3_XXS + EXPANDED: call(IQ3_XXS + EXPANDED, __VA_ARGS__); break; \
        case IQ3_S + EXPANDED: call(IQ3_S + EXPANDED, __VA_ARGS__); break;     \
        case IQ4_NL: call(IQ4_NL, __VA_ARGS__); break;                         \
        case MXFP4: call(MXFP4, __VA_ARGS__); break;                           \
        default: call(IQ4_XS, __VA_ARGS__);                                    \
    }

void pack_interleaved(const Panel *panel, int first, const uint8_t *rows, int count);  // interleaved_pack.c
void read_interleaved(const Panel *panel, int output, float *weights);                 // plain.c
