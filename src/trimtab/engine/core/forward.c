// The layers, from token ids to final states. What a layer does follows from what it has.
#include <float.h>
#include <math.h>

#include "engine.h"

void add_to_residual(const Engine *engine, int token, float *values, const float *gains) {
    const Model *model = engine->model;
    if (gains) engine->kernels->normalize(values, values, gains, model->hidden, model->epsilon);
    add_scaled(residual_of(engine, token), values, model->residual_scale, model->hidden);
}

// With no gains, the residual is read as it is.
void read_residual(const Engine *engine, int token, const float *gains, float threshold) {
    const Model *model = engine->model;
    Row row = engine->normed[token];
    if (gains) engine->kernels->normalize(row.values, residual_of(engine, token), gains, model->hidden, model->epsilon);
    else memcpy(row.values, residual_of(engine, token), model->hidden * sizeof(float));
    engine->kernels->quantize(row, model->hidden, threshold);
}

static void scale_residual(const Engine *engine, int token, float scale) {
    float *residual = residual_of(engine, token);
    for (int i = 0; i < engine->model->hidden; i++) residual[i] *= scale;
}

static float length_of(const float *values, int size) { return sqrtf(dot(values, values, size)); }

static void embed(void *context, int token, int thread) {
    Engine *engine = context;
    read_output(&engine->model->embedding, engine->tokens[token].id, residual_of(engine, token));
    scale_residual(engine, token, engine->model->embedding_scale);
    compute_rope(engine, token);
    engine->skip_states[token] = (SkipState){.update_ratio = FLT_MAX};
}

static void enter(void *context, int token, int thread) {
    const Engine *engine = context;
    SkipState *state = engine->skip_states + token;
    float below = layer_thresholds(engine, engine->layer)->skip_below;
    state->skips = state->update_ratio < below && state->skipped < engine->lossy->most_skipped;
    state->skipped += state->skips;
    read_residual(engine, token, engine->layer->attention_norm, threshold_of(engine, QKV));
}

static void quantize_attended(void *context, int token, int thread) {
    const Engine *engine = context;
    engine->kernels->quantize(engine->attended[token], attended_size(engine->layer), threshold_of(engine, OUT));
}

static void after_attention(void *context, int token, int thread) {
    const Engine *engine = context;
    if (engine->skip_states[token].skips) return;
    add_to_residual(engine, token, written_at(engine, token), engine->layer->post_attention_norm);
    memset(update_of(engine, token), 0, engine->model->hidden * sizeof(float));
}

static void after_mlps(void *context, int token, int thread) {
    const Engine *engine = context;
    const Layer *next = engine->layer + 1;
    SkipState *state = engine->skip_states + token;
    float *update = update_of(engine, token);
    int hidden = engine->model->hidden;
    state->update_ratio = FLT_MAX;
    if (state->skips) return;
    add_to_residual(engine, token, update, engine->layer->post_mlp_norm);
    if (next == engine->model->layers + engine->model->depth) return;
    if (engine->tallies || layer_thresholds(engine, next)->skip_below > 0)
        state->update_ratio = fminf(length_of(update, hidden) / length_of(residual_of(engine, token), hidden), FLT_MAX);
}

static void scale_output(void *context, int token, int thread) {
    const Engine *engine = context;
    scale_residual(engine, token, *engine->layer->output_scale);
}

static void read_final(void *context, int token, int thread) {
    const Engine *engine = context;
    read_residual(engine, token, engine->model->final_norm, 0);
}

// A token that skips a layer leaves out its attention's output and its MLPs, and nothing else.
static void run_layer(Engine *engine, int count) {
    const Layer *layer = engine->layer;
    pool_run(engine->pool, enter, engine, count);
    bool all_skip = true;
    for (int token = 0; token < count; token++) all_skip &= engine->skip_states[token].skips;
    if (engine->tallies) tally_entry(engine, count);
    if (layer->mixer == ATTENTION) attend(engine, count, all_skip);
    else recur(engine, count);
    if (!all_skip) {
        pool_run(engine->pool, quantize_attended, engine, count);
        if (engine->tallies) tally_attention(engine, count);
        multiply_rows(engine, &layer->out, engine->attended, count, threshold_of(engine, OUT) > 0, engine->written);
        pool_run(engine->pool, after_attention, engine, count);
        run_mlp(engine, &layer->mlp, count);
        if (layer->shared.count) run_mlp(engine, &layer->shared, count);
    }
    pool_run(engine->pool, after_mlps, engine, count);
    if (engine->model->per_layer.size) add_layer_input(engine, count);
    if (layer->output_scale) pool_run(engine->pool, scale_output, engine, count);
}

void forward(Engine *engine, const Token *tokens, int count, const LossyThresholds *lossy, Tally *tallies,
             float *states) {
    const Model *model = engine->model;
    engine->tokens = tokens, engine->lossy = lossy, engine->tallies = tallies;
    find_runs(engine, count);
    pool_run(engine->pool, embed, engine, count);
    if (model->per_layer.size) compute_layer_inputs(engine, count);
    for (engine->layer = model->layers; engine->layer < model->layers + model->depth; engine->layer++)
        run_layer(engine, count);
    settle(engine);
    pool_run(engine->pool, read_final, engine, count);
    for (size_t token = 0; token < (size_t)count; token++)
        memcpy(states + token * model->hidden, engine->normed[token].values, model->hidden * sizeof(float));
}
