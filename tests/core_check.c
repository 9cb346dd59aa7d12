// Checks the core with no Python around it, so that it can run under sanitizers and under qemu. Every buffer is
// allocated at its exact size. Prints the fast kernels' name and a hash of their logits.
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "interleaved.h"
#include "stored.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) (void)(start)
#endif

static const Type TYPES[] = {Q4_0,    Q4_1,   Q5_0,  Q5_1,    Q8_0,  Q4_K,   Q5_K,   Q6_K, Q2_K, Q3_K,
                             IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, F16,  BF16, F32};
enum { PLANAR = 8, QUANTIZED = 17, ALL = 20 };  // how many of them
static uint64_t seed = 1, hash;
static void *owned[4096];
static int owned_count;

static uint32_t draw(uint32_t limit) {
    return ((seed = seed * 6364136223846793005u + 1442695040888963407u) >> 33) % limit;
}
static float signed_unit(void) { return draw(2001) / 1000.f - 1; }
static void *own(size_t size) { return owned[owned_count++] = calloc(size, 1); }
static void release(void) {
    while (owned_count) free(owned[--owned_count]);
}

static float *floats(int count, float centre) {
    float *values = own(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = centre + signed_unit() / 2;
    return values;
}

static int weights_of(Type type) { return is_float(type) ? 1 : BLOCK_SIZES[type].weights; }

// Any codebook will do. Its first and last values are the extremes.
static Codebook *make_codebook(Type type) {
    Codebook *codebook = own(sizeof(Codebook));
    int most = coding_of(type).zero - 1;
    for (int i = 0; i < CODEWORDS; i++) {
        codebook->codewords[i] = draw(65536) & (coding_of(type).code_bits == 4 ? 0x7777 : 0xffff);
        codebook->bytes[0][i] = codebook->codewords[i], codebook->bytes[1][i] = codebook->codewords[i] >> 8;
    }
    for (int i = 0; i < 16; i++)
        codebook->values[i] = i == 0 ? -most : i > 7 && i % 2 ? most : (int)draw(2 * most) - most;
    return codebook;
}

// Rows as GGUF stores them. Every code byte is `fill`, or random if that is negative.
static uint8_t *stored_rows(Type type, int count, int inputs, int fill) {
    int weights = weights_of(type), blocks = count * inputs / weights;
    int size = is_float(type) ? float_bytes(type) : stored_bytes(type, weights);
    int scale = type == Q6_K ? 208 : type == Q3_K ? 108 : type == Q2_K ? 80 : 0;
    uint8_t *rows = own(blocks * size);
    for (uint8_t *block = rows; block < rows + blocks * size; block += size) {
        for (int i = 0; i < size; i++) block[i] = fill < 0 ? (int)draw(256) : fill;
        float value = signed_unit() / (is_float(type) ? 8 : weights == 256 ? 20000 : 400);
        uint16_t half = type == BF16 ? to_bits(value) >> 16 : to_half(value);
        if (type == F32) memcpy(block, &value, 4);
        else memcpy(block + scale, &half, 2);
        if (type == Q2_K || format_of(type).has_offsets) memcpy(block + scale + 2, &half, 2);
    }
    return rows;
}

static Panel make_panel(Type type, int inputs, int first, int outputs, int fill) {
    Panel panel = {NULL, type, inputs, first, padded(outputs, STRIP), make_codebook(type)};
    panel.data = own(panel_bytes(&panel));
    pack(&panel, 0, stored_rows(type, outputs, inputs, fill), outputs);
    return panel;
}

static Row make_row(int inputs) {
    return (Row){floats(inputs, 0), own(inputs), own(inputs / BLOCK * sizeof(Block)), own(4 * (inputs + SPARE))};
}

// The extreme codes and inputs are where an int16 sum would overflow.
static void check_multiply(const Kernels *fast, Type type, int fill, int sign) {
    int inputs = weights_of(type) * (1 + draw(weights_of(type) == 256 ? 2 : 10)), count = 1 + draw(16);
    Panel panel = make_panel(type, inputs, 0, 1 + draw(140), fill);
    Row rows[16];
    for (int row = 0; row < count; row++) {
        rows[row] = make_row(inputs);
        for (int i = 0; sign && i < inputs; i++) rows[row].values[i] = sign;
        fast->quantize(rows[row], inputs, 0);
    }
    size_t size = count * panel.width * sizeof(float);
    float *actual = own(size), *expected = own(size), *weights = floats(inputs, 0);
    fast->multiply(&panel, rows, count, actual, panel.width);
    PLAIN.multiply(&panel, rows, count, expected, panel.width);
    assert(!memcmp(actual, expected, size));
    for (int output = 0; output < panel.width; output++) {
        double sum = 0, bound = 0;
        read_weights(&panel, output, weights);
        for (int i = 0; i < inputs; i++) sum += (double)weights[i] * rows[0].values[i], bound += fabs(weights[i]) / 250;
        assert(fabs(actual[output] - sum) <= bound);
    }
    release();
}

// The reference gets a row whose small inputs were zeroed by hand. Under ASan, reading their weights is an error.
static void check_sparse(const Kernels *fast, Type type, float threshold) {
    int inputs = 256 * (1 + draw(2)), outputs = 1 + draw(200);
    uint8_t *stored = stored_rows(type, outputs, inputs, -1);
    Panel panel = {NULL, type, inputs, 0, padded(outputs, STRIP), NULL};
    panel.data = own(panel_bytes(&panel));
    pack(&panel, 0, stored, outputs);
    Row row = make_row(inputs), zeroed = make_row(inputs);
    for (int i = 0; i < inputs; i++) zeroed.values[i] = fabsf(row.values[i]) < threshold ? 0 : row.values[i];
    fast->quantize(row, inputs, threshold), PLAIN.quantize(zeroed, inputs, 0);
    float *actual = floats(panel.width, 0), *expected = floats(panel.width, 0);
    PLAIN.multiply(&panel, &zeroed, 1, expected, 0);
    for (int output = 0; output < outputs; output++)
        assert(fast->multiply_stored(type, stored + output * stored_bytes(type, inputs), row, inputs) ==
               expected[output]);
    Format format = format_of(type);
    for (int i = 0; i < inputs; i++) {
        Strip strip = strip_at(&panel, format, i / format.group, 0);
        if (!zeroed.values[i]) ASAN_POISON_MEMORY_REGION(strip.low + i % format.group * strip.run, strip.run);
    }
    fast->multiply_live(&panel, row, actual);
    assert(!memcmp(actual, expected, panel.width * sizeof(float)));
    release();
}

static Matrix make_matrix(int inputs, int parts, const int outputs[]) {
    Panel *panels = own(parts * sizeof(Panel));
    int first = 0;
    for (int part = 0; part < parts; first += panels[part++].width) {
        Type type = TYPES[draw(draw(2) ? PLANAR : ALL)];
        panels[part] = make_panel(inputs % weights_of(type) ? F16 : type, inputs, first, outputs[part], -1);
    }
    return (Matrix){panels, parts, first, draw(2) ? floats(first, 0) : NULL};
}

static Layer make_layer(const Model *m, bool local) {
    int queries = m->heads * m->head_size, keys = m->kv_heads * m->head_size;
    Expert *experts = own(m->experts * sizeof(Expert));
    for (int i = 0; i < m->experts; i++) {
        experts[i].gate_up = make_matrix(m->hidden, 2, (int[]){m->neurons, m->neurons});
        experts[i].down = make_matrix(m->neurons, 1, &m->hidden);
    }
    Layer layer = {.experts = experts, .local = local};
    layer.attention_norm = layer.mlp_norm = layer.post_attention_norm = layer.post_mlp_norm = floats(m->hidden, 1);
    layer.q_norm = floats(m->norms_heads_apart ? m->head_size : queries, 1);
    layer.k_norm = floats(m->norms_heads_apart ? m->head_size : keys, 1);
    layer.qkv = make_matrix(m->hidden, 3, (int[]){queries, keys, keys});
    layer.out = make_matrix(queries, 1, &m->hidden);
    if (m->experts > 1) layer.router = make_matrix(m->hidden, 1, &m->experts);
    return layer;
}

static float *run(const Model *model, const Kernels *kernels, int threads, const int32_t *tokens, int count, int batch,
                  bool lossy) {
    static const LayerThresholds none[2];
    static const LayerThresholds some[2] = {{{0.5f, 0.1f, 0.5f, 0.01f}, 0}, {{0.5f, 0.1f, 0.5f, 0.01f}, 1.15f}};
    LossyThresholds skipped = lossy ? (LossyThresholds){some, 1, 0.3f} : (LossyThresholds){none, 0, 0};
    Tally *tallies = own(2 * sizeof(Tally));
    float thresholds[BATCH];
    for (int i = 0; i < BATCH; i++) thresholds[i] = lossy ? 0.5f : 0;
    Engine *engine = engine_new(model, kernels, threads, padded(count, STRIP));
    uint8_t *cache = own(cache_bytes(model, padded(count, STRIP)));
    float *states = floats(batch * model->hidden, 0), *logits = own(count * model->head.outputs * sizeof(float));
    for (int at = 0; at < count; at += batch) {
        Token placed[BATCH];
        for (int i = 0; i < least(batch, count - at); i++) placed[i] = (Token){tokens[at + i], at + i, cache};
        forward(engine, placed, least(batch, count - at), &skipped, tallies, states);
        project(engine, states, thresholds, least(batch, count - at), logits + at * model->head.outputs);
    }
    copy_cache(model, padded(count, STRIP), own(cache_bytes(model, padded(count, STRIP))), cache, count);
    engine_free(engine);
    return logits;
}

static void check_model(const Kernels *fast, int hidden, int heads, int head_size, int neurons, int experts, int count,
                        Type cache_type) {
    static const double frequencies[64] = {1, 0.5, 0.1, 0.02, 0.3, 0.004};
    bool odd = heads % 2;
    Model model = {
        .depth = 2,
        .hidden = hidden,
        .heads = heads,
        .kv_heads = odd ? 1 : 2,
        .head_size = head_size,
        .rotated = head_size - 2 * odd,
        .neurons = neurons,
        .experts = experts,
        .active = least(experts, 3),
        .vocabulary = 70,
        .window = 37,
        .epsilon = 1e-5f,
        .embedding_scale = 2,
        .attention_scale = 0.2f,
        .residual_scale = 0.5f,
        .logit_scale = 3,
        .rope_gain = 1.1f,
        .rotates_halves = odd,
        .norms_heads_apart = odd,
        .renormalizes = odd,
        .gelu = odd,
        .cache_type = cache_type,
        .frequencies = frequencies,
        .final_norm = floats(hidden, 1),
    };
    Layer layers[2];
    for (int i = 0; i < 2; i++) layers[i] = make_layer(&model, i);
    model.layers = layers, model.embedding = model.head = make_matrix(hidden, 2, (int[]){STRIP, 70 - STRIP});
    int32_t *tokens = own(count * sizeof(int32_t));
    for (int i = 0; i < count; i++) tokens[i] = draw(70);

    size_t size = count * model.head.outputs;
    for (int lossy = 0; lossy < 2; lossy++) {
        float *logits = run(&model, fast, 3, tokens, count, BATCH, lossy);
        assert(!memcmp(logits, run(&model, fast, 2, tokens, count, 1, lossy), size * sizeof(float)));
        assert(!memcmp(logits, run(&model, &PLAIN, 1, tokens, 5, 2, lossy), 5 * model.head.outputs * sizeof(float)));
        for (size_t i = 0; i < size; i++) assert(isfinite(logits[i])), hash = hash * 31 + to_bits(logits[i]);
    }
    release();
}

static void check_numbers(const Kernels *fast) {
    for (uint32_t half = 0; half < 0x7c00; half++) {
        float value = from_half(half), next = half < 0x7bff ? from_half(half + 1) : 65536;
        assert(value == (half < 0x400 ? ldexpf(half, -24) : ldexpf(0x400 + half % 0x400, half / 0x400 - 25)));
        assert(to_half(-value) == (half | 0x8000) && to_half((value + next) / 2) == half + half % 2);
    }
    for (float x = -50; x < 50; x += 0.37f) {
        float silu, gelu, one = 1;
        fast->activate(&silu, &x, &one, 1, false), fast->activate(&gelu, &x, &one, 1, true);
        assert(fabs(silu * (1 + exp(-x)) / x - 1) < 1e-6);
        assert(fabs(gelu - x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)))) < 1e-5);
    }
}

// Takes the name of the kernels to check.
int main(int count, char **arguments) {
    const Kernels *fast = find_kernels(arguments[1]);
    check_numbers(fast);
    for (int type = 0; type < QUANTIZED; type++)
        for (int fill = 0; fill < 5; fill++)
            for (int sign = -1; sign <= 1; sign++)
                check_multiply(fast, TYPES[type], (int[]){-1, 0, 127, 128, 255}[fill], sign);
    for (int type = 0; type < PLANAR; type++)
        for (int level = 0; level < 6; level++)
            check_sparse(fast, TYPES[type], (float[]){1e-9f, 0.1f, 0.25f, 0.4f, 0.48f, 1}[level]);
    check_model(fast, 256, 4, 64, 256, 1, 64, F16);
    check_model(fast, 96, 5, 40, 50, 5, 70, F16);
    check_model(fast, 96, 7, 40, 50, 5, 70, I8);
    check_model(fast, 33, 8, 6, 32, 3, 320, F16);
    printf("%llx\n", (unsigned long long)hash);
}
