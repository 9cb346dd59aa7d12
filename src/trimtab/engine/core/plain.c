// The reference kernels, which any CPU runs. The fast ones must give the same bits.
#include "layout.h"
#include "rowwise.h"

static float dot(const Panel *panel, int output, const Block *blocks) {
    Format format = format_of(panel->type);
    int place = output % STRIP;
    float result = 0;
    for (int first = 0; first < panel->inputs; first += format.group) {
        Strip strip = strip_at(panel, format, first / format.group, output - place);
        const Block *block = blocks + first / BLOCK;
        int products = 0, inputs = 0;
        for (int i = 0; i < format.group; i++) {
            int input = block->pairs[(first + i) % BLOCK / 2][i % 2];
            products += input * (code_at(strip, format, i, place) - format.zero);
            inputs += input;
        }
        result = fmaf(products, from_half(strip.scales[place]) * block->scale, result);
        if (format.has_offsets) result = fmaf(from_half(strip.offsets[place]), inputs * block->scale, result);
    }
    return result;
}

static void multiply(const Panel *panel, const Row *rows, int count, float *out, size_t stride) {
    for (int output = 0; output < panel->width; output++)
        for (int row = 0; row < count; row++) out[row * stride + output] = dot(panel, output, rows[row].blocks);
}

static void multiply_live(const Panel *panel, Row row, float *out) { multiply(panel, &row, 1, out, 0); }

static void weigh(Type type, const void *band, int inputs, const Row *rows, int count, float *out, size_t stride) {
    for (int row = 0; row < count; row++) {
        for (int output = 0; output < BAND; output++) {
            float sum = 0;
            for (size_t input = 0; input < (size_t)inputs; input++)
                sum = fmaf(float_at(type, band, input * BAND + output), rows[row].values[input], sum);
            out[row * stride + output] = sum;
        }
    }
}

const Kernels PLAIN = KERNELS(multiply, multiply_interleaved_plain);

const Kernels *find_kernels(const char *name) {
#if defined(__x86_64__)
    // Every CPU with VNNI has the other parts of AVX-512 that are used.
    if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512vnni")) return &AVX512;
    // Every CPU with these two has F16C as well.
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &AVX2;
#elif defined(__aarch64__)
    if (!strcmp(name, "neon")) return &NEON;
#endif
    return strcmp(name, "plain") ? NULL : &PLAIN;
}

uint64_t read_memory(const Kernels *kernels, const uint64_t *words, size_t count) {
    return kernels->read(words, count);
}
