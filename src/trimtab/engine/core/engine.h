// The engine's working memory, and the call in progress.
#pragma once

#include "blocks.h"
#include "pool.h"

// A matrix times some rows.
typedef struct {
    const Matrix *matrix;
    const Row *rows;
    int count;
    bool sparse;  // the rows list their live inputs
    float *out;   // [count][matrix->outputs]
} Product;

// One of a token's experts.
typedef struct {
    int expert, slot;  // slots are ordered by expert, so that each expert's rows lie together
    float gate;
} Choice;
enum { DROPPED = -1 };  // in place of an expert

// Which layers a token skips.
typedef struct {
    float update_ratio;  // |what the previous layer's MLP added| / |the residual|. FLT_MAX if that layer was skipped
    int skipped;         // layers so far
    bool skips;          // this one. It still leaves its keys and values there
} SkipState;

// One sequence's tokens in a batch.
typedef struct {
    Cache *cache;
    int token, start, end;  // the first of them in the batch, and their positions
} Run;

struct Engine {
    const Model *model;
    const Kernels *kernels;
    Pool *pool;
    int context;

    const Layer *layer;
    const Mlp *mlp;  // one of the layer's two
    size_t offset;   // of the layer's part of a cache: bytes in `kv`, or floats in `recurrent`
    const Token *tokens;
    const LossyThresholds *lossy;
    Tally *tallies;

    // By token.
    float *residual, *updates;  // the second is what the layer's MLPs give
    float *rope[ROPES], *temperatures, *qkv, *routing, *layer_inputs;
    Row *normed, *attended;
    Choice *choices;
    SkipState *skip_states;
    int *run_of;
    // By run.
    Run *runs;
    int run_count;
    // By slot.
    float *gates, *gate_up, *written;
    Row *routed, *activated;
    // By expert.
    Product *products;
    int *ends;
    // By thread.
    float *scratch;
    size_t scratch_size;

    uint8_t *memory;
};

INLINE float *residual_of(const Engine *engine, int token) {
    return engine->residual + (size_t)token * engine->model->hidden;
}
INLINE float *update_of(const Engine *engine, int token) {
    return engine->updates + (size_t)token * engine->model->hidden;
}
INLINE float *qkv_of(const Engine *engine, int token) {
    return engine->qkv + (size_t)token * engine->layer->qkv.outputs;
}
INLINE float *written_at(const Engine *engine, int slot) {
    return engine->written + (size_t)slot * padded(engine->model->hidden, STRIP);
}
INLINE float *scratch_of(const Engine *engine, int thread) { return engine->scratch + thread * engine->scratch_size; }

INLINE int scores_size(int context) { return context + BAND; }
INLINE size_t head_state_size(const Recurrence *recurrence) {
    return (size_t)recurrence->head_size * padded(recurrence->head_size, BAND);
}
// Of the inputs to a layer's `out`.
INLINE int attended_size(const Layer *layer) {
    if (layer->mixer == SHORT_CONV) return layer->recurrence.channels;
    if (layer->mixer == DELTA_NET) return layer->recurrence.heads * layer->recurrence.head_size;
    return layer->attention.heads * layer->attention.head_size;
}

INLINE void add_scaled(float *restrict sums, const float *restrict values, float scale, int size) {
    for (int i = 0; i < size; i++) sums[i] += values[i] * scale;
}
INLINE float dot(const float *one, const float *other, int size) {
    float sum = 0;
    for (int i = 0; i < size; i++) sum += one[i] * other[i];
    return sum;
}

INLINE const LayerThresholds *layer_thresholds(const Engine *engine, const Layer *layer) {
    return engine->lossy->layers + (layer - engine->model->layers);
}
// A type that is never planar cannot skip, so its matrix loses nothing either: it gets every input.
INLINE float threshold_in(const Engine *engine, const Layer *layer, Projection projection) {
    const Matrix *matrices[] = {&layer->qkv, &layer->out, &layer->mlp.experts->gate_up, &layer->mlp.experts->down};
    for (int i = 0; i < matrices[projection]->count; i++)
        if (is_interleaved(stored_type(matrices[projection]->panels[i].type))) return 0;
    return layer_thresholds(engine, layer)->thresholds[projection];
}
// A shared expert has no thresholds of its own, so it is exact.
INLINE float threshold_of(const Engine *engine, Projection projection) {
    bool is_shared = projection >= GATE_UP && engine->mlp == &engine->layer->shared;
    return is_shared ? 0 : threshold_in(engine, engine->layer, projection);
}

// forward.c
void read_residual(const Engine *engine, int token, const float *gains, float threshold);
void add_to_residual(const Engine *engine, int token, float *values, const float *gains);

// products.c
void multiply_rows(Engine *engine, const Matrix *matrix, const Row *rows, int count, bool sparse, float *out);
void multiply_experts(Engine *engine, Projection projection, const Row *rows, float *out);

// tally.c
void tally_entry(const Engine *engine, int count);
void tally_attention(const Engine *engine, int count);
void tally_experts(const Engine *engine, int slots);

// attention.c
void compute_rope(Engine *engine, int token);
void attend(Engine *engine, int count, bool all_skip);

// recurrent.c
void find_runs(Engine *engine, int count);
void recur(Engine *engine, int count);
void settle(const Engine *engine);

// mlp.c
void run_mlp(Engine *engine, const Mlp *mlp, int count);

// per_layer.c
void compute_layer_inputs(Engine *engine, int count);
void add_layer_input(Engine *engine, int count);
