// The layers that keep a state in place of keys and values: LFM2's gated short convolution, and the gated delta net
// (Yang et al., 2024). Prefill and decoding run the same recurrence, a token at a time, so they give the same bits.
//
// A layer's part of a cache is floats:
//
//     history  [UNDOABLE + taps][remembered]             a ring of what `qkv` gave at the latest positions
//     states   [heads][head_size / BAND][head_size][BAND]  a delta net's, as float matrices from keys to values
//
// A state cannot forget a token, so it takes in only the first `settles` positions. Later ones run on a copy, which is
// thrown away, and the next call runs them again from the history if they are still in the sequence. So a sequence can
// be rewound to any length from `settled` up, and a draft costs no snapshot.
#include <math.h>

#include "engine.h"

// Where the parts of `qkv` start. All that comes before the gate is remembered.
static int second_part(const Layer *layer) { return padded(layer->recurrence.channels, STRIP); }
static int steps_start(const Layer *layer) { return second_part(layer) + padded(layer->recurrence.heads, STRIP); }
static size_t remembered(const Layer *layer) {
    if (layer->mixer == SHORT_CONV) return 2 * second_part(layer);
    if (layer->recurrence.grouped) return second_part(layer) + padded(2 * layer->recurrence.heads, STRIP);
    return steps_start(layer) + padded(layer->recurrence.heads, STRIP);
}

// Where a value head has its key head among those, and its two scalars in `qkv`.
typedef struct {
    int key_head, strength, time;
} HeadPlaces;

static HeadPlaces places_of(const Layer *layer, int head) {
    const Recurrence *net = &layer->recurrence;
    if (!net->grouped) return (HeadPlaces){head % net->key_heads, second_part(layer) + head, steps_start(layer) + head};
    int group = net->heads / net->key_heads;
    int strength = second_part(layer) + head / group * 2 * group + head % group;
    return (HeadPlaces){head / group, strength, strength + group};
}

static int ring_size(const Layer *layer) { return UNDOABLE + layer->recurrence.taps; }

static size_t floats_before(const Model *model, int index) {
    size_t floats = 0;
    for (int i = 0; i < index; i++) {
        const Layer *layer = model->layers + i;
        if (layer->mixer == ATTENTION) continue;
        floats += ring_size(layer) * remembered(layer) + layer->recurrence.heads * head_state_size(&layer->recurrence);
    }
    return floats;
}

size_t recurrent_bytes(const Model *model) { return floats_before(model, model->depth) * sizeof(float); }

static float *history_at(const Engine *engine, const Run *run, int position) {
    return run->cache->recurrent + engine->offset + position % ring_size(engine->layer) * remembered(engine->layer);
}

static float *state_of(const Engine *engine, const Run *run, int head) {
    const Layer *layer = engine->layer;
    return history_at(engine, run, 0) + ring_size(layer) * remembered(layer) +
           head * head_state_size(&layer->recurrence);
}

static const float *qkv_at(const Engine *engine, const Run *run, int position) {
    return position < run->start ? history_at(engine, run, position)
                                 : qkv_of(engine, run->token + position - run->start);
}

void find_runs(Engine *engine, int count) {
    engine->run_count = 0;
    for (int i = 0; i < count; i++) {
        Token token = engine->tokens[i];
        if (!i || token.cache != engine->tokens[i - 1].cache)
            engine->runs[engine->run_count++] = (Run){token.cache, i, token.position, token.position};
        engine->run_of[i] = engine->run_count - 1;
        engine->runs[engine->run_count - 1].end++;
    }
}

static int settled_after(const Run *run) { return least(run->cache->settles, run->end); }

void settle(const Engine *engine) {
    for (int i = 0; i < engine->run_count; i++) engine->runs[i].cache->settled = settled_after(engine->runs + i);
}

// A causal convolution of some channels, each by itself. A short convolution's input is the product of two parts.
static void convolve(const Engine *engine, const Run *run, int position, int first, int count, float *restrict out) {
    const Layer *layer = engine->layer;
    int taps = layer->recurrence.taps;
    memset(out, 0, count * sizeof(float));
    for (int back = least(taps - 1, position); back >= 0; back--) {
        const float *weights = layer->recurrence.conv + (size_t)(taps - 1 - back) * layer->recurrence.channels + first;
        const float *inputs = qkv_at(engine, run, position - back) + first, *factors = inputs + second_part(layer);
        if (layer->mixer == SHORT_CONV)
            for (int i = 0; i < count; i++) out[i] += weights[i] * (inputs[i] * factors[i]);
        else
            for (int i = 0; i < count; i++) out[i] += weights[i] * inputs[i];
    }
}

static void run_short_conv(void *context, int token, int thread) {
    const Engine *engine = context;
    int channels = engine->layer->recurrence.channels;
    float *out = engine->attended[token].values;
    const float *gates = qkv_of(engine, token) + remembered(engine->layer);
    convolve(engine, engine->runs + engine->run_of[token], engine->tokens[token].position, 0, channels, out);
    for (int i = 0; i < channels; i++) out[i] *= gates[i];
}

// What one position gives one head of a delta net.
typedef struct {
    float query[LONGEST_HEAD], key[LONGEST_HEAD], value[LONGEST_HEAD];
    float strength, decay;
} Step;

// The convolution and SiLU of a head's worth of channels. Heads count through the queries, keys and values.
static void read_head(const Engine *engine, const Run *run, int position, int head, float *out) {
    int size = engine->layer->recurrence.head_size;
    float convolved[LONGEST_HEAD];
    convolve(engine, run, position, head * size, size, convolved);
    engine->kernels->activate(out, convolved, convolved, size, SIGMOID);
}

static void set_length(const Engine *engine, float *values, int size, float length) {
    float scale = length / sqrtf(size);
    engine->kernels->normalize(values, values, NULL, size, engine->model->epsilon / size);
    for (int i = 0; i < size; i++) values[i] *= scale;
}

// The two scalars are made in doubles, so that any C library rounds them alike.
static void read_step(const Engine *engine, const Run *run, int position, int head, Step *step) {
    const Recurrence *net = &engine->layer->recurrence;
    HeadPlaces places = places_of(engine->layer, head);
    read_head(engine, run, position, places.key_head, step->query);
    read_head(engine, run, position, net->key_heads + places.key_head, step->key);
    read_head(engine, run, position, 2 * net->key_heads + head, step->value);
    set_length(engine, step->query, net->head_size, 1 / sqrtf(net->head_size));
    set_length(engine, step->key, net->head_size, 1);
    const float *qkv = qkv_at(engine, run, position);
    double time = qkv[places.time] + net->step_biases[head];
    double power = net->decay_rates[head] * (time > 20 ? time : log1p(exp(time)));
    step->decay = exp(power < -60 ? -60 : power);  // a subnormal would be slow
    step->strength = 1 / (1 + exp(-qkv[places.strength]));
}

// S' = decay S + k d, where d = strength (v - decay k S). The output, q S', is found from the old state as well, so
// that one pass over it serves both products.
static void delta_rule(const Kernels *kernels, float *state, int size, Step *step, float *out) {
    Row rows[] = {{.values = step->key}, {.values = step->query}};
    float overlap = dot(step->query, step->key, size);
    for (int first = 0; first < size; first += BAND, state += size * BAND) {
        float recalled[2][BAND], delta[BAND] = {0};
        kernels->weigh(F32, state, size, rows, 2, recalled[0], BAND);
        for (int i = 0; i < least(BAND, size - first); i++) {
            delta[i] = step->strength * (step->value[first + i] - step->decay * recalled[0][i]);
            out[first + i] = step->decay * recalled[1][i] + overlap * delta[i];
        }
        kernels->decay_and_add(state, step->decay, step->key, delta, size);
    }
}

// A task is one head of one sequence, through all of its positions that are not settled.
static void run_delta_net(void *context, int task, int thread) {
    const Engine *engine = context;
    const Recurrence *net = &engine->layer->recurrence;
    const Run *run = engine->runs + task / net->heads;
    int head = task % net->heads, size = net->head_size;
    float *state = state_of(engine, run, head), out[LONGEST_HEAD];
    size_t bytes = head_state_size(net) * sizeof(float);
    if (!run->cache->settled) memset(state, 0, bytes);
    for (int position = run->cache->settled; position < run->end; position++) {
        if (position == run->cache->settles) state = memcpy(scratch_of(engine, thread), state, bytes);
        Step step;
        read_step(engine, run, position, head, &step);
        delta_rule(engine->kernels, state, size, &step, out);
        if (position < run->start) continue;
        int token = run->token + position - run->start;
        const float *gates = qkv_of(engine, token) + remembered(engine->layer) + head * size;
        engine->kernels->normalize(out, out, net->norm, size, engine->model->epsilon);
        engine->kernels->activate(engine->attended[token].values + head * size, gates, out, size, SILU);
    }
}

// It keeps the positions that are not settled, and those before them that a convolution reaches.
static void remember(void *context, int token, int thread) {
    const Engine *engine = context;
    const Run *run = engine->runs + engine->run_of[token];
    int position = engine->tokens[token].position;
    if (position > settled_after(run) - engine->layer->recurrence.taps)
        memcpy(history_at(engine, run, position), qkv_of(engine, token), remembered(engine->layer) * sizeof(float));
}

void recur(Engine *engine, int count) {
    const Layer *layer = engine->layer;
    engine->offset = floats_before(engine->model, layer - engine->model->layers);
    multiply_rows(engine, &layer->qkv, engine->normed, count, threshold_of(engine, QKV) > 0, engine->qkv);
    if (layer->mixer == SHORT_CONV) pool_run(engine->pool, run_short_conv, engine, count);
    else pool_run(engine->pool, run_delta_net, engine, engine->run_count * layer->recurrence.heads);
    pool_run(engine->pool, remember, engine, count);
}
