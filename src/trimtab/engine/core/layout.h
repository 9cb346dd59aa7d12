// Planar and float panels. They are input-major: all of one input's weights are one run, which a kernel can skip.
//
// A planar panel is STREAMS equal streams, which a kernel reads side by side: a core's prefetcher gets a third more
// from memory that way than from one. Each stream has its share of every group of 32 or 16 inputs:
//
//     for each strip:
//         half scales[SHARE]                              of the stream's share of the strip's outputs
//         half offsets[SHARE]                             Q4_1, Q5_1, Q4_K and Q5_K only
//     for every STREAMSth input:
//         low plane:  4 bits for each output
//         high plane: 0, 1, 2 or 4 bits for each output
//
// and weight = scale * (low + 16 * high - zero) + offset. Codes are the file's own. The K types' two levels of scales
// are multiplied out. Those, and every offset, are rounded to half precision.
//
// A float panel is a series of bands, each [inputs][BAND].
#pragma once

#include "blocks.h"

enum { STREAMS = 4, SHARE = STRIP / STREAMS };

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

// These count the bytes of one stream.
INLINE size_t run_bytes(Format format, int width) { return (size_t)width / 8 * (4 + format.high_bits); }
INLINE size_t scale_bytes(Format format, int width) { return (size_t)width / STREAMS * (format.has_offsets ? 4 : 2); }
INLINE size_t group_bytes(Format format, int width) {
    return scale_bytes(format, width) + format.group / STREAMS * run_bytes(format, width);
}
INLINE size_t stream_bytes(Format format, const Panel *panel) {
    return panel->inputs / format.group * group_bytes(format, panel->width);
}

// STRIP outputs of one group.
typedef struct {
    uint8_t *scales, *low, *high;  // in the first stream
    size_t run, stream;            // their bytes
} Strip;

INLINE Strip strip_at(const Panel *panel, Format format, int group, int first) {
    uint8_t *start = panel->data + group * group_bytes(format, panel->width);
    uint8_t *runs = start + scale_bytes(format, panel->width);
    return (Strip){
        .scales = start + scale_bytes(format, first),
        .low = runs + first / 2,
        .high = runs + panel->width / 2 + first / 8 * format.high_bits,
        .run = run_bytes(format, panel->width),
        .stream = stream_bytes(format, panel),
    };
}

INLINE uint16_t *scales_at(Strip strip, unsigned output) {
    return (uint16_t *)(strip.scales + output / SHARE * strip.stream) + output % SHARE;
}
INLINE uint16_t *offsets_at(Strip strip, unsigned output) { return scales_at(strip, output) + SHARE; }

// From the run of a group's first input to this one's.
INLINE size_t run_offset(Strip strip, unsigned input) {
    return input % STREAMS * strip.stream + input / STREAMS * strip.run;
}

// `look_ahead` in every stream.
INLINE uintptr_t look_ahead_in_streams(uintptr_t ahead, size_t bytes, size_t stream) {
    UNROLLED for (int i = 0; i < STREAMS; i++)
        look_ahead(ahead + i * stream, bytes);
    return ahead + bytes;
}

// A strip's low plane is 32 bytes. Outputs 0-31 are the low nibbles and 32-63 the high ones, in the order that the
// kernels' interleaving and widening undo.
INLINE int byte_of(int output) { return (output & 4) << 2 | (output & 24) >> 1 | (output & 3); }

// A high plane is the same 32 bytes, cut into pieces of 8 * high_bits that lie side by side within each nibble.
INLINE int code_at(Strip strip, Format format, int input, int output) {
    int byte = byte_of(output), nibble = output / 32 * 4, bits = format.high_bits;
    int low = strip.low[run_offset(strip, input) + byte] >> nibble & 15;
    if (!bits) return low;
    int high = strip.high[run_offset(strip, input) + byte % (8 * bits)] >> (nibble + byte / (8 * bits) * bits);
    return low | (high & ((1 << bits) - 1)) << 4;
}

INLINE uint8_t *band_at(const Panel *panel, int first) {
    return panel->data + (size_t)first * panel->inputs * float_bytes(panel->type);
}
