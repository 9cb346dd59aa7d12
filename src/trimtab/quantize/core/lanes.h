// Arithmetic on vectors, beyond the engine's.
#pragma once

#include <float.h>

#define LARGEST_HALF 65504.f
#define ROUNDER 0x1.8p23f  // adding it rounds to an integer
#define SIGN INT32_MIN

typedef struct {
    Floats scale, offset;
} Affine;

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats greatest(Floats a, Floats b) { return -least(-a, -b); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & ~SIGN); }
INLINE Floats clamp(Floats x, float low, float high) { return least(greatest(x, splat(low)), splat(high)); }
INLINE Floats nearest_integer(Floats x, float low, float high) { return clamp(x, low, high) + ROUNDER - ROUNDER; }

INLINE Affine choose_affine(Ints mask, Affine yes, Affine no) {
    return (Affine){choose(mask, yes.scale, no.scale), choose(mask, yes.offset, no.offset)};
}

// Returns 1 / x, and 0 where that is not finite.
INLINE Floats safe_inverse(Floats x) {
    Floats inverse = 1 / x;
    return choose(magnitude(inverse) <= FLT_MAX, inverse, splat(0));
}

// Rounds to half precision, by adding a number so large that the 13 lowest bits fall off.
INLINE Floats as_half(Floats x) {
    Floats size = least(magnitude(x), splat(LARGEST_HALF));
    Floats power = (Floats)((Ints)greatest(size, splat(0x1p-14f)) & 0x7F800000);
    Floats large = (Floats)((Ints)power + (13 << 23));
    return (Floats)((Ints)(size + large - large) | ((Ints)x & SIGN));
}

// Returns the sum of factors[i * stride] * vectors[i].
INLINE Floats dot(const float *factors, int stride, const Floats *vectors, int count) {
    Floats even = {0};
    Floats odd = {0};
    int i = 0;
    for (; i + 1 < count; i += 2) {
        even += factors[i * stride] * vectors[i];
        odd += factors[(i + 1) * stride] * vectors[i + 1];
    }
    if (i < count) even += factors[i * stride] * vectors[i];
    return even + odd;
}

INLINE Floats load_lanes(const float *at, size_t lanes) {
    if (lanes == WIDTH) return load(at);
    float padded[WIDTH] = {0};
    memcpy(padded, at, lanes * sizeof(float));
    return load(padded);
}

INLINE void store_lanes(float *at, Floats values, size_t lanes) {
    if (lanes == WIDTH) store(at, values);
    else memcpy(at, &values, lanes * sizeof(float));
}
