// Between a part's codes as interleaved.h stores them, and its four words of nibbles. It needs `Words`.
#pragma once

#include "interleaved.h"

// Word n of a part. A lattice's `codes` are its codewords.
INLINE Words nibbles_of(Coding coding, const Words codes[4], Words signs, int n) {
    Words nibbles = coding.code_bits == 2 ? codes[n / 2] >> n % 2 * 2 : codes[n];
    if (coding.is_lattice) {
        Words tops = signs << (3 - n / 2 - n % 2 * 2);
        return coding.code_bits == 2 ? nibbles ^ ((nibbles ^ tops) & 0x88888888) : nibbles | (tops & 0x88888888);
    }
    if (coding.code_bits == 3 && n == 3)
        return (codes[0] >> 2 & 0x11111111) | (codes[1] >> 1 & 0x22222222) | (codes[2] << 1 & 0x88888888);
    return nibbles;
}

// Moves the fourth word of 3-bit codes into the other three.
INLINE void fold(Words nibbles[4]) {
    Words carried[3] = {nibbles[3] << 2, nibbles[3] << 1, nibbles[3] >> 1};
    UNROLLED for (int n = 0; n < 3; n++)
        nibbles[n] = (nibbles[n] & 0xbbbbbbbb) | (carried[n] & 0x44444444);
}
