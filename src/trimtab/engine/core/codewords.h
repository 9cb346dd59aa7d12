// `find_codewords` of interleaved_decode.h, for a CPU that looks up whole indices with `gather_codewords`.
#pragma once

INLINE void find_codewords(Words found[2], const Codebook *codebook, Words low, const Words *high, int bits) {
    Words above = {0};
    UNROLLED for (int bit = 0; bit < bits; bit++)
        above |= (high[bit] & 0x01010101) << bit;
    found[0] = gather_codewords(codebook->codewords, (low & 0x00ff00ff) | (above << 8 & 0xff00ff00));
    found[1] = gather_codewords(codebook->codewords, (low >> 8 & 0x00ff00ff) | (above & 0xff00ff00));
}
