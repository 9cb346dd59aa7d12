// The whole step, from token ids to logits. A dense MLP is one expert that every token chooses.
#include "engine.h"
#include "layout.h"

static void multiply_panel(const Kernels *kernels, const Product *product, const Panel *panel) {
    size_t stride = product->matrix->outputs;
    float *out = product->out + panel->first;
    if (is_float(panel->type)) {
        for (int first = 0; first < panel->width; first += BAND)
            for (int row = 0; row < product->count; row += TILE)
                kernels->weigh(panel->type, band_at(panel, first), panel->inputs, product->rows + row,
                               least(TILE, product->count - row), out + row * stride + first, stride);
    } else {
        kernels->multiply(panel, product->rows, product->count, out, stride);
    }
    const float *bias = product->matrix->bias;
    for (int row = 0; bias && row < product->count; row++)
        for (int i = 0; i < panel->width; i++) out[row * stride + i] += bias[panel->first + i];
}

// A layer's experts all have the same number of panels.
static void multiply_task(void *context, int task, int thread) {
    const Engine *engine = context;
    int panels = engine->products->matrix->count;
    const Product *product = engine->products + task / panels;
    multiply_panel(engine->kernels, product, product->matrix->panels + task % panels);
}

static void multiply(Engine *engine, const Matrix *matrix, const Row *rows, int count, float *out) {
    engine->products[0] = (Product){matrix, rows, count, out};
    pool_run(engine->pool, multiply_task, engine, matrix->count);
}

static void multiply_experts(Engine *engine, bool down, const Row *rows, float *out) {
    Product *product = engine->products;
    for (int number = 0, start = 0; number < engine->model->experts; start = engine->ends[number++]) {
        const Expert *expert = engine->layer->experts + number;
        const Matrix *matrix = down ? &expert->down : &expert->gate_up;
        if (engine->ends[number] > start)
            *product++ =
                (Product){matrix, rows + start, engine->ends[number] - start, out + (size_t)start * matrix->outputs};
    }
    pool_run(engine->pool, multiply_task, engine, (int)(product - engine->products) * engine->products->matrix->count);
}

static float *residual_of(const Engine *engine, int token) {
    return engine->residual + (size_t)token * engine->model->hidden;
}
static float *written_at(const Engine *engine, int slot) {
    return engine->written + (size_t)slot * padded(engine->model->hidden, STRIP);
}

static void add_scaled(float *restrict sums, const float *restrict values, float scale, int size) {
    for (int i = 0; i < size; i++) sums[i] += values[i] * scale;
}

static void add_to_residual(const Engine *engine, int token, float *values, const float *gains) {
    const Model *model = engine->model;
    if (gains) engine->kernels->normalize(values, values, gains, model->hidden, model->epsilon);
    add_scaled(residual_of(engine, token), values, model->residual_scale, model->hidden);
}

static void read_residual(const Engine *engine, int token, const float *gains) {
    const Model *model = engine->model;
    engine->kernels->normalize(engine->normed[token].values, residual_of(engine, token), gains, model->hidden,
                               model->epsilon);
    engine->kernels->quantize(engine->normed[token], model->hidden);
}

static void embed(void *context, int token, int thread) {
    Engine *engine = context;
    const Model *model = engine->model;
    const Panel *panel = model->embedding.panels;
    while (engine->tokens[token] >= panel->first + panel->width) panel++;
    float *residual = residual_of(engine, token);
    read_weights(panel, engine->tokens[token] - panel->first, residual);
    for (int i = 0; i < model->hidden; i++) residual[i] *= model->embedding_scale;
    find_turns(engine, token);
    read_residual(engine, token, model->layers->attention_norm);
}

static void after_attention(void *context, int token, int thread) {
    const Engine *engine = context;
    add_to_residual(engine, token, written_at(engine, token), engine->layer->post_attention_norm);
    read_residual(engine, token, engine->layer->mlp_norm);
}

static void choose_experts(void *context, int token, int thread) {
    const Engine *engine = context;
    const Model *model = engine->model;
    Choice *choices = engine->choices + (size_t)token * model->active;
    float *odds = engine->routing + (size_t)token * routing_size(model), sum = 0;
    engine->kernels->softmax(odds, model->experts, 1);
    for (int i = 0; i < model->active; i++) {
        int best = 0;
        for (int expert = 1; expert < model->experts; expert++) best = odds[expert] > odds[best] ? expert : best;
        choices[i] = (Choice){.expert = best, .gate = odds[best]};
        sum += odds[best];
        odds[best] = -1;
    }
    for (int i = 0; model->renormalizes && i < model->active; i++) choices[i].gate /= sum;
}

// Chooses each token's experts, and sorts the choices into slots.
static void route(Engine *engine, int count) {
    const Model *model = engine->model;
    int slots = count * model->active, *ends = engine->ends;
    if (engine->layer->router.count) {
        multiply(engine, &engine->layer->router, engine->normed, count, engine->routing);
        pool_run(engine->pool, choose_experts, engine, count);
    } else {
        for (int i = 0; i < slots; i++) engine->choices[i] = (Choice){.gate = 1};
    }
    memset(ends, 0, model->experts * sizeof(int));
    for (int i = 0; i < slots; i++) engine->choices[i].slot = ends[engine->choices[i].expert]++;
    for (int expert = 1; expert < model->experts; expert++) ends[expert] += ends[expert - 1];
    for (int i = 0; i < slots; i++) {
        Choice *choice = engine->choices + i;
        choice->slot += choice->expert ? ends[choice->expert - 1] : 0;
        engine->routed[choice->slot] = engine->normed[i / model->active];
    }
}

static void activate(void *context, int slot, int thread) {
    const Engine *engine = context;
    int neurons = engine->model->neurons, half = padded(neurons, STRIP);
    const float *gate = engine->gate_up + (size_t)slot * 2 * half;
    engine->kernels->activate(engine->activated[slot].values, gate, gate + half, neurons, engine->model->gelu);
    engine->kernels->quantize(engine->activated[slot], neurons);
}

static void after_mlp(void *context, int token, int thread) {
    const Engine *engine = context;
    const Model *model = engine->model;
    const Choice *choices = engine->choices + (size_t)token * model->active;
    float *mixed = engine->normed[token].values;  // free until the next layer
    memset(mixed, 0, model->hidden * sizeof(float));
    for (int i = 0; i < model->active; i++)
        add_scaled(mixed, written_at(engine, choices[i].slot), choices[i].gate, model->hidden);
    add_to_residual(engine, token, mixed, engine->layer->post_mlp_norm);
    bool last = engine->layer == model->layers + model->depth - 1;
    read_residual(engine, token, last ? model->final_norm : engine->layer[1].attention_norm);
}

void forward(Engine *engine, uint16_t *cache, int position, const int32_t *tokens, int count, float *states) {
    const Model *model = engine->model;
    engine->cache = cache, engine->position = position, engine->tokens = tokens;
    pool_run(engine->pool, embed, engine, count);
    for (engine->layer = model->layers; engine->layer < model->layers + model->depth; engine->layer++) {
        multiply(engine, &engine->layer->qkv, engine->normed, count, engine->qkv);
        attend(engine, count);
        multiply(engine, &engine->layer->out, engine->attended, count, engine->written);
        pool_run(engine->pool, after_attention, engine, count);

        route(engine, count);
        multiply_experts(engine, false, engine->routed, engine->gate_up);
        pool_run(engine->pool, activate, engine, count * model->active);
        multiply_experts(engine, true, engine->activated, engine->written);
        pool_run(engine->pool, after_mlp, engine, count);
    }
    for (size_t token = 0; token < (size_t)count; token++)
        memcpy(states + token * model->hidden, engine->normed[token].values, model->hidden * sizeof(float));
}

void project(Engine *engine, const float *states, int count, float *logits) {
    const Model *model = engine->model;
    for (size_t token = 0; token < (size_t)count; token++) {
        for (int i = 0; i < model->hidden; i++)
            engine->normed[token].values[i] = states[token * model->hidden + i] / model->logit_scale;
        engine->kernels->quantize(engine->normed[token], model->hidden);
    }
    multiply(engine, &model->head, engine->normed, count, logits);
}
