// AVX2 with AVX-VNNI: Alder Lake and later.
#if defined(__x86_64__)
#include "x86.h"

#define VNNI 1
BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "avx2.h"
END_TARGET

const Kernels AVXVNNI = KERNELS(multiply, sweep_live, sweep_stored);
#endif
