// AVX2: Haswell, and Zen 1 to 3.
#if defined(__x86_64__)
#include "x86.h"

#define VNNI 0
BEGIN_TARGET("avx2,fma,f16c")
#include "avx2.h"
END_TARGET

const Kernels AVX2 = KERNELS(multiply, sweep_live, sweep_stored);
#endif
