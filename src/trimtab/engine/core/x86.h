// What the x86-64 kernels share.
#pragma once

#include <immintrin.h>
#include <math.h>

#include "layout.h"

BEGIN_TARGET("avx2,fma,f16c")

// One input's plane, repeated if it has fewer than 32 bytes.
INLINE __m256i load_repeated(const uint8_t *at, int bits) {
    return bits == 4   ? _mm256_loadu_si256((const __m256i *)at)
           : bits == 2 ? _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)at))
                       : _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)at));
}

// tile.h's `load_quads`, for 8 outputs.
INLINE __m256i zip_quads(const uint8_t *const runs[4], int bits, int output) {
    __m256i pairs[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        __m256i one = load_repeated(runs[2 * i], bits);
        __m256i other = load_repeated(runs[2 * i + 1], bits);
        pairs[i] = output & 16 && bits > 1 ? _mm256_unpackhi_epi8(one, other) : _mm256_unpacklo_epi8(one, other);
    }
    return output & 8 ? _mm256_unpackhi_epi16(pairs[0], pairs[1]) : _mm256_unpacklo_epi16(pairs[0], pairs[1]);
}

END_TARGET
