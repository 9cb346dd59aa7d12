// The engine's working memory, and the call in progress.
#pragma once

#include "core.h"
#include "pool.h"

// A matrix times some rows.
typedef struct {
    const Matrix *matrix;
    const Row *rows;
    int count;
    float *out;  // [count][matrix->outputs]
} Product;

// One of a token's experts.
typedef struct {
    int expert, slot;  // slots are ordered by expert, so that each expert's rows lie together
    float gate;
} Choice;

struct Engine {
    const Model *model;
    const Kernels *kernels;
    Pool *pool;
    int context;

    const Layer *layer;
    const int32_t *tokens;
    uint16_t *cache;
    int position;

    // By token.
    float *residual, *turns, *qkv, *routing;
    Row *normed, *attended;
    Choice *choices;
    // By slot.
    float *gate_up, *written;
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

// attention.c
void find_turns(Engine *engine, int token);
void attend(Engine *engine, int count);
