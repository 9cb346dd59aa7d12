// The operations of tile.h and weigh.h in 512 bits. The including file says whether it has VNNI and VBMI.
#pragma once

enum {
    WIDTH = 16,
    ROWS = 3,
    COLUMNS = 4,
    WEIGHED = 6,
    FEW = 2,
    SWEEP_LEAD = 2048,  // tuned on a Zen 5
    WIDE_SUMS = VNNI,
    UNSIGNED_BYTES = VNNI
};
#include "vectors.h"

INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats load_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE Floats round_to_halves(Floats values) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Floats load_bfloats(const void *at) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at)) << 16);
}
INLINE Floats load_bytes(const void *at) { return to_floats((Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(at))); }
INLINE Words load_quads(const uint8_t *const runs[4], int bits, int output) {
    __m512i low = _mm512_castsi256_si512(zip_quads(runs, bits, output));
    return (Words)_mm512_inserti64x4(low, zip_quads(runs, bits, output + 8), 1);
}

typedef struct {
    Words low, high[2];
} Indices;

INLINE Indices to_indices(Words low, const Words *high, int bits) {
    return (Indices){low, {bits > 0 ? high[0] : low, bits > 1 ? high[1] : low}};
}

// A permute picks among 128 bytes of a table, and then each higher bit of the index among those. That beats a gather.
#if VBMI
INLINE Words look_up_bytes(const uint8_t *table, Words low, const Words *high, int bits) {
    __m512i found[CODEWORDS / 128];
    int count = 2 << bits;
    UNROLLED for (int i = 0; i < count; i++, table += 128)
        found[i] = _mm512_permutex2var_epi8(_mm512_loadu_si512(table), (__m512i)low, _mm512_loadu_si512(table + 64));
    UNROLLED for (int bit = 0; bit <= bits; bit++) {
        __mmask64 odd = bit ? _mm512_test_epi8_mask((__m512i)high[bit - 1], _mm512_set1_epi8(1))
                            : _mm512_movepi8_mask((__m512i)low);
        count /= 2;
        UNROLLED for (int i = 0; i < count; i++)
            found[i] = _mm512_mask_blend_epi8(odd, found[2 * i], found[2 * i + 1]);
    }
    return (Words)found[0];
}

INLINE void find_codewords(Words found[2], const Codebook *codebook, const Indices *indices, int bits) {
    Words low = indices->low;
    const Words *high = indices->high;
    Words first = look_up_bytes(codebook->bytes[0], low, high, bits),
          second = look_up_bytes(codebook->bytes[1], low, high, bits);
    found[0] = first ^ ((first ^ second << 8) & 0xff00ff00), found[1] = second ^ ((second ^ first >> 8) & 0x00ff00ff);
}

// The permute reads six bits, so a table that is there four times needs no mask.
INLINE Words look_up(const void *values, Words nibbles) {
    return (Words)_mm512_permutexvar_epi8((__m512i)nibbles, _mm512_broadcast_i32x4(_mm_loadu_si128(values)));
}
#else
INLINE void find_codewords(Words found[2], const Codebook *codebook, const Indices *indices, int bits) {
    Words low = indices->low;
    const Words *high = indices->high;
    UNROLLED for (int byte = 0; byte < 2; byte++) {
        __m512i some[CODEWORDS / 64], picks = (__m512i)(low >> 8 * byte);
        const uint16_t *table = codebook->codewords;
        int count = 4 << bits;
        UNROLLED for (int i = 0; i < count; i++, table += 64)
            some[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table), picks, _mm512_loadu_si512(table + 32));
        UNROLLED for (int bit = 0; bit < 2 + bits; bit++) {
            __mmask32 odd = bit < 2 ? _mm512_test_epi16_mask(picks, _mm512_set1_epi16(64 << bit))
                                    : _mm512_test_epi16_mask((__m512i)high[bit - 2], _mm512_set1_epi16(1 << 8 * byte));
            count /= 2;
            UNROLLED for (int i = 0; i < count; i++)
                some[i] = _mm512_mask_blend_epi16(odd, some[2 * i], some[2 * i + 1]);
        }
        found[byte] = (Words)some[0];
    }
}

INLINE Words look_up(const void *values, Words nibbles) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(values)), (__m512i)(nibbles & 0x0f0f0f0f));
}
#endif

#if VNNI
typedef Ints Partial;
INLINE Partial begin(Ints sums, int32_t start, int32_t more) { return sums; }
INLINE Ints end(Ints sums, Partial partial) { return partial; }
INLINE Partial add_products(Partial partial, Words weights, int32_t quad, bool is_signed) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)weights, _mm512_set1_epi32(quad));
}
#else
typedef uint16_t Partial __attribute__((vector_size(64)));
INLINE Partial begin(Ints sums, int32_t start, int32_t more) {
    return (Partial)_mm512_set1_epi32(start) + (Partial)_mm512_set1_epi32(more);
}
INLINE Ints end(Ints sums, Partial partial) {
    sums += (Ints)_mm512_madd_epi16((__m512i)partial, _mm512_set1_epi16(1));
    PIN(sums);
    return sums;
}
// Signed weights pass their signs to the inputs.
INLINE Partial add_products(Partial partial, Words weights, int32_t quad, bool is_signed) {
    __m512i bytes = (__m512i)weights, inputs = _mm512_set1_epi32(quad), none = _mm512_setzero_si512();
    if (is_signed)
        inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(bytes), none, inputs), bytes = _mm512_abs_epi8(bytes);
    partial += (Partial)_mm512_maddubs_epi16(bytes, inputs);
    PIN(partial);
    return partial;
}
#endif

#include "rowwise.h"
#include "tile.h"
#include "weigh.h"
