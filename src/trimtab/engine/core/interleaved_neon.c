// interleaved_vector.h's operations for 64-bit ARM.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "interleaved.h"

enum { WIDTH = 4, BIAS = 0 };
typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));

INLINE Floats splat(float value) { return (Floats)vdupq_n_f32(value); }
INLINE Floats fused(Floats a, Floats b, Floats sum) {
    return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats load_halves(const void *at) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at))); }

INLINE Words find_codewords(const uint16_t *codewords, int size, Words pairs) {
    uint16x8_t indices = (uint16x8_t)pairs, found = indices;
    UNROLLED for (int i = 0; i < 8; i++)
        found[i] = codewords[indices[i]];
    return (Words)found;
}

INLINE Words look_up(const int8_t *values, Words codes) {
    return (Words)vqtbl1q_s8(vld1q_s8(values), (uint8x16_t)codes);
}

// A pair of products fits int16, since no input is -128.
INLINE Ints add_dots(Ints sums, Words weights, int32_t quad) {
    int8x16_t bytes = (int8x16_t)weights, inputs = (int8x16_t)vdupq_n_s32(quad);
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(inputs)), vmull_high_s8(bytes, inputs));
    return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
}

#include "interleaved_vector.h"

void multiply_interleaved_neon(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    multiply(panel, rows, count, out, stride);
}
#endif
