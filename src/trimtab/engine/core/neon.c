// Any 64-bit ARM.
#if defined(__aarch64__)
#define SDOT 0
#include "neon.h"

const Kernels NEON = KERNELS(multiply, sweep_live, sweep_stored);
#endif
