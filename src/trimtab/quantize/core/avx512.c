#include "quantizer.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define WIDTH 16
BEGIN_TARGET("avx512f,avx512dq,fma")
#include "../../engine/core/vectors.h"

INLINE Floats least(Floats a, Floats b) { return _mm512_min_ps(a, b); }

#include "kernel.h"
END_TARGET

const Kernel AVX512_KERNEL = run;
#endif
