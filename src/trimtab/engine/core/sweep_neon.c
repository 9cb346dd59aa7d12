// sweep.h's operations for 64-bit ARM. Two registers stand for the two lanes of an AVX2 one, so the layout is shared.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "layout.h"

typedef struct {
    float32x4_t a, b;
} Floats;
typedef struct {
    int8x16_t first, second;
} Codes, Pair;  // one register for each input
typedef struct {
    int16x8_t a, b;
} Sums;

INLINE Floats splat(float value) { return (Floats){vdupq_n_f32(value), vdupq_n_f32(value)}; }
INLINE Floats load(const float *at) { return (Floats){vld1q_f32(at), vld1q_f32(at + 4)}; }
INLINE Floats load_halves(const uint16_t *at) {
    float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(at));
    return (Floats){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
INLINE void store(float *at, Floats values) { vst1q_f32(at, values.a), vst1q_f32(at + 4, values.b); }
INLINE Floats times(Floats x, Floats y) { return (Floats){vmulq_f32(x.a, y.a), vmulq_f32(x.b, y.b)}; }
INLINE Floats fused(Floats x, Floats y, Floats sum) {
    return (Floats){vfmaq_f32(sum.a, x.a, y.a), vfmaq_f32(sum.b, x.b, y.b)};
}

// One input's codes for one quarter of a strip: eight bytes from each half of the plane.
INLINE int8x16_t load_quarter(const uint8_t *at, int bits, int quarter) {
    int size = 8 * bits, a = quarter % 2 * 8, b = a + 16, nibble = quarter / 2 * 4;
    int8x16_t shifts = vcombine_s8(vdup_n_s8(-nibble - a / size * bits), vdup_n_s8(-nibble - b / size * bits));
    uint8x16_t bytes = vcombine_u8(vld1_u8(at + a % size), vld1_u8(at + b % size));
    return vreinterpretq_s8_u8(vandq_u8(vshlq_u8(bytes, shifts), vdupq_n_u8((1 << bits) - 1)));
}

INLINE void load_codes(Codes codes[4], const uint8_t *one, const uint8_t *other, int bits) {
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; quarter++)
        codes[quarter] = (Codes){load_quarter(one, bits, quarter), load_quarter(other, bits, quarter)};
}

INLINE Pair load_pair(const int8_t *codes) { return (Pair){vld1q_dup_s8(codes), vld1q_dup_s8(codes + 1)}; }
INLINE Sums splat_sums(int value) { return (Sums){vdupq_n_s16((int16_t)value), vdupq_n_s16((int16_t)value)}; }

INLINE Sums add_products(Sums sums, Codes codes, Pair pair) {
    sums.a = vmlal_s8(sums.a, vget_low_s8(codes.first), vget_low_s8(pair.first));
    sums.a = vmlal_s8(sums.a, vget_low_s8(codes.second), vget_low_s8(pair.second));
    sums.b = vmlal_high_s8(vmlal_high_s8(sums.b, codes.first, pair.first), codes.second, pair.second);
    return sums;
}

INLINE int16x4_t half_of(int16x8_t sums, int half) { return half ? vget_high_s16(sums) : vget_low_s16(sums); }
INLINE Floats widen(Sums sums, int half) {
    return (Floats){vcvtq_f32_s32(vmovl_s16(half_of(sums.a, half))), vcvtq_f32_s32(vmovl_s16(half_of(sums.b, half)))};
}

INLINE float32x4_t join_lane(int16x8_t low, int16x8_t high, int half, int extra) {
    return vcvtq_f32_s32(vmlal_n_s16(vaddw_s16(vdupq_n_s32(extra), half_of(low, half)), half_of(high, half), 16));
}

// low + 16 * high + extra
INLINE Floats join(Sums low, Sums high, int half, int extra) {
    return (Floats){join_lane(low.a, high.a, half, extra), join_lane(low.b, high.b, half, extra)};
}

#include "sweep.h"
#endif
