// The layers, from token ids to final states. A dense MLP is one expert that every token chooses.
#include <float.h>
#include <math.h>

#include "engine.h"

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

static void read_residual(const Engine *engine, int token, const float *gains, float threshold) {
    const Model *model = engine->model;
    engine->kernels->normalize(engine->normed[token].values, residual_of(engine, token), gains, model->hidden,
                               model->epsilon);
    engine->kernels->quantize(engine->normed[token], model->hidden, threshold);
}

static float length_of(const float *values, int size) {
    float squares = 0;
    for (int i = 0; i < size; i++) squares += values[i] * values[i];
    return sqrtf(squares);
}

// `added` is what the layer before's MLP gave, or NULL.
static void enter(const Engine *engine, int token, const Layer *layer, const float *added) {
    const LayerThresholds *own = layer_thresholds(engine, layer);
    SkipState *state = engine->skip_states + token;
    int hidden = engine->model->hidden;
    bool measured = added && (own->skip_below > 0 || engine->tallies);
    float ratio = measured ? length_of(added, hidden) / length_of(residual_of(engine, token), hidden) : FLT_MAX;
    state->update_ratio = fminf(ratio, FLT_MAX);
    state->skips = state->update_ratio < own->skip_below && state->skipped < engine->lossy->most_skipped;
    state->skipped += state->skips;
    read_residual(engine, token, layer->attention_norm, threshold_in(engine, layer, QKV));
}

static void embed(void *context, int token, int thread) {
    Engine *engine = context;
    const Model *model = engine->model;
    const Panel *panel = model->embedding.panels;
    while (engine->tokens[token].id >= panel->first + panel->width) panel++;
    float *residual = residual_of(engine, token);
    read_weights(panel, engine->tokens[token].id - panel->first, residual);
    for (int i = 0; i < model->hidden; i++) residual[i] *= model->embedding_scale;
    compute_rope(engine, token);
    engine->skip_states[token].skipped = 0;
    enter(engine, token, model->layers, NULL);
}

static void after_attention(void *context, int token, int thread) {
    const Engine *engine = context;
    if (engine->skip_states[token].skips) return;
    add_to_residual(engine, token, written_at(engine, token), engine->layer->post_attention_norm);
    read_residual(engine, token, engine->layer->mlp_norm, threshold_of(engine, GATE_UP));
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
    for (int i = 1; i < model->active; i++)
        if (choices[i].gate < engine->lossy->least_gate * sum) choices[i].expert = DROPPED;
    for (int i = 0; model->renormalizes && i < model->active; i++) choices[i].gate /= sum;
}

// Chooses each token's experts, and sorts the choices into slots. Returns how many there are.
static int route(Engine *engine, int count) {
    const Model *model = engine->model;
    int *ends = engine->ends, chosen = count * model->active;
    if (engine->layer->router.count) {
        multiply_rows(engine, &engine->layer->router, engine->normed, count, false, engine->routing);
        pool_run(engine->pool, choose_experts, engine, count);
    } else {
        for (int i = 0; i < chosen; i++) engine->choices[i] = (Choice){.gate = 1};
    }
    memset(ends, 0, model->experts * sizeof(int));
    for (int i = 0; i < chosen; i++) {
        Choice *choice = engine->choices + i;
        if (engine->skip_states[i / model->active].skips) choice->expert = DROPPED;
        if (choice->expert != DROPPED) choice->slot = ends[choice->expert]++;
    }
    for (int expert = 1; expert < model->experts; expert++) ends[expert] += ends[expert - 1];
    for (int i = 0; i < chosen; i++) {
        Choice *choice = engine->choices + i;
        if (choice->expert == DROPPED) continue;
        choice->slot += choice->expert ? ends[choice->expert - 1] : 0;
        engine->routed[choice->slot] = engine->normed[i / model->active];
        engine->gates[choice->slot] = choice->gate;
    }
    return ends[model->experts - 1];
}

static void activate(void *context, int slot, int thread) {
    const Engine *engine = context;
    int neurons = engine->model->neurons, half = padded(neurons, STRIP);
    const float *gate = engine->gate_up + (size_t)slot * 2 * half;
    engine->kernels->activate(engine->activated[slot].values, gate, gate + half, neurons, engine->model->gelu);
    float threshold = threshold_of(engine, DOWN), weight = engine->gates[slot];
    engine->kernels->quantize(engine->activated[slot], neurons,
                              weight > 0 && weight < 1 ? threshold / weight : threshold);
}

static const float *add_experts(const Engine *engine, int token) {
    const Model *model = engine->model;
    const Choice *choices = engine->choices + (size_t)token * model->active;
    float *mixed = engine->normed[token].values;  // free until the next layer
    memset(mixed, 0, model->hidden * sizeof(float));
    for (int i = 0; i < model->active && choices[i].expert != DROPPED; i++)
        add_scaled(mixed, written_at(engine, choices[i].slot), choices[i].gate, model->hidden);
    add_to_residual(engine, token, mixed, engine->layer->post_mlp_norm);
    return mixed;
}

static void leave(void *context, int token, int thread) {
    const Engine *engine = context;
    const Model *model = engine->model;
    const float *added = engine->skip_states[token].skips ? NULL : add_experts(engine, token);
    if (engine->layer == model->layers + model->depth - 1) read_residual(engine, token, model->final_norm, 0);
    else enter(engine, token, engine->layer + 1, added);
}

static Matrix without_queries(const Model *model, Matrix qkv) {
    while (qkv.panels->first + qkv.panels->width <= padded(model->heads * model->head_size, STRIP))
        qkv.panels++, qkv.count--;
    return qkv;
}

static void run_layer(Engine *engine, int count) {
    const Layer *layer = engine->layer;
    bool all_skip = true;
    for (int token = 0; token < count; token++) all_skip &= engine->skip_states[token].skips;
    Matrix qkv = all_skip ? without_queries(engine->model, layer->qkv) : layer->qkv;
    if (engine->tallies) tally_entry(engine, count);
    multiply_rows(engine, &qkv, engine->normed, count, threshold_of(engine, QKV) > 0, engine->qkv);
    store_kv(engine, count);
    if (all_skip) return;

    attend(engine, count);
    if (engine->tallies) tally_attention(engine, count);
    multiply_rows(engine, &layer->out, engine->attended, count, threshold_of(engine, OUT) > 0, engine->written);
    pool_run(engine->pool, after_attention, engine, count);

    int slots = route(engine, count);
    multiply_experts(engine, GATE_UP, engine->routed, engine->gate_up);
    pool_run(engine->pool, activate, engine, slots);
    if (engine->tallies) tally_experts(engine, slots);
    multiply_experts(engine, DOWN, engine->activated, engine->written);
}

void forward(Engine *engine, const Token *tokens, int count, const LossyThresholds *lossy, Tally *tallies,
             float *states) {
    const Model *model = engine->model;
    engine->tokens = tokens, engine->lossy = lossy, engine->tallies = tallies;
    pool_run(engine->pool, embed, engine, count);
    for (engine->layer = model->layers; engine->layer < model->layers + model->depth; engine->layer++) {
        run_layer(engine, count);
        pool_run(engine->pool, leave, engine, count);
    }
    for (size_t token = 0; token < (size_t)count; token++)
        memcpy(states + token * model->hidden, engine->normed[token].values, model->hidden * sizeof(float));
}
