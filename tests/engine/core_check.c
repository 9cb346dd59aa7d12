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

static const Type TYPES[] = {Q4_0,   Q4_1,  Q5_0,    Q5_1,  Q8_0,   Q4_K,   Q5_K,  Q6_K, Q2_K, Q3_K, IQ2_XXS,
                             IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, MXFP4, F16,  BF16, F32};
enum { PLANAR = 8, QUANTIZED = 18, ALL = 21 };  // how many of them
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

static int weights_of(Type type) { return is_float(type) ? 1 : block_of(type).weights; }

// Any codebook will do. Its first and last values are the extremes.
static Codebook *make_codebook(Type type) {
    Codebook *codebook = own(sizeof(Codebook));
    int most = coding_of(type).zero == IQ2_BIAS ? IQ2_LARGEST : coding_of(type).zero - 1;
    for (int i = 0; i < CODEWORDS; i++) {
        codebook->codewords[i] = draw(65536) & (coding_of(type).code_bits == 3 ? 0x7777 : 0xffff);
        codebook->bytes[0][i] = codebook->codewords[i], codebook->bytes[1][i] = codebook->codewords[i] >> 8;
    }
    for (int i = 0; i < 16; i++)
        codebook->values[i] = i == 0 ? -most : i > 7 && i % 2 ? most : (int)draw(2 * most) - most;
    for (int i = 0; coding_of(type).code_bits == 2 && i < 16; i++)
        if (i & 4) codebook->values[i] = codebook->values[i - 4];  // that bit is another weight's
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
        else if (type == MXFP4) *block = draw(16) ? 117 + draw(4) : draw(3);
        else memcpy(block + scale, &half, 2);
        if (type == Q2_K || format_of(type).has_offsets) memcpy(block + scale + 2, &half, 2);
    }
    return rows;
}

static Type other_layout(Type type) {
    if (type == Q4_K || type == Q5_K || type == Q6_K) return type + COMPACT;
    return coding_of(type).is_lattice ? type + EXPANDED : type;
}

static Panel make_panel(Type type, int inputs, int first, int outputs, int fill) {
    Panel panel = {NULL, type, inputs, first, padded(outputs, STRIP), make_codebook(stored_type(type))};
    panel.data = own(panel_bytes(&panel));
    pack(&panel, 0, stored_rows(stored_type(type), outputs, inputs, fill), outputs);
    return panel;
}

static Row make_row(int inputs) {
    return (Row){floats(inputs, 0), own(inputs), own(inputs / BLOCK * sizeof(Block)), own(4 * (inputs + SPARE))};
}

// Every codeword's sum is the most that fits an int16, but for one in one row, which is just too much.
static void check_long_runs(const Kernels *fast, Type type, int sign) {
    enum { COUNT = 12, INPUTS = 2 * SPAN };
    Panel panel = make_panel(type, INPUTS, 0, STRIP, -1);
    memset(((Codebook *)panel.codebook)->values, sign * IQ2_LARGEST, 16);
    Row rows[COUNT];
    int heavy = draw(COUNT);
    for (int row = 0; row < COUNT; row++) {
        rows[row] = make_row(INPUTS);
        for (int i = 0; i < INPUTS; i++) rows[row].values[i] = i % 8 < 6 ? 127 : 0;
        if (row == heavy) rows[row].values[8 * draw(INPUTS / 8) + 7] = 1;
        fast->quantize(rows[row], INPUTS, 0);
    }
    float actual[COUNT * STRIP], expected[COUNT * STRIP];
    fast->multiply(&panel, rows, COUNT, actual, STRIP);
    PLAIN.multiply(&panel, rows, COUNT, expected, STRIP);
    assert(!memcmp(actual, expected, sizeof actual));
    release();
}

// The extreme codes and inputs are where an int16 sum would overflow.
static void check_multiply(const Kernels *fast, Type type, int fill, int sign) {
    int inputs = weights_of(type) * (1 + draw(weights_of(type) == 256 ? 2 : 10)), count = 1 + draw(16);
    int outputs = 1 + draw(140);
    uint64_t before = seed;
    Panel panel = make_panel(type, inputs, 0, outputs, fill);
    seed = before;
    Panel other = make_panel(other_layout(type), inputs, 0, outputs, fill);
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
    if (other.type != type) {
        fast->multiply(&other, rows, count, actual, panel.width);
        assert(!memcmp(actual, expected, size));
        fast->multiply(&other, rows, 1, actual, panel.width);
        assert(!memcmp(actual, expected, size));
        PLAIN.multiply(&other, rows, 1, actual, panel.width);
        assert(!memcmp(actual, expected, size));
    }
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
        if (!zeroed.values[i]) ASAN_POISON_MEMORY_REGION(strip.low + run_offset(strip, i % format.group), strip.run);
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

static Matrix make_linear(int inputs, int outputs) { return make_matrix(inputs, 1, &outputs); }

static Mlp make_mlp(int hidden, int neurons, int count) {
    Expert *experts = own(count * sizeof(Expert));
    for (int i = 0; i < count; i++) {
        experts[i].gate_up = make_matrix(hidden, 2, (int[]){neurons, neurons});
        experts[i].down = make_linear(neurons, hidden);
    }
    Mlp mlp = {count, least(count, 3), neurons, experts, floats(hidden, 1), .router_scale = 1, .scale = 1};
    if (count > 1) mlp.router = make_linear(hidden, count);
    return mlp;
}

// The layer has its sizes, and gets its weights.
static void add_mixer(const Model *model, Layer *layer, int index) {
    Attention *attention = &layer->attention;
    Recurrence *net = &layer->recurrence;
    int hidden = model->hidden, attended = hidden;
    if (layer->mixer == ATTENTION) {
        int keys = attention->kv_heads * attention->head_size;
        int parts = attention->source != index ? 1 : attention->keys_are_values ? 2 : 3;
        attended = attention->heads * attention->head_size;
        attention->q_norm = floats(model->norms_heads_apart ? attention->head_size : attended, 1);
        attention->k_norm = floats(model->norms_heads_apart ? attention->head_size : keys, 1);
        layer->qkv = make_matrix(hidden, parts, (int[]){attended * (1 + attention->gated), keys, keys});
    } else if (layer->mixer == SHORT_CONV) {
        net->channels = hidden;
        layer->qkv = make_matrix(hidden, 3, (int[]){hidden, hidden, hidden});
    } else {
        attended = net->heads * net->head_size, net->channels = attended + 2 * net->key_heads * net->head_size;
        net->decay_rates = floats(net->heads, -0.6f), net->step_biases = floats(net->heads, 0);
        net->norm = floats(net->head_size, 1);
        layer->qkv = make_matrix(hidden, 4, (int[]){net->channels, net->heads, net->heads, attended});
    }
    if (net->taps) net->conv = floats(net->taps * net->channels, 0);
    layer->out = make_linear(attended, hidden);
    layer->attention_norm = layer->post_attention_norm = layer->post_mlp_norm = floats(hidden, 1);
}

enum { VOCABULARY = 70, DEEPEST = 5 };

static Model make_model(int hidden, int rotated, Type cache_type) {
    static const double frequencies[64] = {1, 0.5, 0.1, 0.02, 0.3, 0.004};
    Matrix table = make_matrix(hidden, 2, (int[]){STRIP, VOCABULARY - STRIP});
    return (Model){
        .hidden = hidden,
        .vocabulary = VOCABULARY,
        .epsilon = 1e-5f,
        .embedding_scale = 2,
        .residual_scale = 0.5f,
        .logit_scale = 3,
        .cache_type = cache_type,
        .ropes = {{rotated / 2, 1.1f, frequencies}, {rotated / 4, 1, frequencies + 1}},
        .final_norm = floats(hidden, 1),
        .embedding = table,
        .head = table,
    };
}

typedef struct {
    const Kernels *kernels;
    int threads, batch;
    int drafted;  // wrong tokens that follow each batch and are then rewound. Half as many right ones stay unsettled
} Plan;

static float *run(const Model *model, Plan plan, const int32_t *ids, int count, bool lossy) {
    LayerThresholds layers[DEEPEST] = {0};
    for (int i = 0; lossy && i < model->depth; i++) layers[i] = (LayerThresholds){{0.5f, 0.1f, 0.5f, 0.01f}, 1.15f};
    LossyThresholds skipped = {layers, lossy * model->depth / 2, lossy * 0.3f};
    Tally *tallies = own(model->depth * sizeof(Tally));
    float thresholds[BATCH];
    for (int i = 0; i < BATCH; i++) thresholds[i] = lossy ? 0.5f : 0;
    int context = padded(count + plan.drafted, STRIP);
    Engine *engine = engine_new(model, plan.kernels, plan.threads, context);
    Cache cache = {own(kv_bytes(model, context)), own(recurrent_bytes(model)), 0, 0};
    memset(cache.recurrent, 255, recurrent_bytes(model));  // what an earlier sequence left must not matter
    float *states = own((plan.batch + plan.drafted) * model->hidden * sizeof(float));
    float *logits = own(count * model->head.outputs * sizeof(float));
    for (int at = 0; at < count; at += plan.batch) {
        Token tokens[BATCH];
        int some = least(plan.batch, count - at);
        for (int i = 0; i < some + plan.drafted; i++) tokens[i] = (Token){i < some ? ids[at + i] : i, at + i, &cache};
        if (at + some - plan.drafted / 2 > cache.settles) cache.settles = at + some - plan.drafted / 2;
        forward(engine, tokens, some + plan.drafted, &skipped, tallies, states);
        project(engine, states, thresholds, some, logits + at * model->head.outputs);
    }
    copy_kv(model, context, own(kv_bytes(model, context)), cache.kv, count);
    engine_free(engine);
    return logits;
}

// Emulation is slow, so each model then runs in one way only. The hash still ties it to a build that ran in all ways.
static bool is_emulated;

static void check_model(const Kernels *fast, Model *model, Layer *layers, int depth, int count, Plan other) {
    model->layers = layers, model->depth = depth;
    for (int i = 0; i < depth; i++) add_mixer(model, layers + i, i);
    int32_t *ids = own(count * sizeof(int32_t));
    for (int i = 0; i < count; i++) ids[i] = draw(VOCABULARY);

    size_t size = count * model->head.outputs;
    for (int lossy = 0; lossy < 2; lossy++) {
        float *logits =
            run(model, is_emulated && lossy ? other : (Plan){fast, is_emulated ? 1 : 3, BATCH, 0}, ids, count, lossy);
        if (!is_emulated) {
            assert(!memcmp(logits, run(model, other, ids, count, lossy), size * sizeof(float)));
            assert(
                !memcmp(logits, run(model, (Plan){&PLAIN, 1, 2, 0}, ids, 5, lossy), size / count * 5 * sizeof(float)));
        }
        for (size_t i = 0; i < size; i++) assert(isfinite(logits[i])), hash = hash * 31 + to_bits(logits[i]);
    }
    release();
}

// A global layer and a local one.
static void check_transformer(const Kernels *fast, int hidden, int heads, int head_size, int neurons, int experts,
                              int count, Type cache_type) {
    bool odd = heads % 2;
    Model model = make_model(hidden, head_size - 2 * odd, cache_type);
    model.rotates_halves = model.norms_heads_apart = odd, model.activation = odd ? GELU : SILU;
    Layer layers[2] = {0};
    for (int i = 0; i < 2; i++) {
        layers[i].attention = (Attention){heads, odd ? 1 : 2, head_size, 37 * i, i, .source = i, .scale = 0.2f};
        layers[i].mlp = make_mlp(hidden, neurons, experts);
        layers[i].mlp.renormalizes = odd;
    }
    check_model(fast, &model, layers, 2, count, (Plan){fast, 2, 1, 0});
}

// Every other operation, in layers that all differ in size.
static void check_hybrid(const Kernels *fast, int hidden, int head_size, Type cache_type, Plan other) {
    Model model = make_model(hidden, 6, cache_type);
    model.norms_heads_apart = true, model.activation = CLAMPED_SILU;
    model.temperature_length = 9, model.temperature_scale = 0.1f;
    int size = head_size / 2;
    model.per_layer = (PerLayerEmbedding){.size = size, .norm = floats(size, 1)};
    model.per_layer.table = make_linear(DEEPEST * size, VOCABULARY);
    model.per_layer.projection = make_linear(hidden, DEEPEST * size);
    Layer layers[DEEPEST] = {
        {.attention = {2, 1, head_size, 7, 1, 0, 0.3f, .keys_are_values = true, .norms_values = true}},
        {.mixer = DELTA_NET, .recurrence = {.taps = 4, .heads = 4, .key_heads = 2, .head_size = head_size}},
        {.mixer = SHORT_CONV, .recurrence = {.taps = 3}},
        {.attention = {3, 3, 6, 0, NO_ROPE, 3, 0.3f, .gated = true, .sinks = floats(3, 1)}},
        {.attention = {7, 1, head_size, 7, 1, 0, 0.3f, .gated = false}},
    };
    for (int i = 0; i < DEEPEST; i++) {
        Layer *layer = layers + i;
        layer->mlp = make_mlp(hidden, 32 + 9 * i, i % 2 ? 4 : 1);
        layer->input.gate = make_linear(hidden, size);
        layer->input.out = make_linear(size, hidden);
        layer->input.norm = floats(hidden, 1), layer->output_scale = floats(1, 1);
    }
    Mlp *biased = &layers[1].mlp, *apart = &layers[3].mlp;
    biased->sigmoid = biased->renormalizes = true, biased->selection_bias = floats(4, 0), biased->scale = 1.5f;
    apart->router_norm = apart->post_norm = floats(hidden, 1), apart->expert_scales = floats(4, 1);
    layers[1].shared = make_mlp(hidden, 130, 1);
    layers[3].shared = make_mlp(hidden, 8, 1);
    layers[1].shared.gate = floats(hidden, 0);
    check_model(fast, &model, layers, DEEPEST, 23, other);
}

static void check_numbers(const Kernels *fast) {
    for (uint32_t half = 0; half < 0x7c00; half++) {
        float value = from_half(half), next = half < 0x7bff ? from_half(half + 1) : 65536;
        assert(value == (half < 0x400 ? ldexpf(half, -24) : ldexpf(0x400 + half % 0x400, half / 0x400 - 25)));
        assert(to_half(-value) == (half | 0x8000) && to_half((value + next) / 2) == half + half % 2);
    }
    for (float x = -50; x < 50; x += 0.37f) {
        float silu, gelu, sigmoid, clamped, one = 1, up = -x;
        fast->activate(&silu, &x, &one, 1, SILU), fast->activate(&gelu, &x, &one, 1, GELU);
        fast->activate(&sigmoid, &x, &one, 1, SIGMOID), fast->activate(&clamped, &x, &up, 1, CLAMPED_SILU);
        assert(fabs(silu * (1 + exp(-x)) / x - 1) < 1e-6 && fabs(sigmoid * (1 + exp(-x)) - 1) < 1e-6);
        assert(fabs(clamped - fmin(x, 7) / (1 + exp(-1.702 * fmin(x, 7))) * (fmax(-7, fmin(up, 7)) + 1)) < 1e-4);
        assert(fabs(gelu - x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)))) < 1e-5);
    }
}

// Takes the name of the kernels to check, and then "emulated" if they are.
int main(int count, char **arguments) {
    const Kernels *fast = find_kernels(arguments[1]);
    is_emulated = count > 2;
    check_numbers(fast);
    for (int type = 0; type < QUANTIZED; type++)
        for (int fill = 0; fill < 5; fill++)
            for (int sign = -1; sign <= 1; sign++)
                check_multiply(fast, TYPES[type], (int[]){-1, 0, 127, 128, 255}[fill], sign);
    for (int type = 0; type < QUANTIZED; type++) {
        if (coding_of(TYPES[type]).zero != IQ2_BIAS) continue;
        for (int sign = -1; sign <= 1; sign += 2) {
            check_long_runs(fast, TYPES[type], sign);
            check_long_runs(fast, TYPES[type] + EXPANDED, sign);
        }
    }
    for (int type = 0; type < PLANAR; type++)
        for (int level = 0; level < 6; level++)
            check_sparse(fast, TYPES[type], (float[]){1e-9f, 0.1f, 0.25f, 0.4f, 0.48f, 1}[level]);
    check_transformer(fast, 256, 4, 64, 256, 1, 41, F16);
    check_transformer(fast, 96, 5, 40, 50, 5, 70, F16);
    check_transformer(fast, 96, 7, 40, 50, 5, 70, I8);
    check_transformer(fast, 33, 8, 6, 32, 3, 320, F16);
    check_hybrid(fast, 32, 64, F16, (Plan){fast, 2, 1, 0});
    check_hybrid(fast, 35, 38, I8, (Plan){fast, 2, 7, 2 * UNDOABLE / 3});
    printf("%llx\n", (unsigned long long)hash);
}
