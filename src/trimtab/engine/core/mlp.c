// From the residual, through a router and the chosen experts, to each token's update.
#include <math.h>

#include "engine.h"

static const float LEAST_SUM = 0x1p-14f;  // of the gates that are scaled to sum to 1, as in llama.cpp

static Choice *choices_of(const Engine *engine, int token) {
    return engine->choices + (size_t)token * engine->mlp->active;
}

static void read_for_router(void *context, int token, int thread) {
    const Engine *engine = context;
    if (!engine->skip_states[token].skips) read_residual(engine, token, engine->mlp->router_norm, 0);
}

static void read_for_experts(void *context, int token, int thread) {
    const Engine *engine = context;
    if (!engine->skip_states[token].skips)
        read_residual(engine, token, engine->mlp->norm, threshold_of(engine, GATE_UP));
}

static float sigmoid(const Engine *engine, float score) {
    float result;
    engine->kernels->activate(&result, &score, &(float){1}, 1, SIGMOID);
    return result;
}

static int best_of(const float *odds, const float *bias, int count) {
    int best = 0;
    float most = -INFINITY;
    for (int expert = 0; expert < count; expert++) {
        float score = bias ? odds[expert] + bias[expert] : odds[expert];
        if (score > most) best = expert, most = score;
    }
    return best;
}

static void choose_experts(void *context, int token, int thread) {
    const Engine *engine = context;
    const Mlp *mlp = engine->mlp;
    Choice *choices = choices_of(engine, token);
    float *odds = engine->routing + (size_t)token * mlp->router.outputs, sum = 0;
    if (mlp->sigmoid)
        for (int expert = 0; expert < mlp->count; expert++) odds[expert] = sigmoid(engine, odds[expert]);
    else engine->kernels->softmax(odds, mlp->count, mlp->router_scale);
    for (int i = 0; i < mlp->active; i++) {
        int best = best_of(odds, mlp->selection_bias, mlp->count);
        choices[i] = (Choice){.expert = best, .gate = odds[best]};
        sum += odds[best];
        odds[best] = -INFINITY;
    }
    for (int i = 1; i < mlp->active; i++)
        if (choices[i].gate < engine->lossy->least_gate * sum) choices[i].expert = DROPPED;
    for (int i = 0; mlp->renormalizes && i < mlp->active; i++) choices[i].gate /= fmaxf(sum, LEAST_SUM);
}

static void choose_the_one(void *context, int token, int thread) {
    const Engine *engine = context;
    const float *weights = engine->mlp->gate, *values = engine->normed[token].values;
    read_for_experts(context, token, thread);
    engine->choices[token] =
        (Choice){.gate = weights ? sigmoid(engine, dot(weights, values, engine->model->hidden)) : 1};
}

// Leaves each token's choices, and the row that its experts read.
static void route(Engine *engine, int count) {
    const Mlp *mlp = engine->mlp;
    if (!mlp->router.count) {
        pool_run(engine->pool, choose_the_one, engine, count);
        return;
    }
    pool_run(engine->pool, mlp->router_norm ? read_for_router : read_for_experts, engine, count);
    multiply_rows(engine, &mlp->router, engine->normed, count, false, engine->routing);
    pool_run(engine->pool, choose_experts, engine, count);
    if (mlp->router_norm) pool_run(engine->pool, read_for_experts, engine, count);
}

// Returns how many slots there are.
static int sort_into_slots(Engine *engine, int count) {
    const Mlp *mlp = engine->mlp;
    int *ends = engine->ends, chosen = count * mlp->active;
    memset(ends, 0, mlp->count * sizeof(int));
    for (int i = 0; i < chosen; i++) {
        Choice *choice = engine->choices + i;
        if (engine->skip_states[i / mlp->active].skips) choice->expert = DROPPED;
        if (choice->expert != DROPPED) choice->slot = ends[choice->expert]++;
    }
    for (int expert = 1; expert < mlp->count; expert++) ends[expert] += ends[expert - 1];
    for (int i = 0; i < chosen; i++) {
        Choice *choice = engine->choices + i;
        if (choice->expert == DROPPED) continue;
        choice->slot += choice->expert ? ends[choice->expert - 1] : 0;
        engine->routed[choice->slot] = engine->normed[i / mlp->active];
        engine->gates[choice->slot] = choice->gate;
    }
    return ends[mlp->count - 1];
}

static void activate(void *context, int slot, int thread) {
    const Engine *engine = context;
    int neurons = engine->mlp->neurons, half = padded(neurons, STRIP);
    const float *gate = engine->gate_up + (size_t)slot * 2 * half;
    engine->kernels->activate(engine->activated[slot].values, gate, gate + half, neurons, engine->model->activation);
    float threshold = threshold_of(engine, DOWN), weight = engine->gates[slot];
    engine->kernels->quantize(engine->activated[slot], neurons,
                              weight > 0 && weight < 1 ? threshold / weight : threshold);
}

static void add_experts(void *context, int token, int thread) {
    const Engine *engine = context;
    const Mlp *mlp = engine->mlp;
    int hidden = engine->model->hidden;
    if (engine->skip_states[token].skips) return;
    float *mixed = engine->normed[token].values;  // the experts have read it
    memset(mixed, 0, hidden * sizeof(float));
    for (int i = 0; i < mlp->active; i++) {
        Choice choice = choices_of(engine, token)[i];
        if (choice.expert == DROPPED) continue;
        float scale = mlp->expert_scales ? mlp->expert_scales[choice.expert] : 1;
        add_scaled(mixed, written_at(engine, choice.slot), choice.gate * scale, hidden);
    }
    if (mlp->post_norm) engine->kernels->normalize(mixed, mixed, mlp->post_norm, hidden, engine->model->epsilon);
    add_scaled(update_of(engine, token), mixed, mlp->scale, hidden);
}

void run_mlp(Engine *engine, const Mlp *mlp, int count) {
    engine->mlp = mlp;
    route(engine, count);
    int slots = sort_into_slots(engine, count);
    multiply_experts(engine, GATE_UP, engine->routed, engine->gate_up);
    pool_run(engine->pool, activate, engine, slots);
    if (engine->tallies && mlp == &engine->layer->mlp) tally_experts(engine, slots);
    multiply_experts(engine, DOWN, engine->activated, engine->written);
    pool_run(engine->pool, add_experts, engine, count);
}
