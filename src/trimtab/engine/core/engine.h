// The engine's working memory, and the call in progress.
#pragma once

#include "core.h"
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

// A token's way down the layers.
typedef struct {
    float stir;   // the size of what the layer before's MLP added, against the residual's. Vast if it was skipped
    int skipped;  // layers so far
    bool skips;   // this one. It still leaves its keys and values there
} Course;

struct Engine {
    const Model *model;
    const Kernels *kernels;
    Pool *pool;
    int context;

    const Layer *layer;
    const Token *tokens;
    const Shortcuts *shortcuts;
    Tally *tallies;

    // By token.
    float *residual, *turns, *qkv, *routing;
    Row *normed, *attended;
    Choice *choices;
    Course *courses;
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
INLINE const LayerShortcuts *shortcuts_in(const Engine *engine, const Layer *layer) {
    return engine->shortcuts->layers + (layer - engine->model->layers);
}
INLINE float threshold_of(const Engine *engine, Projection projection) {
    return shortcuts_in(engine, engine->layer)->thresholds[projection];
}

// products.c
void multiply_rows(Engine *engine, const Matrix *matrix, const Row *rows, int count, bool sparse, float *out);
void multiply_experts(Engine *engine, Projection projection, const Row *rows, float *out);

// tally.c
void tally_entry(const Engine *engine, int count);
void tally_attention(const Engine *engine, int count);
void tally_experts(const Engine *engine, int slots);

// attention.c
void find_turns(Engine *engine, int token);
void remember(Engine *engine, int count);
void attend(Engine *engine, int count);
