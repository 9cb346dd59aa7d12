// What every set of kernels starts from.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "../../engine/core/compiler.h"
#include "api.h"

extern const Kernel AVX512_KERNEL, AVX2_KERNEL;
