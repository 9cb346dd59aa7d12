// The operations of tile.h and weigh.h in 256 bits. The including file says whether it has VNNI.
#pragma once

enum {
    WIDTH = 8,
    ROWS = VNNI ? 4 : 3,
    COLUMNS = 2,
    WEIGHED = 3,
    FEW = 3,
    SWEEP_LEAD = 256,  // tuned on a Zen 3
    WIDE_SUMS = VNNI,
    UNSIGNED_BYTES = VNNI
};
#include "vectors.h"

INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats load_halves(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE Floats round_to_halves(Floats values) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Floats load_bfloats(const void *at) { return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(at)) << 16); }
INLINE Floats load_bytes(const void *at) { return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(at))); }
INLINE Words load_quads(const uint8_t *const runs[4], int bits, int output) {
    return (Words)zip_quads(runs, bits, output);
}

INLINE Words fetch_codewords(const uint16_t *codewords, const uint16_t *indices) {
    typedef uint16_t Eight __attribute__((vector_size(16)));
    Eight low = {0}, high = {0};
    UNROLLED for (int i = 0; i < 8; i++) {
        low[i] = codewords[indices[i]], high[i] = codewords[indices[8 + i]];
        PIN(low);
        PIN(high);
    }
    return (Words)_mm256_set_m128i((__m128i)high, (__m128i)low);
}

INLINE Words look_up(const void *values, Words nibbles) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(values)),
                                      (__m256i)(nibbles & 0x0f0f0f0f));
}

#if VNNI
typedef Ints Partial;
INLINE Partial begin(Ints sums, int32_t start, int32_t more) { return sums; }
INLINE Ints end(Ints sums, Partial partial) { return partial; }
INLINE Partial add_products(Partial partial, Words weights, int32_t quad, bool is_signed) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)weights, _mm256_set1_epi32(quad));
}
#else
typedef uint16_t Partial __attribute__((vector_size(32)));
INLINE Partial begin(Ints sums, int32_t start, int32_t more) {
    return (Partial)_mm256_set1_epi32(start) + (Partial)_mm256_set1_epi32(more);
}
INLINE Ints end(Ints sums, Partial partial) {
    sums += (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
    PIN(sums);
    return sums;
}
// Signed weights pass their signs to the inputs.
INLINE Partial add_products(Partial partial, Words weights, int32_t quad, bool is_signed) {
    __m256i bytes = (__m256i)weights, inputs = _mm256_set1_epi32(quad);
    if (is_signed) inputs = _mm256_sign_epi8(inputs, bytes), bytes = _mm256_abs_epi8(bytes);
    partial += (Partial)_mm256_maddubs_epi16(bytes, inputs);
    PIN(partial);
    return partial;
}
#endif

#include "codewords.h"
#include "rowwise.h"
#include "tile.h"
#include "weigh.h"
