// Reads the planar types' blocks as GGUF stores them.
#pragma once

#include <math.h>

#include "layout.h"

// BLOCK inputs of STRIP outputs, on their way.
typedef struct {
    uint8_t codes[STRIP][BLOCK];
    uint16_t scales[2][STRIP], offsets[STRIP];
} Patch;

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

// Q5_K is Q4_K with 32 bytes of fifth bits before the nibbles.
INLINE void read_q4_or_q5_k(Patch *restrict patch, int output, Type type, const uint8_t *restrict block, int part) {
    const uint8_t *six = block + 4 + part % 4, *nibbles = block + (type == Q5_K ? 48 : 16) + part / 2 * 32;
    int times = part < 4 ? six[0] & 63 : (six[8] & 15) | six[0] >> 6 << 4;
    int minimum = part < 4 ? six[4] & 63 : six[8] >> 4 | six[4] >> 6 << 4;
    float scale = half_at(block) * times;
    patch->scales[0][output] = to_half(scale);
    patch->offsets[output] = to_half(format_of(type).zero * scale - half_at(block + 2) * minimum);
    for (int i = 0; i < BLOCK; i++) patch->codes[output][i] = part % 2 ? nibbles[i] >> 4 : nibbles[i] & 15;
    for (int i = 0; type == Q5_K && i < BLOCK; i++) patch->codes[output][i] |= (block[16 + i] >> part & 1) << 4;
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
    if (type == Q4_K || type == Q5_K) read_q4_or_q5_k(patch, output, type, block, input / BLOCK % 8);
    else if (type == Q6_K) read_q6_k(patch, output, block, input / BLOCK % 8);
    else memcpy(&patch->scales[0][output], block, 2);

    if (type == Q4_1 || type == Q5_1) {  // after their minimum, they are like Q4_0 and Q5_0
        patch->offsets[output] = to_half(format_of(type).zero * half_at(block) + half_at(block + 2));
        block += 2;
    }
    if (type == Q4_0 || type == Q4_1) split_nibbles(codes, block + 2);
    if (type == Q5_0 || type == Q5_1) {
        split_nibbles(codes, block + 6);
        for (int i = 0; i < 4; i++) add_fifth_bits(codes + 8 * i, block[2 + i]);
    }
    if (type == Q8_0)
        for (int i = 0; i < BLOCK; i++) codes[i] = block[2 + i] ^ 128;
}

INLINE float multiply_stored_as(Type type, const uint8_t *weights, Row row, int size) {
    Format format = format_of(type);
    float result = 0;
    for (int first = 0; first < size; first += BLOCK) {
        Patch patch;
        read_block(&patch, 0, type, weights, first);
        const Block *block = row.blocks + first / BLOCK;
        for (int start = 0; start < BLOCK; start += format.group) {
            int products = 0, sum = format.group == BLOCK ? block->sums[0] + block->sums[1] : block->sums[start / 16];
            ROLLED for (int i = start; i < start + format.group; i++)  // unrolled, it is not vectorized
                products += patch.codes[0][i] * row.codes[first + i];
            result = fmaf(products - format.zero * sum, from_half(patch.scales[start / 16][0]) * block->scale, result);
            if (format.has_offsets) result = fmaf(from_half(patch.offsets[0]), sum * block->scale, result);
        }
    }
    return result;
}
