// AVX-512 with VNNI and VBMI: Ice Lake, Zen 4 and later.
#if defined(__x86_64__)
#include "x86.h"

#define VNNI 1
#define VBMI 1
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni,avx512vbmi")
#include "avx512.h"
END_TARGET

const Kernels AVX512 = KERNELS(multiply, sweep_live, sweep_stored);
#endif
