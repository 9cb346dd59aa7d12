#include "quantizer.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define WIDTH 8
BEGIN_TARGET("avx2,fma")
#include "../../engine/core/vectors.h"

INLINE Floats least(Floats a, Floats b) { return _mm256_min_ps(a, b); }

#include "kernel.h"
END_TARGET

const Kernel AVX2_KERNEL = run;
#endif
