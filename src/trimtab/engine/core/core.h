// What the core's files share.
//
// Every sum runs in one fixed order, and a multiply-add is fused only where the source says so. So a result has the
// same bits for any batch, thread count, panel width and set of kernels. Build with -ffp-contract=off to keep that.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "api.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

enum {
    BLOCK = 32,  // inputs that share a scale
    BAND = 32,   // outputs of a float or interleaved matrix that are stored together
    TILE = 3,    // rows that `weigh` takes at once
    LINE = 64,   // bytes in a cache line
    LANES = 8,   // partial sums in a reduction
    SPARE = 64,  // entries after the end of a list of live inputs, for prefetching to look at
};

// BLOCK inputs as int8. Each neighbouring pair is stored twice, because broadcasting 32 bits is a plain load.
typedef struct {
    int8_t pairs[BLOCK / 2][4];
    float scale;
    int16_t sums[2];  // of each half
} Block;

// One token's inputs to a matrix, in the form that each kernel takes. They are padded with zeros to a whole block.
typedef struct {
    float *values;  // whatever the threshold, so a float matrix such as a router sees them all
    int8_t *codes;  // zero under the threshold
    Block *blocks;  // the codes again
    int32_t *live;  // only under a threshold: where the codes are not zero, and then SPARE times the padded size
} Row;

// Writes out[row * stride + output].
typedef void Multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride);

struct Kernels {
    Multiply *multiply, *multiply_interleaved;  // the first is for planar panels
    // For a planar panel and one row with a list of live inputs. It does not read the others' codes.
    void (*multiply_live)(const Panel *panel, Row row, float *out);
    // The same for one band of floats, [inputs][BAND], and up to TILE rows.
    void (*weigh)(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride);
    // These are in rowwise.h.
    void (*quantize)(Row row, int size, float threshold);
    float (*multiply_stored)(Type type, const uint8_t *weights, Row row, int size);
    void (*normalize)(float *out, const float *values, const float *gains, int size, float epsilon);
    void (*softmax)(float *scores, int size, float scale);
    void (*activate)(float *out, const float *gate, const float *up, int size, bool gelu);
    void (*narrow)(uint16_t *halves, const float *values, int size);
    uint64_t (*read)(const uint64_t *words, size_t count);
};

extern const Kernels AVX512, AVX2, NEON, PLAIN;
Multiply multiply_vnni;
Multiply multiply_interleaved_avx512, multiply_interleaved_avx2, multiply_interleaved_neon, multiply_interleaved_plain;

// One output's weights, as floats.
void read_weights(const Panel *panel, int output, float *weights);

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int padded(int size, int step) { return (size + step - 1) / step * step; }
