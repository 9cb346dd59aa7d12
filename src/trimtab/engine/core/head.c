// From final states to logits.
#include "engine.h"
#include "stored.h"

enum { RESCORED = 64, ROWS_AHEAD = 2 };  // the first is a task's tokens

static void read_state(const Engine *engine, int token, const float *state, float threshold) {
    const Model *model = engine->model;
    for (int i = 0; i < model->hidden; i++) engine->normed[token].values[i] = state[i] / model->logit_scale;
    engine->kernels->quantize(engine->normed[token], model->hidden, threshold);
}

void project(Engine *engine, const float *states, const float *thresholds, int count, float *logits) {
    const Model *model = engine->model;
    bool sparse = true;
    for (size_t token = 0; token < (size_t)count; token++) {
        float threshold = thresholds[token] / model->logit_scale;
        read_state(engine, token, states + token * model->hidden, threshold);
        sparse &= threshold > 0;
    }
    multiply_rows(engine, &model->head, engine->normed, count, sparse, logits);
}

typedef struct {
    const Engine *engine;
    const uint8_t *rows;
    const int32_t *ids;
    int count;
    float *logits;
} Shortlist;

static void rescore_some(void *context, int task, int thread) {
    const Shortlist *list = context;
    const Engine *engine = list->engine;
    const Panel *panel = engine->model->head.panels;
    Type type = stored_type(panel->type);
    size_t size = stored_bytes(type, panel->inputs);
    for (int i = task * RESCORED; i < least(list->count, (task + 1) * RESCORED); i++) {
        const uint8_t *later = list->rows + list->ids[least(i + ROWS_AHEAD, list->count - 1)] * size;
        for (size_t at = 0; at < size; at += LINE) __builtin_prefetch(later + at);
        list->logits[list->ids[i]] =
            engine->kernels->multiply_stored(type, list->rows + list->ids[i] * size, engine->normed[0], panel->inputs);
    }
}

void rescore(Engine *engine, const uint8_t *rows, const float *state, const int32_t *ids, int count, float *logits) {
    read_state(engine, 0, state, 0);
    pool_run(engine->pool, rescore_some, &(Shortlist){engine, rows, ids, count, logits},
             padded(count, RESCORED) / RESCORED);
}
