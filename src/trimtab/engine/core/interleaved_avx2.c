// interleaved_vector.h's operations for AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "interleaved.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

enum { WIDTH = 8, BIAS = 0 };
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef __m256 Floats;

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats load_halves(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }

// A gather takes 32 bits, so it reads two bytes past its codeword, which `Codebook` has room for.
INLINE Words find_codewords(const uint16_t *codewords, int size, Words pairs) {
    Words low = (Words)_mm256_i32gather_epi32((const void *)codewords, (__m256i)(pairs & 0xffff), 2);
    Words high = (Words)_mm256_i32gather_epi32((const void *)codewords, (__m256i)(pairs >> 16), 2);
    return (low & 0xffff) | high << 16;
}

INLINE Words look_up(const void *values, Words codes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(values)), (__m256i)codes);
}

// The weights' signs move to the inputs, so that no pair of products saturates.
INLINE Ints add_dots(Ints sums, Words weights, int32_t quad) {
    __m256i inputs = _mm256_sign_epi8(_mm256_set1_epi32(quad), (__m256i)weights);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), inputs);
    sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__("" : "+x"(sums));  // or GCC regroups a chain of these into a tree, and runs out of registers
    return sums;
}

#include "interleaved_vector.h"

void multiply_interleaved_avx2(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    multiply(panel, rows, count, out, stride);
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
