// Makes and frees an engine. Its memory is zeroed and touched lazily: decoding never pays for a batch's buffers.
#include "engine.h"

#include <stdlib.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#endif

// Hands out pieces of one allocation, with a gap after each. With no memory, it only counts.
typedef struct {
    uint8_t *memory;
    size_t used;
} Arena;

static void *take(Arena *arena, size_t count, size_t size) {
    uint8_t *piece = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += (count * size / LINE + 2) * LINE;
    if (piece) {
        ASAN_POISON_MEMORY_REGION(piece + count * size, LINE);
    }
    return piece;
}

static Row *take_rows(Arena *arena, size_t count, int size) {
    size_t whole = padded(size, BLOCK);
    Row *rows = take(arena, count, sizeof(Row));
    float *values = take(arena, count * whole, sizeof(float));
    int8_t *codes = take(arena, count * whole, 1);
    Block *blocks = take(arena, count * whole / BLOCK, sizeof(Block));
    int32_t *live = take(arena, count * (whole + SPARE), sizeof(int32_t));
    for (size_t i = 0; rows && i < count; i++)
        rows[i] = (Row){values + i * whole, codes + i * whole, blocks + i * whole / BLOCK, live + i * (whole + SPARE)};
    return rows;
}

// The most that any layer needs.
typedef struct {
    size_t qkv, attended, experts, active, neurons, gate_up, head_state;
} Needs;

static void raise_to(size_t *most, size_t value) { *most = value > *most ? value : *most; }

static Needs needs_of(const Model *model) {
    int input = model->per_layer.size;
    Needs needs = {.experts = 1, .active = 1, .neurons = input, .gate_up = padded(input, STRIP)};
    for (int i = 0; i < model->depth; i++) {
        const Layer *layer = model->layers + i;
        raise_to(&needs.qkv, layer->qkv.outputs);
        raise_to(&needs.attended, attended_size(layer));
        raise_to(&needs.head_state, head_state_size(&layer->recurrence));
        const Mlp *mlps[] = {&layer->mlp, &layer->shared};
        for (int j = 0; j < 2; j++) {
            raise_to(&needs.experts, mlps[j]->count);
            raise_to(&needs.active, mlps[j]->active);
            raise_to(&needs.neurons, mlps[j]->neurons);
            raise_to(&needs.gate_up, (size_t)mlps[j]->active * 2 * padded(mlps[j]->neurons, STRIP));
        }
    }
    return needs;
}

static size_t lay_out(Engine *engine, uint8_t *memory, size_t tokens, size_t threads) {
    const Model *model = engine->model;
    Needs needs = needs_of(model);
    size_t slots = tokens * needs.active;
    Arena arena = {memory, 0};
    engine->residual = take(&arena, tokens * model->hidden, sizeof(float));
    engine->updates = take(&arena, tokens * model->hidden, sizeof(float));
    for (int i = 0; i < ROPES; i++) engine->rope[i] = take(&arena, tokens * 2 * model->ropes[i].pairs, sizeof(float));
    engine->temperatures = take(&arena, tokens, sizeof(float));
    engine->qkv = take(&arena, tokens * needs.qkv, sizeof(float));
    engine->routing = take(&arena, tokens * padded(needs.experts, STRIP), sizeof(float));
    engine->layer_inputs = take(&arena, tokens * model->per_layer.projection.outputs, sizeof(float));
    engine->normed = take_rows(&arena, tokens, model->hidden);
    engine->attended = take_rows(&arena, tokens, needs.attended);
    engine->choices = take(&arena, slots, sizeof(Choice));
    engine->skip_states = take(&arena, tokens, sizeof(SkipState));
    engine->run_of = take(&arena, tokens, sizeof(int));
    engine->runs = take(&arena, tokens, sizeof(Run));
    engine->gates = take(&arena, slots, sizeof(float));
    engine->gate_up = take(&arena, tokens * needs.gate_up, sizeof(float));
    engine->written = take(&arena, slots * padded(model->hidden, STRIP), sizeof(float));
    engine->routed = take(&arena, slots, sizeof(Row));
    engine->activated = take_rows(&arena, slots, needs.neurons);
    engine->products = take(&arena, needs.experts, sizeof(Product));
    engine->ends = take(&arena, needs.experts, sizeof(int));
    // A thread's scratch holds attention's scores, a copy of a head's state, or a token's per-layer embeddings.
    engine->scratch_size = (size_t)TILE * scores_size(engine->context);
    raise_to(&engine->scratch_size, needs.head_state);
    raise_to(&engine->scratch_size, model->per_layer.projection.outputs);
    engine->scratch = take(&arena, threads * engine->scratch_size, sizeof(float));
    return arena.used;
}

size_t scratch_bytes(const Model *model, int tokens) { return lay_out(&(Engine){.model = model}, NULL, tokens, 0); }

Engine *engine_new(const Model *model, const Kernels *kernels, int threads, int context) {
    Engine *engine = malloc(sizeof(Engine));
    if (!engine) return NULL;
    *engine = (Engine){.model = model, .kernels = kernels, .pool = pool_new(threads), .context = context};
    engine->memory = calloc(lay_out(engine, NULL, BATCH, threads) + LINE, 1);
    if (!engine->memory || !engine->pool) {
        engine_free(engine);
        return NULL;
    }
    lay_out(engine, engine->memory + -(uintptr_t)engine->memory % LINE, BATCH, threads);
    return engine;
}

void engine_free(Engine *engine) {
    pool_free(engine->pool);
    free(engine->memory);
    free(engine);
}
