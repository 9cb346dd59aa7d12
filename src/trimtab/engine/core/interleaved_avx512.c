// interleaved_vector.h's operations for AVX-512 VNNI.
#if defined(__x86_64__)
#include <immintrin.h>

#include "interleaved.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vnni,fma")
#endif

enum { WIDTH = 16, BIAS = 128 };  // `vpdpbusd` takes unsigned weights
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef __m512 Floats;

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats load_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }

// A permute picks among 64 codewords, and then each higher bit of the index among those. That beats a gather.
INLINE Words find_codewords(const uint16_t *codewords, int size, Words pairs) {
    __m512i found[CODEWORDS / 64], indices = (__m512i)pairs;
    int count = size / 64, bits = __builtin_ctz(count);
    UNROLLED for (int i = 0; i < count; i++) {
        const uint16_t *at = codewords + 64 * i;
        found[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(at), indices, _mm512_loadu_si512(at + 32));
    }
    UNROLLED for (int bit = 0; bit < bits; bit++) {
        __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64 << bit));
        count /= 2;
        UNROLLED for (int i = 0; i < count; i++)
            found[i] = _mm512_mask_blend_epi16(odd, found[2 * i], found[2 * i + 1]);
    }
    return (Words)found[0];
}

INLINE Words look_up(const void *values, Words codes) {
    __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128(values)) ^ _mm512_set1_epi8((char)BIAS);
    return (Words)_mm512_shuffle_epi8(table, (__m512i)codes);
}

INLINE Ints add_dots(Ints sums, Words weights, int32_t quad) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(quad));
}

#include "interleaved_vector.h"

void multiply_interleaved_avx512(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    multiply(panel, rows, count, out, stride);
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
