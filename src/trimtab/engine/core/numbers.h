// Floats as bits, as half precision and as int8, in a form that any compiler can vectorize.
#pragma once

#include "core.h"

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_half(uint16_t half) {
    uint32_t size = half & 0x7fffu, sign = (uint32_t)(half & 0x8000u) << 16;
    float value =
        size < 0x400u ? (float)size * 0x1p-24f : from_bits((size << 13) + ((size < 0x7c00u ? 112u : 224u) << 23));
    return from_bits(to_bits(value) | sign);
}

// To the nearest, with ties to even.
INLINE uint16_t to_half(float value) {
    uint32_t size = to_bits(value) & 0x7fffffffu;
    uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);  // 0.5's last place is a half's smallest step
    uint32_t normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
    uint32_t beyond = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
    uint32_t half = size < to_bits(0x1p-14f) ? subnormal : size < to_bits(0x1p16f) ? normal : beyond;
    return (uint16_t)(half | (to_bits(value) >> 16 & 0x8000u));
}

#define ROUNDER 0x1.8p23f  // adding it rounds to an integer, which is then in the low bits

// The largest magnitude. They are compared as bits, so that a NaN wins and is not lost.
INLINE float largest_of(const float *values, int size) {
    uint32_t largest = 0;
    for (int i = 0; i < size; i++) {
        uint32_t magnitude = to_bits(values[i]) & 0x7fffffffu;
        largest = magnitude > largest ? magnitude : largest;
    }
    return from_bits(largest);
}

// In 127ths of the largest.
INLINE int8_t to_code(float value, float largest) {
    return (int8_t)to_bits(value * (largest > 1e-30f ? 127 / largest : 0) + ROUNDER);
}

INLINE float half_at(const uint8_t *bytes) { return from_half((uint16_t)(bytes[0] | bytes[1] << 8)); }

INLINE float float_at(Type type, const void *values, size_t index) {
    if (type == F32) return ((const float *)values)[index];
    if (type == I8) return ((const int8_t *)values)[index];
    uint16_t bits = ((const uint16_t *)values)[index];
    return type == F16 ? from_half(bits) : from_bits((uint32_t)bits << 16);
}
