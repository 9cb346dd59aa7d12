// Planar and float panels. They are input-major: all of one input's weights are one run, which a kernel can skip.
//
// A planar panel is a series of groups, one for every 32 or 16 inputs:
//
//     half scales[width]
//     half offsets[width]                                 Q4_1, Q5_1, Q4_K and Q5_K only
//     for each input:
//         low plane:  4 bits for each output
//         high plane: 0, 1, 2 or 4 bits for each output
//
// and weight = scale * (low + 16 * high - zero) + offset. Codes are the file's own. The K types' two levels of scales
// are multiplied out. Those, and every offset, are rounded to half precision.
//
// A float panel is a series of bands, each [inputs][BAND].
#pragma once

#include "blocks.h"

typedef struct {
    int group, high_bits, zero;
    bool has_offsets;
} Format;

INLINE Format format_of(Type type) {
    int high_bits = type == Q8_0 ? 4 : type == Q6_K ? 2 : type == Q5_0 || type == Q5_1 || type == Q5_K ? 1 : 0;
    bool has_offsets = type == Q4_1 || type == Q5_1 || type == Q4_K || type == Q5_K;
    return (Format){type == Q6_K ? 16 : 32, high_bits, 8 << high_bits, has_offsets};
}

// Calls an inline function with the type as a constant, so that it is compiled once for each.
#define FOR_PLANAR(type, call, ...)                    \
    switch (type) {                                    \
        case Q4_1: call(Q4_1, __VA_ARGS__); break;     \
        case Q5_1: call(Q5_1, __VA_ARGS__); break;     \
        default: FOR_FORMATS(type, call, __VA_ARGS__); \
    }

// The same where only the format matters: packed, Q4_1 is Q4_K and Q5_1 is Q5_K.
#define FOR_FORMATS(type, call, ...)               \
    switch (type) {                                \
        case Q4_0: call(Q4_0, __VA_ARGS__); break; \
        case Q5_0: call(Q5_0, __VA_ARGS__); break; \
        case Q8_0: call(Q8_0, __VA_ARGS__); break; \
        case Q4_1:                                 \
        case Q4_K: call(Q4_K, __VA_ARGS__); break; \
        case Q5_1:                                 \
        case Q5_K: call(Q5_K, __VA_ARGS__); break; \
        default: call(Q6_K, __VA_ARGS__);          \
    }

INLINE size_t run_bytes(Format format, int width) { return (size_t)width / 8 * (4 + format.high_bits); }
INLINE size_t scale_bytes(Format format, int width) { return (size_t)width * (format.has_offsets ? 4 : 2); }
INLINE size_t group_bytes(Format format, int width) {
    return scale_bytes(format, width) + format.group * run_bytes(format, width);
}

// STRIP outputs of one group.
typedef struct {
    uint16_t *scales, *offsets;
    uint8_t *low, *high;  // of the group's first input
    size_t run;           // from one input to the next
} Strip;

INLINE Strip strip_at(const Panel *panel, Format format, int group, int first) {
    uint8_t *start = panel->data + group * group_bytes(format, panel->width);
    uint8_t *runs = start + scale_bytes(format, panel->width);
    uint16_t *scales = (uint16_t *)start + first;
    uint8_t *high = runs + panel->width / 2 + first / 8 * format.high_bits;
    return (Strip){scales, scales + panel->width, runs + first / 2, high, run_bytes(format, panel->width)};
}

// A strip's low plane is 32 bytes. Outputs 0-31 are the low nibbles and 32-63 the high ones, in the order that the
// kernels' interleaving and widening undo.
INLINE int byte_of(int output) { return (output & 4) << 2 | (output & 24) >> 1 | (output & 3); }

// A high plane is the same 32 bytes, cut into pieces of 8 * high_bits that lie side by side within each nibble.
INLINE int code_at(Strip strip, Format format, int input, int output) {
    int byte = byte_of(output), nibble = output / 32 * 4, bits = format.high_bits;
    int low = strip.low[input * strip.run + byte] >> nibble & 15;
    if (!bits) return low;
    int high = strip.high[input * strip.run + byte % (8 * bits)] >> (nibble + byte / (8 * bits) * bits);
    return low | (high & ((1 << bits) - 1)) << 4;
}

INLINE uint8_t *band_at(const Panel *panel, int first) {
    return panel->data + (size_t)first * panel->inputs * float_bytes(panel->type);
}
