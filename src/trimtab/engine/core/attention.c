// From a batch's normed states to its attention outputs, through the cache.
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

static size_t entry_bytes(const Model *model, const Attention *attention) {
    size_t entries = attention->head_size + padded(attention->head_size, BAND);
    return entries * float_bytes(model->cache_type) + (model->cache_type == I8 ? 2 * sizeof(float) : 0);
}

size_t position_bytes(const Model *model, const Layer *layer) {
    return layer->attention.kv_heads * entry_bytes(model, &layer->attention);
}

static bool has_kv(const Model *model, const Layer *layer) {
    return layer->mixer == ATTENTION && model->layers + layer->attention.source == layer;
}

static size_t bytes_before(const Model *model, int context, int index) {
    size_t bytes = 0;
    for (int i = 0; i < index; i++)
        if (has_kv(model, model->layers + i)) bytes += position_bytes(model, model->layers + i);
    return bytes * context;
}

size_t kv_bytes(const Model *model, int context) { return bytes_before(model, context, model->depth); }

// One head's part of a cache.
typedef struct {
    uint8_t *keys, *values;
    float *key_scales, *value_scales;
    size_t entry, size, context;  // an entry's bytes, the head's size, and the positions that there is room for
} Head;

static Head head_in(const Model *model, const Attention *attention, size_t context, const uint8_t *layer_kv,
                    int number) {
    size_t entry = float_bytes(model->cache_type), size = attention->head_size;
    uint8_t *keys = (uint8_t *)layer_kv + number * context * entry_bytes(model, attention),
            *values = keys + context * size * entry;
    float *scales = (float *)(values + context * padded(size, BAND) * entry);
    return (Head){keys, values, scales, scales + (model->cache_type == I8 ? context : 0), entry, size, context};
}

static Head head_of(const Engine *engine, int token, int number) {
    const uint8_t *layer_kv = engine->tokens[token].cache->kv + engine->offset;
    return head_in(engine->model, &engine->layer->attention, engine->context, layer_kv, number);
}

static uint8_t *key_at(Head head, size_t position) {
    return head.keys + ((position - position % BAND) * head.size + position % BAND) * head.entry;
}

static uint8_t *value_at(Head head, size_t position, size_t first) {
    return head.values + (head.context * first + position * BAND) * head.entry;
}

static void copy_head(Type type, Head to, Head from, size_t positions) {
    memcpy(to.keys, from.keys, positions * from.size * from.entry);
    for (size_t first = 0; first < from.size; first += BAND)
        memcpy(value_at(to, 0, first), value_at(from, 0, first), positions * BAND * from.entry);
    if (type != I8) return;
    memcpy(to.key_scales, from.key_scales, positions * sizeof(float));
    memcpy(to.value_scales, from.value_scales, positions * sizeof(float));
}

void copy_kv(const Model *model, int context, uint8_t *to, const uint8_t *from, int count) {
    for (int index = 0; index < model->depth; index++) {
        const Attention *attention = &model->layers[index].attention;
        size_t offset = bytes_before(model, context, index);
        for (int number = 0; has_kv(model, model->layers + index) && number < attention->kv_heads; number++)
            copy_head(model->cache_type, head_in(model, attention, context, to + offset, number),
                      head_in(model, attention, context, from + offset, number), padded(count, BAND));
    }
}

// A token's cosines and then its sines.
static float *rope_of(const Engine *engine, int token, int number) {
    return engine->rope[number] + (size_t)token * 2 * engine->model->ropes[number].pairs;
}

void compute_rope(Engine *engine, int token) {
    const Model *model = engine->model;
    int position = engine->tokens[token].position;
    for (int number = 0; number < ROPES; number++) {
        Rope rope = model->ropes[number];
        float *turns = rope_of(engine, token, number);
        for (int i = 0; i < rope.pairs; i++) {
            double angle = position * rope.frequencies[i];
            turns[i] = (float)cos(angle) * rope.gain, turns[rope.pairs + i] = (float)sin(angle) * rope.gain;
        }
    }
    int lengths = model->temperature_length ? position / model->temperature_length : 0;
    engine->temperatures[token] = 1 + model->temperature_scale * (float)log(1 + lengths);
}

INLINE void rotate(float *restrict head, const float *restrict rope, int pairs, int step, int gap) {
    for (int i = 0; i < pairs; i++) {
        float x = head[i * step], y = head[i * step + gap];
        head[i * step] = x * rope[i] - y * rope[pairs + i];
        head[i * step + gap] = x * rope[pairs + i] + y * rope[i];
    }
}

static void norm_and_rotate(const Engine *engine, int token, float *heads, int count, int stride, const float *gains) {
    const Model *model = engine->model;
    int size = engine->layer->attention.head_size, number = engine->layer->attention.rope;
    if (gains && !model->norms_heads_apart)
        engine->kernels->normalize(heads, heads, gains, count * size, model->epsilon);
    for (float *head = heads; head < heads + count * stride; head += stride) {
        if (gains && model->norms_heads_apart) engine->kernels->normalize(head, head, gains, size, model->epsilon);
        if (number == NO_ROPE) continue;
        int pairs = model->ropes[number].pairs;
        if (model->rotates_halves) rotate(head, rope_of(engine, token, number), pairs, 1, pairs);
        else rotate(head, rope_of(engine, token, number), pairs, 2, 1);
    }
}

typedef struct {
    Engine *engine;
    int count;
} Batch;

static void store_key(const Engine *engine, Head head, int position, const float *key) {
    if (engine->model->cache_type == I8) {
        float largest = largest_of(key, head.size);
        head.key_scales[position] = largest / 127;
        for (size_t i = 0; i < head.size; i++) key_at(head, position)[i * BAND] = to_code(key[i], largest);
        return;
    }
    uint16_t halves[LONGEST_HEAD], *column = (uint16_t *)key_at(head, position);
    engine->kernels->narrow(halves, key, head.size);
    for (size_t i = 0; i < head.size; i++) column[i * BAND] = halves[i];
}

static void store_value(const Engine *engine, Head head, int position, const float *value) {
    float normed[LONGEST_HEAD];
    if (engine->layer->attention.norms_values) {
        engine->kernels->normalize(normed, value, NULL, head.size, engine->model->epsilon);
        value = normed;
    }
    if (engine->model->cache_type == I8) {
        float largest = largest_of(value, head.size);
        head.value_scales[position] = largest / 127;
        for (size_t i = 0; i < head.size; i++)
            value_at(head, position, i - i % BAND)[i % BAND] = to_code(value[i], largest);
        return;
    }
    for (size_t first = 0; first < head.size; first += BAND)
        engine->kernels->narrow((uint16_t *)value_at(head, position, first), value + first,
                                least(BAND, head.size - first));
}

static int query_stride(const Attention *attention) { return attention->head_size * (attention->gated ? 2 : 1); }
static int keys_start(const Attention *attention) { return padded(attention->heads * query_stride(attention), STRIP); }

static void store_kv_token(const Engine *engine, int token) {
    const Attention *attention = &engine->layer->attention;
    int size = attention->head_size, heads = attention->kv_heads, position = engine->tokens[token].position;
    float *queries = qkv_of(engine, token);
    if (!engine->skip_states[token].skips)
        norm_and_rotate(engine, token, queries, attention->heads, query_stride(attention), attention->q_norm);
    if (!has_kv(engine->model, engine->layer)) return;
    float *keys = queries + keys_start(attention);
    float *values = attention->keys_are_values ? keys : keys + padded(heads * size, STRIP);
    for (int i = 0; i < heads; i++) store_value(engine, head_of(engine, token, i), position, values + i * size);
    norm_and_rotate(engine, token, keys, heads, size, attention->k_norm);
    for (int i = 0; i < heads; i++) store_key(engine, head_of(engine, token, i), position, keys + i * size);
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
    const Attention *attention = &engine->layer->attention;
    const Kernels *kernels = engine->kernels;
    int size = attention->head_size, start = queries[0].start, end = queries[count - 1].end;
    size_t stride = scores_size(engine->context);
    Row asked[TILE], weights[TILE];
    for (int i = 0; i < count; i++) {
        asked[i].values = qkv_of(engine, queries[i].token) + queries[i].head * query_stride(attention);
        weights[i].values = scores + i * stride + start;
    }
    for (int first = start - start % BAND; first < end; first += BAND)
        kernels->weigh(model->cache_type, key_at(head, first), size, asked, count, scores + first, stride);
    for (int i = 0; i < count; i++, scores += stride) {
        Query own = queries[i];
        if (model->cache_type == I8) scale_each(scores, head.key_scales, own.start, own.end);
        float scale = attention->scale * engine->temperatures[own.token];
        if (attention->sinks) scores[own.end] = attention->sinks[own.head] / scale;
        kernels->softmax(scores + own.start, own.end - own.start + (attention->sinks != NULL), scale);
        if (model->cache_type == I8) scale_each(scores, head.value_scales, own.start, own.end);
        memset(scores + start, 0, (own.start - start) * sizeof(float));
        memset(scores + own.end, 0, (end - own.end) * sizeof(float));
    }
    for (int first = 0; first < size; first += BAND) {
        float mixed[TILE][BAND];
        kernels->weigh(model->cache_type, value_at(head, start, first), end - start, weights, count, mixed[0], BAND);
        for (int i = 0, some = least(BAND, size - first); i < count; i++) {
            float *out = engine->attended[queries[i].token].values + queries[i].head * size + first;
            if (attention->gated) kernels->activate(out, asked[i].values + size + first, mixed[i], some, SIGMOID);
            else memcpy(out, mixed[i], some * sizeof(float));
        }
    }
}

static int queries_per_head(const Batch *batch) {
    const Attention *attention = &batch->engine->layer->attention;
    return batch->count * (attention->heads / attention->kv_heads);
}

// A task is TILE of the queries that share a KV head, token by token.
static void look_back(void *context, int task, int thread) {
    const Batch *batch = context;
    const Engine *engine = batch->engine;
    const Attention *attention = &engine->layer->attention;
    int all = queries_per_head(batch), tiles = padded(all, TILE) / TILE,
        sharing = attention->heads / attention->kv_heads;
    int kv_head = task / tiles, first = task % tiles * TILE, count = 0;
    Query queries[TILE];
    for (int i = first; i < least(all, first + TILE); i++) {
        int token = i / sharing, end = engine->tokens[token].position + 1;
        int start = attention->window && end > attention->window ? end - attention->window : 0;
        if (!engine->skip_states[token].skips)
            queries[count++] = (Query){token, kv_head * sharing + i % sharing, start, end};
    }
    float *scores = scratch_of(engine, thread);
    for (int from = 0, to = 0; from < count; from = to) {
        while (to < count && engine->tokens[queries[to].token].cache == engine->tokens[queries[from].token].cache) to++;
        attend_together(engine, head_of(engine, queries[from].token, kv_head), queries + from, to - from, scores);
    }
}

static Matrix without_queries(const Attention *attention, Matrix qkv) {
    while (qkv.count && qkv.panels->first + qkv.panels->width <= keys_start(attention)) qkv.panels++, qkv.count--;
    return qkv;
}

void attend(Engine *engine, int count, bool all_skip) {
    const Attention *attention = &engine->layer->attention;
    Matrix qkv = all_skip ? without_queries(attention, engine->layer->qkv) : engine->layer->qkv;
    Batch batch = {engine, count};
    engine->offset = bytes_before(engine->model, engine->context, attention->source);
    multiply_rows(engine, &qkv, engine->normed, count, threshold_of(engine, QKV) > 0, engine->qkv);
    pool_run(engine->pool, store_kv_band, &batch, padded(count, BAND) / BAND);
    if (all_skip) return;
    pool_run(engine->pool, look_back, &batch, attention->kv_heads * (padded(queries_per_head(&batch), TILE) / TILE));
}
