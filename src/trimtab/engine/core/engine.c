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

static size_t lay_out(Engine *engine, uint8_t *memory, size_t tokens, size_t threads) {
    const Model *model = engine->model;
    size_t slots = tokens * model->active;
    Arena arena = {memory, 0};
    engine->residual = take(&arena, tokens * model->hidden, sizeof(float));
    engine->rope = take(&arena, tokens * 2 * model->rotated, sizeof(float));
    engine->qkv = take(&arena, tokens * qkv_size(model), sizeof(float));
    engine->routing = take(&arena, tokens * routing_size(model), sizeof(float));
    engine->normed = take_rows(&arena, tokens, model->hidden);
    engine->attended = take_rows(&arena, tokens, model->heads * model->head_size);
    engine->choices = take(&arena, slots, sizeof(Choice));
    engine->skip_states = take(&arena, tokens, sizeof(SkipState));
    engine->gates = take(&arena, slots, sizeof(float));
    engine->gate_up = take(&arena, slots * 2 * padded(model->neurons, STRIP), sizeof(float));
    engine->written = take(&arena, slots * padded(model->hidden, STRIP), sizeof(float));
    engine->routed = take(&arena, slots, sizeof(Row));
    engine->activated = take_rows(&arena, slots, model->neurons);
    engine->products = take(&arena, model->experts, sizeof(Product));
    engine->ends = take(&arena, model->experts, sizeof(int));
    engine->scores = take(&arena, threads * TILE * scores_size(engine->context), sizeof(float));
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
