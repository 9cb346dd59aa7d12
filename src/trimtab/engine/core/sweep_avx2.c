// sweep.h's operations for x86-64.
#if defined(__x86_64__)
#include "x86.h"

BEGIN_TARGET("avx2,fma,f16c")

typedef __m256 Floats;
typedef __m256i Codes, Pair;
typedef uint16_t Sums __attribute__((vector_size(32)));  // as __m256i, GCC would copy each one on every pass of a loop

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats load(const float *at) { return _mm256_loadu_ps(at); }
INLINE Floats load_halves(const uint16_t *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)); }
INLINE void store(float *at, Floats values) { _mm256_storeu_ps(at, values); }
INLINE Floats times(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// One input's plane, with each output's bits at the bottom of its nibble.
INLINE __m256i load_plane(const uint8_t *at, int bits) {
    __m256i shifts = bits == 2 ? _mm256_setr_epi64x(0, 0, 2, 2) : _mm256_setr_epi64x(0, 1, 2, 3);
    return bits == 4 ? load_repeated(at, bits) : _mm256_srlv_epi64(load_repeated(at, bits), shifts);
}

INLINE void load_codes(Codes codes[4], const uint8_t *one, const uint8_t *other, int bits) {
    __m256i first = load_plane(one, bits), second = load_plane(other, bits), mask = _mm256_set1_epi8((1 << bits) - 1);
    __m256i low = _mm256_unpacklo_epi8(first, second), high = _mm256_unpackhi_epi8(first, second);
    codes[0] = _mm256_and_si256(low, mask);
    codes[1] = _mm256_and_si256(high, mask);
    codes[2] = _mm256_and_si256(_mm256_srli_epi16(low, 4), mask);
    codes[3] = _mm256_and_si256(_mm256_srli_epi16(high, 4), mask);
}

INLINE Pair load_pair(const int8_t *codes) {
    int16_t both;
    memcpy(&both, codes, sizeof both);
    return _mm256_set1_epi16(both);
}

INLINE Sums splat_sums(int value) { return (Sums)_mm256_set1_epi16((int16_t)value); }
INLINE Sums add_products(Sums sums, Codes codes, Pair pair) {
    sums += (Sums)_mm256_maddubs_epi16(codes, pair);
    PIN(sums);
    return sums;
}

INLINE __m256i interleave(Sums a, Sums b, int half) {
    return half ? _mm256_unpackhi_epi16((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
}
INLINE Floats widen(Sums sums, int half) {
    return _mm256_cvtepi32_ps(_mm256_srai_epi32(interleave(sums, sums, half), 16));
}

// low + 16 * high + extra
INLINE Floats join(Sums low, Sums high, int half, int extra) {
    __m256i joined = _mm256_madd_epi16(interleave(low, high, half), _mm256_set1_epi32(16 << 16 | 1));
    return _mm256_cvtepi32_ps(_mm256_add_epi32(joined, _mm256_set1_epi32(extra)));
}

#include "sweep.h"

END_TARGET
#endif
