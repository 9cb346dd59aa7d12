// Quantizes a sub-block, with a row of the matrix in each vector lane. Define WIDTH and `least`, and include this.
#include "lanes.h"
#include "grids.h"

#define FLOAT_LEVEL 0.02f

// One tile of a matrix's rows, with what they share.
typedef struct {
    const Type *type;
    Floats weights[MOST_INPUTS];
    const float *importance, *factor, *feedback;
} Tile;

// Returns the storable scale and offset that are `nudge` levels from the fitted ones.
INLINE Affine candidate(const Type *type, Affine fitted, Affine block, int nudge, int reach) {
    if (!type->scale_count) {
        float factor = 1 + nudge * FLOAT_LEVEL;
        return (Affine){as_half(fitted.scale * factor), as_half(fitted.offset * factor)};
    }
    Floats level = (fitted.scale * safe_inverse(block.scale) - type->first_scale) / type->scale_step;
    level = nearest_integer(level, reach, type->scale_count - 1 - reach);
    Floats scale = block.scale * (type->first_scale + type->scale_step * (level + (float)nudge));
    if (!has_offset(type)) return (Affine){scale, fitted.offset};

    Floats offset = fitted.offset + (fitted.scale - scale) * type->highest / 2;  // which keeps the middle of the range
    Floats sub_min = nearest_integer(offset * safe_inverse(block.offset), 0, type->scale_count - 1);
    return (Affine){scale, block.offset * sub_min};
}

// Quantizes the inputs in order, each aimed to cancel the errors before it. Returns the loss.
static Floats quantize_with(const Tile *tile, Affine affine, Floats *values) {
    const Type *type = tile->type;
    int inputs = type->inputs;
    Floats inverse = safe_inverse(affine.scale);
    Floats errors[MOST_INPUTS];
    for (int i = 0; i < inputs; i++) errors[i] = tile->weights[i] - affine.offset;

    for (int start = 0; start < inputs; start += type->width) {
        Floats targets[MOST_WIDTH];
        for (int i = 0; i < type->width; i++) {
            Floats target = errors[start + i];
            if (tile->feedback) target += dot(tile->feedback + (start + i) * inputs, 1, errors, start);
            targets[i] = target * inverse;
        }
        if (type->lattice) nearest_codewords(type, targets, tile->importance + start, values + start);
        else values[start] = nearest_value(type, targets[0]);
        for (int i = start; i < start + type->width; i++) errors[i] -= values[i] * affine.scale;
    }

    Floats loss = {0};
    for (int i = 0; i < inputs; i++) {
        Floats weighted = tile->factor ? dot(tile->factor + i, inputs, errors, i + 1) : errors[i];
        loss += weighted * weighted;
    }
    return loss;
}

// Tries the scales near the fitted one, the nearest first, and returns each row's best.
static Affine quantize_tile(const Tile *tile, Affine fitted, Affine block, int reach, Floats *values) {
    Affine best = candidate(tile->type, fitted, block, 0, reach);
    Floats least_loss = quantize_with(tile, best, values);
    for (int attempt = 1; attempt <= 2 * reach; attempt++) {
        int nudge = attempt % 2 ? (attempt + 1) / 2 : -attempt / 2;
        Affine tried = candidate(tile->type, fitted, block, nudge, reach);
        Floats tried_values[MOST_INPUTS];
        Floats loss = quantize_with(tile, tried, tried_values);
        Ints wins = loss < least_loss;
        least_loss = choose(wins, loss, least_loss);
        best = choose_affine(wins, tried, best);
        for (int i = 0; i < tile->type->inputs; i++) values[i] = choose(wins, tried_values[i], values[i]);
    }
    return best;
}

static void run_tile(const SubBlock *work, size_t matrix, size_t first_row) {
    size_t inputs = work->type->inputs;
    size_t rows = work->rows;
    size_t lanes = rows - first_row < WIDTH ? rows - first_row : WIDTH;
    size_t weights_at = matrix * inputs * rows + first_row;
    size_t scales_at = matrix * rows + first_row;

    Tile tile = {.type = work->type};
    tile.importance = work->importance + matrix * inputs;
    tile.factor = work->factor ? work->factor + matrix * inputs * inputs : NULL;
    tile.feedback = work->feedback ? work->feedback + matrix * inputs * inputs : NULL;
    for (size_t i = 0; i < inputs; i++) tile.weights[i] = load_lanes(work->weights + weights_at + i * rows, lanes);

    Affine affine = fit(tile.type, tile.weights, tile.importance);
    if (work->values) {
        Affine block;
        block.scale = load_lanes(work->block_scale + scales_at, lanes);
        block.offset = load_lanes(work->block_min + scales_at, lanes);
        Floats values[MOST_INPUTS];
        affine = quantize_tile(&tile, affine, block, work->reach, values);
        for (size_t i = 0; i < inputs; i++) store_lanes(work->values + weights_at + i * rows, values[i], lanes);
    }
    store_lanes(work->scale + scales_at, affine.scale, lanes);
    store_lanes(work->offset + scales_at, affine.offset, lanes);
}

static void run(const SubBlock *work, int part, int parts) {
    size_t tiles_per_matrix = (work->rows + WIDTH - 1) / WIDTH;
    size_t tiles = tiles_per_matrix * work->matrices;
    for (size_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; tile++)
        run_tile(work, tile / tiles_per_matrix, tile % tiles_per_matrix * WIDTH);
}
