// The operations of tile.h and weigh.h for 64-bit ARM. The including file says whether it has the dot product.
#pragma once

#include <arm_neon.h>

#include "layout.h"

enum {
    WIDTH = 4,
    ROWS = SDOT ? 3 : 2,
    COLUMNS = 4,
    WEIGHED = 3,
    FEW = SDOT ? 2 : 3,
    SWEEP_LEAD = 256,
    WIDE_SUMS = SDOT,
    UNSIGNED_BYTES = 0
};
#include "vectors.h"

INLINE Floats fused(Floats a, Floats b, Floats sum) {
    return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats load_halves(const void *at) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at))); }
INLINE Floats round_to_halves(Floats values) { return (Floats)vcvt_f32_f16(vcvt_f16_f32((float32x4_t)values)); }
INLINE Floats load_bfloats(const void *at) { return (Floats)vshll_n_u16(vld1_u16(at), 16); }
INLINE Floats load_bytes(const void *at) {
    int32_t four;
    memcpy(&four, at, sizeof four);
    return to_floats((Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}

INLINE Words load_quads(const uint8_t *const runs[4], int bits, int output) {
    int byte = byte_of(output) % (8 * bits);
    uint16x8_t pairs[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        uint8x8_t one = vld1_u8(runs[2 * i] + byte / 8 * 8), other = vld1_u8(runs[2 * i + 1] + byte / 8 * 8);
        pairs[i] = (uint16x8_t)vzip1q_u8(vcombine_u8(one, vdup_n_u8(0)), vcombine_u8(other, vdup_n_u8(0)));
    }
    return (Words)(byte % 8 ? vzip2q_u16(pairs[0], pairs[1]) : vzip1q_u16(pairs[0], pairs[1]));
}

INLINE Words fetch_codewords(const uint16_t *codewords, const uint16_t *indices) {
    uint16x8_t found = {0};
    UNROLLED for (int i = 0; i < 8; i++)
        found[i] = codewords[indices[i]];
    return (Words)found;
}

INLINE Words look_up(const int8_t *values, Words nibbles) {
    return (Words)vqtbl1q_s8(vld1q_s8(values), (uint8x16_t)(nibbles & 0x0f0f0f0f));
}

#if SDOT
typedef Ints Partial;
INLINE Partial begin(Ints sums, int32_t start, int32_t more) { return sums; }
INLINE Ints end(Ints sums, Partial partial) { return partial; }
INLINE Partial add_products(Partial partial, Words weights, int32_t quad, bool is_signed) {
    // Older compilers have no intrinsic for it unless the whole build may use it.
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(weights), "w"(vdupq_n_s32(quad)));
    return partial;
}
#else
typedef struct {
    int16x8_t low, high;
} Partial;
INLINE Partial begin(Ints sums, int32_t start, int32_t more) {
    uint16x4_t halves = vadd_u16(vreinterpret_u16_s32(vdup_n_s32(start)), vreinterpret_u16_s32(vdup_n_s32(more)));
    int16x8_t spread = (int16x8_t)vmovl_u16(halves);
    return (Partial){spread, spread};
}
INLINE Ints end(Ints sums, Partial partial) {
    return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(partial.low, partial.high));
}
INLINE Partial add_products(Partial partial, Words weights, int32_t quad, bool is_signed) {
    int8x16_t bytes = (int8x16_t)weights, inputs = (int8x16_t)vdupq_n_s32(quad);
    return (Partial){vmlal_s8(partial.low, vget_low_s8(bytes), vget_low_s8(inputs)),
                     vmlal_high_s8(partial.high, bytes, inputs)};
}
#endif

#include "codewords.h"
#include "rowwise.h"
#include "tile.h"
#include "weigh.h"
