// Gemma's per-layer embeddings. A token's inputs for all layers are made first, from a second table and from its
// embedding. Each layer then gates its own by the residual, and adds it.
#include <math.h>

#include "engine.h"

static float *input_for(const Engine *engine, int token, size_t layer) {
    const PerLayerEmbedding *embedding = &engine->model->per_layer;
    return engine->layer_inputs + (size_t)token * embedding->projection.outputs + layer * embedding->size;
}

static void read_unnormed(void *context, int token, int thread) { read_residual(context, token, NULL, 0); }

// The projection is meant to be divided by the root of the hidden size. Under a norm, that only changes epsilon.
static void add_table(void *context, int token, int thread) {
    const Engine *engine = context;
    const Model *model = engine->model;
    int size = model->per_layer.size;
    float *stored = scratch_of(engine, thread), gain = sqrtf(size);
    read_output(&model->per_layer.table, engine->tokens[token].id, stored);
    for (int layer = 0; layer < model->depth; layer++, stored += size) {
        float *input = input_for(engine, token, layer);
        engine->kernels->normalize(input, input, model->per_layer.norm, size, model->epsilon * model->hidden);
        for (int i = 0; i < size; i++) input[i] = (input[i] + stored[i] * gain) * (float)M_SQRT1_2;
    }
}

void compute_layer_inputs(Engine *engine, int count) {
    pool_run(engine->pool, read_unnormed, engine, count);
    multiply_rows(engine, &engine->model->per_layer.projection, engine->normed, count, false, engine->layer_inputs);
    pool_run(engine->pool, add_table, engine, count);
}

static void gate_input(void *context, int token, int thread) {
    const Engine *engine = context;
    const Model *model = engine->model;
    const float *gate = engine->gate_up + (size_t)token * engine->layer->input.gate.outputs;
    const float *input = input_for(engine, token, engine->layer - model->layers);
    engine->kernels->activate(engine->activated[token].values, gate, input, model->per_layer.size, model->activation);
    engine->kernels->quantize(engine->activated[token], model->per_layer.size, 0);
}

static void add_input(void *context, int token, int thread) {
    const Engine *engine = context;
    add_to_residual(engine, token, written_at(engine, token), engine->layer->input.norm);
}

void add_layer_input(Engine *engine, int count) {
    const PerLayerInput *input = &engine->layer->input;
    pool_run(engine->pool, read_unnormed, engine, count);
    multiply_rows(engine, &input->gate, engine->normed, count, false, engine->gate_up);
    pool_run(engine->pool, gate_input, engine, count);
    multiply_rows(engine, &input->out, engine->activated, count, false, engine->written);
    pool_run(engine->pool, add_input, engine, count);
}
