// Counts what a layer saw and what it left undone, for calibrating thresholds and for reporting on them.
#include "engine.h"
#include "layout.h"

static Tally *tally_of(const Engine *engine) { return engine->tallies + (engine->layer - engine->model->layers); }
static int bin_of(float value) { return to_bits(value) >> 19 & (BINS - 1); }

static void tally_row(const Engine *engine, Projection projection, const Matrix *matrix, Row row, float weight) {
    Tally *tally = tally_of(engine);
    bool sparse = threshold_of(engine, projection) > 0 && !is_float(matrix->panels->type);
    for (int i = 0; i < matrix->panels->inputs; i++) {
        tally->magnitudes[projection][bin_of(row.values[i] * weight)]++;
        tally->unread[projection] += sparse && !row.codes[i];
    }
}

void tally_entry(const Engine *engine, int count) {
    for (int token = 0; token < count; token++) {
        tally_of(engine)->update_ratios[bin_of(engine->skip_states[token].update_ratio)]++;
        tally_row(engine, QKV, &engine->layer->qkv, engine->normed[token], 1);
    }
}

void tally_attention(const Engine *engine, int count) {
    for (int token = 0; token < count; token++) {
        if (engine->skip_states[token].skips) continue;
        tally_of(engine)->runs++;
        tally_row(engine, OUT, &engine->layer->out, engine->attended[token], 1);
    }
}

void tally_experts(const Engine *engine, int slots) {
    tally_of(engine)->experts += slots;
    for (int expert = 0, start = 0; expert < least(64, engine->mlp->count); start = engine->ends[expert++])
        tally_of(engine)->chosen |= (uint64_t)(engine->ends[expert] > start) << expert;
    for (int slot = 0; slot < slots; slot++) {
        tally_row(engine, GATE_UP, &engine->mlp->experts->gate_up, engine->routed[slot], 1);
        tally_row(engine, DOWN, &engine->mlp->experts->down, engine->activated[slot], engine->gates[slot]);
    }
}
