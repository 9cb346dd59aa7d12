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

struct Engine {
    const Model *model;
    const Kernels *kernels;
    Pool *pool;
    int context;

    const Layer *layer;
    const Token *tokens;
    const LossyThresholds *lossy;
    Tally *tallies;

    // By token.
    float *residual, *rope, *qkv, *routing;
    Row *normed, *attended;
    Choice *choices;
    SkipState *skip_states;
    // By slot.
    float *gates, *gate_up, *written;
    Row *routed, *activated;
    // By expert.
    Product *products;
    int *ends;
    // By thread.
    float *scores;

    uint8_t *memory;
};

INLINE int qkv_size(const Model *model) {
    return padded(model->heads * model->head_size, STRIP) + 2 * padded(model->kv_heads * model->head_size, STRIP);
}
INLINE int routing_size(const Model *model) { return padded(model->experts, STRIP); }
INLINE int scores_size(int context) { return context + BAND; }
INLINE const LayerThresholds *layer_thresholds(const Engine *engine, const Layer *layer) {
    return engine->lossy->layers + (layer - engine->model->layers);
}
// An interleaved panel cannot skip, so its matrix loses nothing either: it gets every input.
INLINE float threshold_in(const Engine *engine, const Layer *layer, Projection projection) {
    const Matrix *matrices[] = {&layer->qkv, &layer->out, &layer->experts->gate_up, &layer->experts->down};
    for (int i = 0; i < matrices[projection]->count; i++)
        if (is_interleaved(matrices[projection]->panels[i].type)) return 0;
    return layer_thresholds(engine, layer)->thresholds[projection];
}
INLINE float threshold_of(const Engine *engine, Projection projection) {
    return threshold_in(engine, engine->layer, projection);
}

// products.c
void multiply_rows(Engine *engine, const Matrix *matrix, const Row *rows, int count, bool sparse, float *out);
void multiply_experts(Engine *engine, Projection projection, const Row *rows, float *out);

// tally.c
void tally_entry(const Engine *engine, int count);
void tally_attention(const Engine *engine, int count);
void tally_experts(const Engine *engine, int slots);

// attention.c
void compute_rope(Engine *engine, int token);
void store_kv(Engine *engine, int count);
void attend(Engine *engine, int count);
