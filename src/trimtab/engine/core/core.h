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
#include "compiler.h"

// Keeps a vector in a register. Otherwise the compiler loads it again for each use, or regroups a chain of sums into a
// tree and runs out of registers.
#if defined(EMULATED)
#define PIN(vector) (void)(vector)
#elif defined(__x86_64__)
#define PIN(vector) __asm__("" : "+v"(vector))
#else
#define PIN(vector) __asm__("" : "+w"(vector))
#endif

enum {
    BLOCK = 32,  // inputs that share a scale
    BAND = 32,   // outputs of a float or interleaved matrix that are stored together
    TILE = 6,    // queries that attend together
    LINE = 64,   // bytes in a cache line
    LANES = 8,   // partial sums in a reduction
    SPARE = 64,  // entries after the end of a list of live inputs, for prefetching to look at
};

// A dot product of bytes takes four inputs at once: a quad. It is two neighbours and the two that are 8 further on,
// because that is how a lattice's codewords come out of their table.
INLINE unsigned input_of(unsigned quad, unsigned byte) {
    return quad / 4 * 16 + quad % 4 * 2 + byte / 2 * 8 + byte % 2;
}

// What is added to the IQ2 types' weights, to make them unsigned.
enum { IQ2_BIAS = 64 };
enum { IQ2_LARGEST = 43 };  // of their magnitudes

// BLOCK inputs as int8.
typedef struct {
    int8_t quads[BLOCK / 4][4];
    float scale;
    int16_t sums[2];               // of each half
    int16_t unbias[BLOCK / 8][2];  // for every two quads: -IQ2_BIAS times the sum of their first pairs, and of the last
} Block;

// One token's inputs to a matrix, in the form that each kernel takes. There is room for a whole last block.
typedef struct {
    float *values;  // whatever the threshold, so a float matrix such as a router sees them all
    int8_t *codes;  // zero under the threshold
    Block *blocks;  // the codes again
    int32_t *live;  // only under a threshold: where the codes are not zero, and then SPARE times the padded size
} Row;

// Writes out[row * stride + output].
typedef void Multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride);

struct Kernels {
    Multiply *multiply;  // for a quantized panel
    // For a planar panel and one row with a list of live inputs. It does not read the others' codes.
    void (*multiply_live)(const Panel *panel, Row row, float *out);
    // One output, from its planar weights as GGUF stores them. It has the bits that its panel gives.
    float (*multiply_stored)(Type type, const uint8_t *weights, Row row, int size);
    // `multiply` for one band of floats, [inputs][BAND].
    void (*weigh)(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride);
    // These are in rowwise.h.
    void (*quantize)(Row row, int size, float threshold);
    void (*normalize)(float *out, const float *values, const float *gains, int size, float epsilon);
    void (*softmax)(float *scores, int size, float scale);
    void (*activate)(float *out, const float *gate, const float *up, int size, Activation activation);
    void (*decay_and_add)(float *band, float decay, const float *keys, const float *values, int size);
    void (*narrow)(uint16_t *halves, const float *values, int size);
    uint64_t (*read)(const uint64_t *words, size_t count);
};

extern const Kernels AVX512, AVX512VNNI, AVX512BW, AVXVNNI, AVX2, DOTPROD, NEON, PLAIN;

// sweep.h's kernels, which all of an architecture's sets share.
void sweep(const Panel *panel, const Row *rows, int count, float *out, size_t stride, size_t lead);
void sweep_live(const Panel *panel, Row row, float *out);
float sweep_stored(Type type, const uint8_t *weights, Row row, int size);

// One output's weights, as floats.
void read_weights(const Panel *panel, int output, float *weights);
void read_output(const Matrix *matrix, int output, float *weights);

// The hardware's prefetcher alone reaches half the bandwidth. So for each byte that a kernel reads, it asks for one at
// `ahead`, which runs straight through the panel. It is an integer because it runs past the end.
INLINE uintptr_t look_ahead(uintptr_t ahead, size_t bytes) {
    UNROLLED for (size_t at = 0; at < bytes; at += LINE)
        __builtin_prefetch((const void *)(ahead + at));
    return ahead + bytes;
}

// The same for a kernel that is unrolled, where that many prefetch instructions are slower than a loop.
INLINE uintptr_t look_ahead_in_loop(uintptr_t ahead, size_t bytes) {
    ROLLED for (size_t at = 0; at < bytes; at += LINE)
        __builtin_prefetch((const void *)(ahead + at));
    return ahead + bytes;
}

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int padded(int size, int step) { return (size + step - 1) / step * step; }
