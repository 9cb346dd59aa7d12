// The panels of the 2- and 3-bit K types and of the IQ types, whose codewords and scales would not fit planes.
//
// They hold the file's own blocks, interleaved across BAND outputs. A block is cut into fields, halves at its ends and
// 32-bit words between, and each field is stored for all the band's outputs in turn. So one load gives the same field
// of several outputs, and a block's bits are picked apart in every lane at once.
//
//     for each span of SPAN inputs, of which IQ4_NL's last may be short:
//         for each band:
//             for each field of the span's blocks:
//                 field[BAND]
#pragma once

#include "blocks.h"

enum { SPAN = 256 };

// A block's words lie between these two bytes.
INLINE int words_start(Type type) { return type == Q2_K || type == Q3_K ? 0 : type == IQ4_XS ? 4 : 2; }
INLINE int words_stop(Type type) { return type == Q2_K ? 80 : type == Q3_K ? 108 : BLOCK_SIZES[type].bytes; }

// How many groups of inputs, each with its own scale, make a BLOCK.
INLINE int groups_of(Type type) { return type == Q2_K || type == Q3_K || type == IQ2_XS || type == IQ2_S ? 2 : 1; }

// The band that has this output, in the span that starts at this input.
INLINE uint8_t *band_in(const Panel *panel, Type type, int span, int output) {
    size_t before = stored_bytes(type, span) * panel->width;
    return panel->data + before + stored_bytes(type, least(SPAN, panel->inputs - span)) * (output - output % BAND);
}

// Calls an inline function with the type as a constant, so that it is compiled once for each.
#define FOR_INTERLEAVED(type, call, ...)                 \
    switch (type) {                                      \
        case Q2_K: call(Q2_K, __VA_ARGS__); break;       \
        case Q3_K: call(Q3_K, __VA_ARGS__); break;       \
        case IQ2_XXS: call(IQ2_XXS, __VA_ARGS__); break; \
        case IQ2_XS: call(IQ2_XS, __VA_ARGS__); break;   \
        case IQ2_S: call(IQ2_S, __VA_ARGS__); break;     \
        case IQ3_XXS: call(IQ3_XXS, __VA_ARGS__); break; \
        case IQ3_S: call(IQ3_S, __VA_ARGS__); break;     \
        case IQ4_NL: call(IQ4_NL, __VA_ARGS__); break;   \
        default: call(IQ4_XS, __VA_ARGS__);              \
    }

// interleaved_plain.c
void pack_interleaved(const Panel *panel, int first, const uint8_t *rows, int count);
void read_interleaved(const Panel *panel, int output, float *weights);
