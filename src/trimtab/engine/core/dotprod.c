// 64-bit ARM with the dot product: Apple's chips, Graviton 2, Cortex-A76 and later.
#if defined(__aarch64__)
#define SDOT 1
#include "neon.h"

const Kernels DOTPROD = KERNELS(multiply, sweep_live, sweep_stored);
#endif
