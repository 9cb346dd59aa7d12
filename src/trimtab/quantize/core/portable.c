// The kernel for any CPU, which the compiler turns into NEON or SSE, and the choice among kernels.
#include "quantizer.h"

#define WIDTH 4
#include "../../engine/core/vectors.h"

INLINE Floats least(Floats a, Floats b) {
    Ints is_less = a < b;
    return (Floats)((is_less & (Ints)a) | (~is_less & (Ints)b));
}

#include "kernel.h"

Kernel find_kernel(const char *name) {
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(name, "avx512") && avx2 && __builtin_cpu_supports("avx512dq")) return AVX512_KERNEL;
    if (!strcmp(name, "avx2") && avx2) return AVX2_KERNEL;
#endif
    return strcmp(name, "portable") ? NULL : run;
}
