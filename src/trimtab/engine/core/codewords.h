// The lattices' operations of interleaved_decode.h, for a CPU that fetches codewords one by one. On a Zen 3 that is
// quicker than a gather, provided that the indices were stored well before they are loaded.
#pragma once

typedef union {
    Words words[2];
    uint16_t each[2][2 * WIDTH];
} Indices;

INLINE Indices to_indices(Words low, const Words *high, int bits) {
    Words above = {0};
    UNROLLED for (int bit = 0; bit < bits; bit++)
        above |= (high[bit] & 0x01010101) << bit;
    return (Indices){{(low & 0x00ff00ff) | (above << 8 & 0xff00ff00), (low >> 8 & 0x00ff00ff) | (above & 0xff00ff00)}};
}

INLINE void find_codewords(Words found[2], const Codebook *codebook, const Indices *indices, int bits) {
    UNROLLED for (int byte = 0; byte < 2; byte++)
        found[byte] = fetch_codewords(codebook->codewords, indices->each[byte]);
}
