// AVX-512 with VNNI: Cascade Lake.
#if defined(__x86_64__)
#include "x86.h"

#define VNNI 1
#define VBMI 0
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")
#include "avx512.h"
END_TARGET

const Kernels AVX512VNNI = KERNELS(multiply, sweep_live, sweep_stored);
#endif
