// The sizes of GGUF's quantized blocks, and which of the two layouts each type gets in a panel.
#pragma once

#include "numbers.h"

typedef struct {
    int weights, bytes;
} BlockSize;

static const BlockSize BLOCK_SIZES[] = {
    [Q4_0] = {32, 18},    [Q4_1] = {32, 20},     [Q5_0] = {32, 22},     [Q5_1] = {32, 24},    [Q8_0] = {32, 34},
    [Q2_K] = {256, 84},   [Q3_K] = {256, 110},   [Q4_K] = {256, 144},   [Q5_K] = {256, 176},  [Q6_K] = {256, 210},
    [IQ4_NL] = {32, 18},  [IQ4_XS] = {256, 136}, [IQ2_XXS] = {256, 66}, [IQ2_XS] = {256, 74}, [IQ2_S] = {256, 82},
    [IQ3_S] = {256, 110}, [IQ3_XXS] = {256, 98}, [MXFP4] = {32, 17},
};

INLINE Type stored_type(Type type) { return type & ~(EXPANDED | COMPACT); }
INLINE BlockSize block_of(Type type) { return BLOCK_SIZES[stored_type(type)]; }

// Of a row's whole blocks before this input.
INLINE size_t stored_bytes(Type type, size_t inputs) { return inputs / block_of(type).weights * block_of(type).bytes; }

INLINE bool is_float(Type type) { return type == F32 || type == F16 || type == BF16; }
INLINE size_t float_bytes(Type type) { return type == F32 ? 4 : type == I8 ? 1 : 2; }

// These have interleaved.h's layout, and the other quantized types have layout.h's planes.
INLINE bool is_interleaved(Type type) {
    if (type != stored_type(type)) return true;
    return type == Q2_K || type == Q3_K || (type >= IQ2_XXS && type <= IQ4_XS) || type == MXFP4;
}
