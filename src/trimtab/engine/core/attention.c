// From a batch's Q, K and V to its attention outputs, through the cache.
//
// The cache is half precision, or int8. Each head's keys and values are laid out as float matrices (layout.h), so that
// the kernel for float weights does both products:
//
//     keys    [context / BAND][head_size][BAND]    outputs are positions
//     values  [head_size / BAND][context][BAND]    inputs are positions
//     scales  [2][context]                         floats, for int8 only: the keys', and the values'
//
// A position's entries are overwritten when it is run again, and nothing past a token's own is used. That is all that
// rewinding needs.
#include <math.h>

#include "engine.h"

static size_t head_bytes(const Model *model, int context) {
    size_t entries = (model->head_size + padded(model->head_size, BAND)) * float_bytes(model->cache_type);
    return context * (entries + (model->cache_type == I8 ? 2 * sizeof(float) : 0));
}

size_t cache_bytes(const Model *model, int context) {
    return (size_t)model->depth * model->kv_heads * head_bytes(model, context);
}

// One head's part of a cache.
typedef struct {
    uint8_t *keys, *values;
    float *key_scales, *value_scales;
    size_t entry, size, context;  // an entry's bytes, the head's size, and the positions that there is room for
} Head;

static Head head_in(const Model *model, int context, const uint8_t *cache, size_t heads_before) {
    size_t entry = float_bytes(model->cache_type), size = model->head_size;
    uint8_t *keys = (uint8_t *)cache + heads_before * head_bytes(model, context),
            *values = keys + context * size * entry;
    float *scales = (float *)(values + (size_t)context * padded(size, BAND) * entry);
    return (Head){keys, values, scales, scales + (model->cache_type == I8 ? context : 0), entry, size, context};
}

static Head head_of(const Engine *engine, int token, int head) {
    const Model *model = engine->model;
    return head_in(model, engine->context, engine->tokens[token].cache,
                   (engine->layer - model->layers) * model->kv_heads + head);
}

static uint8_t *key_at(Head head, size_t position) {
    return head.keys + ((position - position % BAND) * head.size + position % BAND) * head.entry;
}

static uint8_t *value_at(Head head, size_t position, size_t first) {
    return head.values + (head.context * first + position * BAND) * head.entry;
}

void copy_cache(const Model *model, int context, uint8_t *to, const uint8_t *from, int count) {
    size_t positions = padded(count, BAND);
    for (int number = 0; number < model->depth * model->kv_heads; number++) {
        Head copy = head_in(model, context, to, number), head = head_in(model, context, from, number);
        memcpy(copy.keys, head.keys, positions * head.size * head.entry);
        for (size_t first = 0; first < head.size; first += BAND)
            memcpy(value_at(copy, 0, first), value_at(head, 0, first), positions * BAND * head.entry);
        if (model->cache_type != I8) continue;
        memcpy(copy.key_scales, head.key_scales, positions * sizeof(float));
        memcpy(copy.value_scales, head.value_scales, positions * sizeof(float));
    }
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

static void store_halves(const Kernels *kernels, Head head, int position, const float *key, const float *value) {
    uint16_t halves[BAND], *column = (uint16_t *)key_at(head, position);
    for (size_t first = 0; first < head.size; first += BAND) {
        int some = least(BAND, head.size - first);
        kernels->narrow((uint16_t *)value_at(head, position, first), value + first, some);
        kernels->narrow(halves, key + first, some);
        for (int i = 0; i < some; i++) column[(first + i) * BAND] = halves[i];
    }
}

static void store_bytes(Head head, int position, const float *key, const float *value) {
    float largest_key = largest_of(key, head.size), largest_value = largest_of(value, head.size);
    head.key_scales[position] = largest_key / 127, head.value_scales[position] = largest_value / 127;
    for (size_t i = 0; i < head.size; i++) {
        key_at(head, position)[i * BAND] = to_code(key[i], largest_key);
        value_at(head, position, i - i % BAND)[i % BAND] = to_code(value[i], largest_value);
    }
}

static void store_kv_token(const Engine *engine, int token) {
    const Model *model = engine->model;
    int size = model->head_size, position = engine->tokens[token].position;
    float *queries = engine->qkv + (size_t)token * qkv_size(model);
    float *keys = queries + padded(model->heads * size, STRIP), *values = keys + padded(model->kv_heads * size, STRIP);
    if (!engine->skip_states[token].skips) norm_and_rotate(engine, token, queries, model->heads, engine->layer->q_norm);
    norm_and_rotate(engine, token, keys, model->kv_heads, engine->layer->k_norm);
    for (int number = 0; number < model->kv_heads; number++, keys += size, values += size) {
        Head head = head_of(engine, token, number);
        if (model->cache_type == I8) store_bytes(head, position, keys, values);
        else store_halves(engine->kernels, head, position, keys, values);
    }
}

// A task is BAND neighbouring tokens, whose keys share cache lines.
static void store_kv_band(void *context, int band, int thread) {
    const Batch *batch = context;
    for (int token = band * BAND; token < least(batch->count, (band + 1) * BAND); token++)
        store_kv_token(batch->engine, token);
}

// One of a token's query heads, and the positions that it sees.
typedef struct {
    int token, head, start, end;
} Query;

static void scale_each(float *restrict values, const float *restrict scales, int start, int end) {
    for (int i = start; i < end; i++) values[i] *= scales[i];
}

// Neighbouring queries of one sequence read its keys and values once. Where only the others see, a query's weights are
// zeros, which leave its sums as they are.
static void attend_together(const Engine *engine, Head head, const Query *queries, int count, float *scores) {
    const Model *model = engine->model;
    const Kernels *kernels = engine->kernels;
    int size = model->head_size, start = queries[0].start, end = queries[count - 1].end;
    size_t stride = scores_size(engine->context);
    Row asked[TILE], weights[TILE];
    for (int i = 0; i < count; i++) {
        asked[i].values = engine->qkv + (size_t)queries[i].token * qkv_size(model) + queries[i].head * size;
        weights[i].values = scores + i * stride + start;
    }
    for (int first = start - start % BAND; first < end; first += BAND)
        kernels->weigh(model->cache_type, key_at(head, first), size, asked, count, scores + first, stride);
    for (int i = 0; i < count; i++, scores += stride) {
        Query own = queries[i];
        if (model->cache_type == I8) scale_each(scores, head.key_scales, own.start, own.end);
        kernels->softmax(scores + own.start, own.end - own.start, model->attention_scale);
        if (model->cache_type == I8) scale_each(scores, head.value_scales, own.start, own.end);
        memset(scores + start, 0, (own.start - start) * sizeof(float));
        memset(scores + own.end, 0, (end - own.end) * sizeof(float));
    }
    for (int first = 0; first < size; first += BAND) {
        float mixed[TILE][BAND];
        kernels->weigh(model->cache_type, value_at(head, start, first), end - start, weights, count, mixed[0], BAND);
        for (int i = 0; i < count; i++)
            memcpy(engine->attended[queries[i].token].values + queries[i].head * size + first, mixed[i],
                   least(BAND, size - first) * sizeof(float));
    }
}

static int queries_per_head(const Batch *batch) {
    return batch->count * (batch->engine->model->heads / batch->engine->model->kv_heads);
}

// A task is TILE of the queries that share a KV head, token by token.
static void look_back(void *context, int task, int thread) {
    const Batch *batch = context;
    const Engine *engine = batch->engine;
    const Model *model = engine->model;
    int all = queries_per_head(batch), tiles = padded(all, TILE) / TILE, sharing = model->heads / model->kv_heads;
    int kv_head = task / tiles, first = task % tiles * TILE, count = 0;
    Query queries[TILE];
    for (int i = first; i < least(all, first + TILE); i++) {
        int token = i / sharing, end = engine->tokens[token].position + 1;
        int start = engine->layer->local && end > model->window ? end - model->window : 0;
        if (!engine->skip_states[token].skips)
            queries[count++] = (Query){token, kv_head * sharing + i % sharing, start, end};
    }
    float *scores = engine->scores + (size_t)thread * TILE * scores_size(engine->context);
    for (int from = 0, to = 0; from < count; from = to) {
        while (to < count && engine->tokens[queries[to].token].cache == engine->tokens[queries[from].token].cache) to++;
        attend_together(engine, head_of(engine, queries[from].token, kv_head), queries + from, to - from, scores);
    }
}

static void quantize_attended(void *context, int token, int thread) {
    const Engine *engine = context;
    engine->kernels->quantize(engine->attended[token], engine->model->heads * engine->model->head_size,
                              threshold_of(engine, OUT));
}

void store_kv(Engine *engine, int count) {
    pool_run(engine->pool, store_kv_band, &(Batch){engine, count}, padded(count, BAND) / BAND);
}

void attend(Engine *engine, int count) {
    Batch batch = {engine, count};
    pool_run(engine->pool, look_back, &batch,
             engine->model->kv_heads * (padded(queries_per_head(&batch), TILE) / TILE));
    pool_run(engine->pool, quantize_attended, engine, count);
}
