// AVX-512 without VNNI: Skylake's servers.
#if defined(__x86_64__)
#include "x86.h"

#define VNNI 0
#define VBMI 0
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")
#include "avx512.h"
END_TARGET

const Kernels AVX512BW = KERNELS(multiply, sweep_live, sweep_stored);
#endif
