// The product of a planar panel with several rows, for AVX-512 VNNI. With fewer, the set uses avx2.c's kernels.
//
// Codes are unpacked once into bytes, four inputs to each 32-bit lane, so that one `vpdpbusd` does 64 multiply-adds.
// A group's integer sums are exact, and are scaled in plain.c's order, so the results have the same bits.
#if defined(__x86_64__)
#include <immintrin.h>

#include "layout.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vnni,fma")
#endif

enum {
    VECTORS = STRIP / 16,  // vector v holds a strip's outputs 8v to 8v + 7, and the same 32 further on
    DEPTH = 8,             // groups that are unpacked at once, which fit the first-level cache
    ROWS = 3,              // rows whose sums fit the registers
};

// One group of one strip, unpacked.
typedef struct {
    __m512i codes[BLOCK / 4][VECTORS];
    __m512 scales[VECTORS], offsets[VECTORS];
} Tile;

INLINE __m512 load_halves(const uint16_t *at) {
    return _mm512_cvtph_ps(_mm256_loadu2_m128i((const __m128i *)(at + 32), (const __m128i *)at));
}

// One input's 64 codes as bytes: those of the low nibbles, then those of the high ones.
INLINE __m512i load_codes(Format format, Strip strip, int input) {
    const void *low_run = strip.low + input * strip.run, *high_run = strip.high + input * strip.run;
    __m512i low = _mm512_broadcast_i64x4(_mm256_loadu_si256(low_run));
    low = _mm512_srlv_epi64(low, _mm512_setr_epi64(0, 0, 0, 0, 4, 4, 4, 4)) & _mm512_set1_epi8(15);
    int bits = format.high_bits;
    if (!bits) return low;
    __m512i high = bits == 4   ? _mm512_broadcast_i64x4(_mm256_loadu_si256(high_run))
                   : bits == 2 ? _mm512_broadcast_i32x4(_mm_loadu_si128(high_run))
                               : _mm512_broadcastq_epi64(_mm_loadl_epi64(high_run));
    // Each word turns until its piece of the plane is at bit 4 of every byte.
    __m512i turns = bits == 4   ? _mm512_setr_epi64(60, 60, 60, 60, 0, 0, 0, 0)
                    : bits == 2 ? _mm512_setr_epi64(60, 60, 62, 62, 0, 0, 2, 2)
                                : _mm512_setr_epi64(60, 61, 62, 63, 0, 1, 2, 3);
    return low | (_mm512_rorv_epi64(high, turns) & _mm512_set1_epi8((char)(((1 << bits) - 1) << 4)));
}

INLINE void unpack(Format format, Strip strip, Tile *tile) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        tile->scales[v] = load_halves(strip.scales + 8 * v);
        if (format.has_offsets) tile->offsets[v] = load_halves(strip.offsets + 8 * v);
    }
    for (int quad = 0; quad < format.group / 4; quad++) {
        __m512i in[4], *codes = tile->codes[quad];
        UNROLLED for (int i = 0; i < 4; i++)
            in[i] = load_codes(format, strip, 4 * quad + i);
        __m512i a = _mm512_unpacklo_epi8(in[0], in[1]), b = _mm512_unpacklo_epi8(in[2], in[3]);
        __m512i c = _mm512_unpackhi_epi8(in[0], in[1]), d = _mm512_unpackhi_epi8(in[2], in[3]);
        codes[0] = _mm512_unpacklo_epi16(a, b), codes[1] = _mm512_unpackhi_epi16(a, b);
        codes[2] = _mm512_unpacklo_epi16(c, d), codes[3] = _mm512_unpackhi_epi16(c, d);
    }
}

// Adds one group's products to the results of `count` rows.
INLINE void apply(Format format, const Tile *tile, int first, const Row *rows, int count, __m512 results[][VECTORS]) {
    __m512i sums[ROWS][VECTORS];
    int input_sums[ROWS];
    UNROLLED for (int row = 0; row < count; row++) {
        const int16_t *halves = rows[row].blocks[first / BLOCK].sums;
        input_sums[row] = format.group == BLOCK ? halves[0] + halves[1] : halves[first / 16 % 2];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[row][v] = _mm512_set1_epi32(-format.zero * input_sums[row]);
    }
    UNROLLED for (int quad = 0; quad < format.group / 4; quad++) {
        UNROLLED for (int row = 0; row < count; row++) {
            int32_t inputs;
            memcpy(&inputs, rows[row].codes + first + 4 * quad, sizeof inputs);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] = _mm512_dpbusd_epi32(sums[row][v], tile->codes[quad][v], _mm512_set1_epi32(inputs));
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        float scale = rows[row].blocks[first / BLOCK].scale;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            __m512 *result = &results[row][v];
            *result = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[row][v]), tile->scales[v] * scale, *result);
            if (format.has_offsets)
                *result = _mm512_fmadd_ps(tile->offsets[v], _mm512_set1_ps(input_sums[row] * scale), *result);
        }
    }
}

INLINE void apply_all(Format format, const Tile *tiles, int group, int depth, const Row *rows, int count, float *out,
                      size_t stride) {
    __m512 results[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < count * VECTORS; i++) {
        const float *at = out + i / VECTORS * stride + i % VECTORS * 8;
        results[i / VECTORS][i % VECTORS] =
            group ? _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(at)), _mm256_loadu_ps(at + 32), 1)
                  : _mm512_setzero_ps();
    }
    for (int d = 0; d < depth; d++) apply(format, tiles + d, (group + d) * format.group, rows, count, results);
    UNROLLED for (int i = 0; i < count * VECTORS; i++) {
        float *at = out + i / VECTORS * stride + i % VECTORS * 8;
        _mm256_storeu_ps(at, _mm512_castps512_ps256(results[i / VECTORS][i % VECTORS]));
        _mm256_storeu_ps(at + 32, _mm512_extractf32x8_ps(results[i / VECTORS][i % VECTORS], 1));
    }
}

INLINE void multiply_as(Type type, Panel panel, const Row *rows, int count, float *out, size_t stride) {
    Format format = format_of(type);
    int groups = panel.inputs / format.group, step = count > 4 * ROWS ? DEPTH : 2;
    uintptr_t ahead = (uintptr_t)panel.data + step * group_bytes(format, panel.width);  // it runs past the end
    for (int group = 0; group < groups; group += step) {
        int depth = least(step, groups - group);
        for (int first = 0; first < panel.width; first += STRIP) {
            Tile tiles[DEPTH];
            for (int d = 0; d < depth; d++) {
                for (size_t at = 0; at < group_bytes(format, STRIP); at += LINE, ahead += LINE)
                    __builtin_prefetch((const void *)ahead, 0, 2);
                unpack(format, strip_at(&panel, format, group + d, first), tiles + d);
            }
            for (int row = 0; row < count; row += ROWS) {
                float *at = out + row * stride + first;
                if (row + 1 == count) apply_all(format, tiles, group, depth, rows + row, 1, at, stride);
                else if (row + 2 == count) apply_all(format, tiles, group, depth, rows + row, 2, at, stride);
                else apply_all(format, tiles, group, depth, rows + row, ROWS, at, stride);
            }
        }
    }
}

void multiply_vnni(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    if (count < ROWS) AVX2.multiply(panel, rows, count, out, stride);  // reading the weights is what takes the time
    else FOR_FORMATS(panel->type, multiply_as, *panel, rows, count, out, stride);
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
