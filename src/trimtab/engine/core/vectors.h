// Vectors of WIDTH lanes, and the operations on them that need no CPU's own instructions.
#pragma once

typedef uint32_t Words __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef float Floats __attribute__((vector_size(4 * WIDTH)));

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE void store(float *at, Floats values) { memcpy(at, &values, sizeof values); }
INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
INLINE Floats load(const float *at) {
    Floats values;
    memcpy(&values, at, sizeof values);
    return values;
}
