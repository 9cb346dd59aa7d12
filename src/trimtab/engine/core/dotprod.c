// 64-bit ARM with the dot product: Apple's chips, Graviton 2, Cortex-A76 and later.
#if defined(__aarch64__)
#include <arm_neon.h>
#include <math.h>

#include "layout.h"

#define SDOT 1
#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "neon.h"
END_TARGET

const Kernels DOTPROD = KERNELS(multiply, sweep_live, sweep_stored);
#endif
