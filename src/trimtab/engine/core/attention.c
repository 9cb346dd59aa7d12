// From a batch's Q, K and V to its attention outputs, through the cache.
//
// The cache is half precision. Each head's keys and values are laid out as float matrices (layout.h), so that the
// kernel for float weights does both products:
//
//     keys    [context / BAND][head_size][BAND]    outputs are positions
//     values  [head_size / BAND][context][BAND]    inputs are positions
//
// A position's entries are overwritten when it is run again, and nothing past a token's own is used. That is all that
// rewinding needs.
#include <math.h>

#include "engine.h"

static size_t head_entries(const Model *model, int context) {
    return (size_t)context * (model->head_size + padded(model->head_size, BAND));
}

size_t cache_bytes(const Model *model, int context) {
    return (size_t)model->depth * model->kv_heads * head_entries(model, context) * sizeof(uint16_t);
}

void copy_cache(const Model *model, int context, uint16_t *to, const uint16_t *from, int count) {
    size_t size = model->head_size, positions = padded(count, BAND);
    for (size_t head = 0; head < (size_t)model->depth * model->kv_heads; head++) {
        size_t keys = head * head_entries(model, context);
        memcpy(to + keys, from + keys, positions * size * sizeof(uint16_t));
        for (size_t first = 0; first < size; first += BAND) {
            size_t values = keys + context * (size + first);
            memcpy(to + values, from + values, positions * BAND * sizeof(uint16_t));
        }
    }
}

static uint16_t *keys_at(const Engine *engine, int token, int head, int position) {
    const Model *model = engine->model;
    size_t heads_before = (size_t)(engine->layer - model->layers) * model->kv_heads + head;
    uint16_t *keys = engine->tokens[token].cache + heads_before * head_entries(model, engine->context);
    return keys + (size_t)(position - position % BAND) * model->head_size + position % BAND;
}

static uint16_t *values_at(const Engine *engine, int token, int head, int position, int first) {
    return keys_at(engine, token, head, 0) + (size_t)engine->context * (engine->model->head_size + first) +
           (size_t)position * BAND;
}

// A token's cosines and then its sines, for global layers or for local ones.
static float *rope_of(const Engine *engine, int token, bool local) {
    return engine->rope + (size_t)(2 * token + local) * engine->model->rotated;
}

void compute_rope(Engine *engine, int token) {
    const Model *model = engine->model;
    int pairs = model->rotated / 2;
    for (int local = 0; local < (model->window ? 2 : 1); local++) {
        float *rope = rope_of(engine, token, local), gain = local ? 1 : model->rope_gain;
        for (int i = 0; i < pairs; i++) {
            double angle = engine->tokens[token].position * model->frequencies[local * pairs + i];
            rope[i] = (float)cos(angle) * gain, rope[pairs + i] = (float)sin(angle) * gain;
        }
    }
}

INLINE void rotate(float *restrict head, const float *restrict rope, int pairs, int step, int gap) {
    for (int i = 0; i < pairs; i++) {
        float x = head[i * step], y = head[i * step + gap];
        head[i * step] = x * rope[i] - y * rope[pairs + i];
        head[i * step + gap] = x * rope[pairs + i] + y * rope[i];
    }
}

static void norm_and_rotate(const Engine *engine, int token, float *heads, int count, const float *gains) {
    const Model *model = engine->model;
    const float *rope = rope_of(engine, token, engine->layer->local);
    int size = model->head_size, normed = model->norms_heads_apart ? size : count * size, pairs = model->rotated / 2;
    for (int first = 0; gains && first < count * size; first += normed)
        engine->kernels->normalize(heads + first, heads + first, gains, normed, model->epsilon);
    for (float *head = heads; head < heads + count * size; head += size) {
        if (model->rotates_halves) rotate(head, rope, pairs, 1, pairs);
        else rotate(head, rope, pairs, 2, 1);
    }
}

typedef struct {
    Engine *engine;
    int count;
} Batch;

static void store_kv_token(const Engine *engine, int token) {
    const Model *model = engine->model;
    int size = model->head_size, position = engine->tokens[token].position;
    float *queries = engine->qkv + (size_t)token * qkv_size(model);
    float *keys = queries + padded(model->heads * size, STRIP), *values = keys + padded(model->kv_heads * size, STRIP);
    if (!engine->skip_states[token].skips) norm_and_rotate(engine, token, queries, model->heads, engine->layer->q_norm);
    norm_and_rotate(engine, token, keys, model->kv_heads, engine->layer->k_norm);
    for (int head = 0; head < model->kv_heads; head++) {
        uint16_t key[BAND], *column = keys_at(engine, token, head, position);
        for (int first = 0; first < size; first += BAND) {
            int some = least(BAND, size - first);
            engine->kernels->narrow(values_at(engine, token, head, position, first), values + head * size + first, some);
            engine->kernels->narrow(key, keys + head * size + first, some);
            for (int i = 0; i < some; i++) column[(first + i) * BAND] = key[i];
        }
    }
}

// A task is BAND neighbouring tokens, whose keys share cache lines.
static void store_kv_band(void *context, int band, int thread) {
    const Batch *batch = context;
    for (int token = band * BAND; token < least(batch->count, (band + 1) * BAND); token++)
        store_kv_token(batch->engine, token);
}

static int tiles_per_head(const Model *model) { return padded(model->heads / model->kv_heads, TILE) / TILE; }

// A task is one token, and up to TILE query heads that share their keys.
static void look_back(void *context, int task, int thread) {
    const Batch *batch = context;
    const Engine *engine = batch->engine;
    const Model *model = engine->model;
    int token = task % batch->count, tile = task / batch->count, tiles = tiles_per_head(model), size = model->head_size;
    if (engine->skip_states[token].skips) return;
    int kv_head = tile / tiles, sharing = model->heads / model->kv_heads;
    int head = kv_head * sharing + tile % tiles * TILE, count = least(TILE, (kv_head + 1) * sharing - head);
    int end = engine->tokens[token].position + 1,
        start = engine->layer->local && end > model->window ? end - model->window : 0;
    size_t stride = scores_size(engine->context);
    float *scores = engine->scores + thread * TILE * stride, mixed[TILE][BAND];

    Row queries[TILE], weights[TILE];
    for (int i = 0; i < count; i++) {
        queries[i].values = engine->qkv + (size_t)token * qkv_size(model) + (head + i) * size;
        weights[i].values = scores + i * stride + start;
    }
    for (int first = start - start % BAND; first < end; first += BAND)
        engine->kernels->weigh(F16, keys_at(engine, token, kv_head, first), size, queries, count, scores + first,
                               stride);
    for (int i = 0; i < count; i++) engine->kernels->softmax(weights[i].values, end - start, model->attention_scale);
    for (int first = 0; first < size; first += BAND) {
        engine->kernels->weigh(F16, values_at(engine, token, kv_head, start, first), end - start, weights, count,
                               mixed[0], BAND);
        for (int i = 0; i < count; i++)
            memcpy(engine->attended[token].values + (head + i) * size + first, mixed[i],
                   least(BAND, size - first) * sizeof(float));
    }
}

static void quantize_attended(void *context, int token, int thread) {
    const Engine *engine = context;
    engine->kernels->quantize(engine->attended[token], engine->model->heads * engine->model->head_size, threshold_of(engine, OUT));
}

void store_kv(Engine *engine, int count) {
    pool_run(engine->pool, store_kv_band, &(Batch){engine, count}, padded(count, BAND) / BAND);
}

void attend(Engine *engine, int count) {
    Batch batch = {engine, count};
    pool_run(engine->pool, look_back, &batch, count * engine->model->kv_heads * tiles_per_head(engine->model));
    pool_run(engine->pool, quantize_attended, engine, count);
}
