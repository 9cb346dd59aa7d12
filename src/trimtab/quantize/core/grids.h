// The nearest value of each kind of grid, and the scale that fits a sub-block to it, as in `quantize/grids.py`.
#pragma once

#define MOST_WIDTH 8

static const float STRETCHES[] = {0, -1, -0.66f, -0.33f, 0.33f, 0.66f, 1, 1.5f};
static const float OVERHANGS[][2] = {{0, 0},       {-0.3f, 0}, {0, -0.3f}, {0.3f, 0},   {0, 0.3f},
                                     {0.3f, 0.3f}, {0.7f, 0},  {0, 0.7f},  {0.7f, 0.7f}};
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

INLINE bool has_offset(const Type *type) { return !type->lattice && type->lowest == 0; }

INLINE Floats nearest_value(const Type *type, Floats x) {
    if (!type->level_count) return nearest_integer(x, type->lowest, type->highest);
    Floats value = splat(type->levels[0]);
    UNROLLED for (int level = 1; level < MOST_LEVELS; level++) {
        float midpoint = (type->levels[level - 1] + type->levels[level]) / 2;
        value = choose(x >= midpoint, splat(type->levels[level]), value);
    }
    return value;
}

// Gives the cost of each half of a codeword for these magnitudes. A cost's lowest bits are replaced by its half's
// number, so that the least of several costs also says whose it is.
INLINE void half_costs(const Type *type, int size, const Floats *magnitudes, const float *importance, Floats *costs) {
    Floats by_level[MOST_WIDTH / 2][MOST_LEVELS];
    for (int i = 0; i < size; i++) {
        for (int level = 0; level < type->level_count; level++) {
            Floats error = magnitudes[i] - type->levels[level];
            by_level[i][level] = importance[i] * error * error;
        }
    }
    const uint8_t *levels = type->lattice->half_levels;
    for (int half = 0; half < type->lattice->halves; half++, levels += size) {
        Floats cost = splat(1e-30f);  // so that it is never subnormal
        UNROLLED for (int i = 0; i < size; i++) cost += by_level[i][levels[i]];
        costs[half] = (Floats)(((Ints)cost & -MOST_HALVES) | half);
    }
}

// Finds the nearest codeword exactly. For each left half, only the cheapest of the right halves that follow it counts.
INLINE void nearest_codeword(const Type *type, int size, const Floats *magnitudes, const float *importance,
                             Floats *word) {
    const Lattice *lattice = type->lattice;
    int half_size = size / 2;
    Floats left_costs[MOST_HALVES];
    Floats right_costs[MOST_HALVES];
    half_costs(type, half_size, magnitudes, importance, left_costs);
    half_costs(type, half_size, magnitudes + half_size, importance + half_size, right_costs);

    Floats least_cost = splat(FLT_MAX);
    Ints best_left = {0};
    Floats best_right = {0};
    for (int left = 0; left < lattice->halves; left++) {
        const uint8_t *partner = lattice->partners + lattice->first_partner[left];
        const uint8_t *end = lattice->partners + lattice->first_partner[left + 1];
        if (partner == end) continue;
        Floats right = right_costs[*partner];
        while (++partner < end) right = least(right, right_costs[*partner]);
        Floats cost = left_costs[left] + right;
        Ints wins = cost < least_cost;
        least_cost = least(cost, least_cost);
        best_left = (wins & left) | (~wins & best_left);
        best_right = choose(wins, right, best_right);
    }

    Ints best_right_half = (Ints)best_right & (MOST_HALVES - 1);
    for (int lane = 0; lane < WIDTH; lane++) {
        const uint8_t *left = lattice->half_levels + best_left[lane] * half_size;
        const uint8_t *right = lattice->half_levels + best_right_half[lane] * half_size;
        UNROLLED for (int i = 0; i < half_size; i++) {
            word[i][lane] = type->levels[left[i]];
            word[half_size + i][lane] = type->levels[right[i]];
        }
    }
}

// Makes the count of minus signs even, by flipping the one that costs the least.
INLINE void pair_signs(const Floats *x, const float *importance, Ints *signs) {
    Ints parity = {0};
    Ints cheapest = {0};
    Floats least_cost = splat(FLT_MAX);
    for (int i = 0; i < MOST_WIDTH; i++) {
        Floats cost = magnitude(x[i]) * importance[i];
        Ints wins = cost < least_cost;
        least_cost = least(cost, least_cost);
        cheapest = (wins & i) | (~wins & cheapest);
        parity ^= signs[i];
    }
    for (int i = 0; i < MOST_WIDTH; i++) signs[i] ^= parity & (cheapest == i);
}

// Quantizes `type->width` inputs.
static void nearest_codewords(const Type *type, const Floats *x, const float *importance, Floats *values) {
    Ints signs[MOST_WIDTH];
    Floats magnitudes[MOST_WIDTH];
    for (int i = 0; i < type->width; i++) signs[i] = (Ints)x[i] & SIGN;
    if (type->lattice->parity) pair_signs(x, importance, signs);
    for (int i = 0; i < type->width; i++) magnitudes[i] = (Floats)((Ints)x[i] ^ signs[i]);
    for (int i = 0; i < type->width; i += type->lattice->size) {
        if (type->lattice->size == 8) nearest_codeword(type, 8, magnitudes + i, importance + i, values + i);
        else nearest_codeword(type, 4, magnitudes + i, importance + i, values + i);
    }
    for (int i = 0; i < type->width; i++) values[i] = (Floats)((Ints)values[i] ^ signs[i]);
}

static Affine fit_lattice(const Type *type, const Floats *x, const float *importance) {
    float total = 0;
    for (int i = 0; i < type->inputs; i++) total += importance[i];
    Floats squares = {0};
    Floats largest = {0};
    for (int i = 0; i < type->inputs; i++) {
        squares += (importance[i] + total / type->inputs) * x[i] * x[i];
        largest = greatest(largest, magnitude(x[i]));
    }
    Floats scale = squares / (2 * total);
    for (int lane = 0; lane < WIDTH; lane++) scale[lane] = __builtin_sqrtf(scale[lane]) / type->lattice->rms;
    Floats reaching = largest / type->levels[type->level_count - 1];
    return (Affine){(scale + greatest(reaching, scale)) / 2, splat(0)};
}

// Tries the largest weight at several places near the ends of the range, each with its least-squares scale.
static Affine fit_symmetric(const Type *type, const Floats *x, const float *importance, Floats low, Floats high) {
    Floats peak = choose(-low > high, low, high);
    Floats inverse = safe_inverse(peak);
    Floats best_scale = {0};
    Floats best_gain = splat(-1);
    for (int attempt = 0; attempt < COUNT(STRETCHES) + 2; attempt++) {
        int beyond = attempt - COUNT(STRETCHES);
        float end = type->highest + beyond * type->step / 2;
        if (beyond < 0) end = type->lowest - type->step * STRETCHES[attempt];
        Floats overlap = {0};
        Floats squares = {0};
        for (int i = 0; i < type->inputs; i++) {
            Floats unit = x[i] * inverse;
            Floats value = nearest_value(type, unit * end);
            Floats weighted = value * importance[i];
            overlap += weighted * unit;
            squares += weighted * value;
        }
        Floats scale = overlap * safe_inverse(squares);
        Ints wins = scale * overlap > best_gain;
        best_gain = choose(wins, scale * overlap, best_gain);
        best_scale = choose(wins, scale, best_scale);
    }
    return (Affine){best_scale * peak, splat(0)};
}

// Does the same with both ends, for a range that has an offset.
static Affine fit_affine(const Type *type, const Floats *x, const float *importance, Floats low, Floats high) {
    float total = 0;
    for (int i = 0; i < type->inputs; i++) total += importance[i];
    low = least(low, splat(0));
    Floats inverse = safe_inverse(high - low);
    Floats mean = dot(importance, 1, x, type->inputs) / total;
    Affine best = {{0}, {0}};
    Floats best_gain = splat(-1);
    for (int attempt = 0; attempt < COUNT(OVERHANGS); attempt++) {
        float below = OVERHANGS[attempt][0];
        float above = OVERHANGS[attempt][1];
        Floats covariance = {0};
        Floats centre = {0};
        Floats squares = {0};
        for (int i = 0; i < type->inputs; i++) {
            Floats place = (x[i] - low) * inverse * (type->highest + below + above) - below;
            Floats value = nearest_integer(place, 0, type->highest);
            Floats weighted = value * (importance[i] / total);
            covariance += weighted * (x[i] - mean);
            centre += weighted;
            squares += weighted * value;
        }
        Floats scale = covariance / greatest(squares - centre * centre, splat(1e-4f));
        Ints wins = scale * covariance > best_gain;
        best_gain = choose(wins, scale * covariance, best_gain);
        best = choose_affine(wins, (Affine){scale, mean - scale * centre}, best);
    }
    return best;
}

static Affine fit(const Type *type, const Floats *x, const float *importance) {
    if (type->lattice) return fit_lattice(type, x, importance);
    Floats low = x[0];
    Floats high = x[0];
    for (int i = 1; i < type->inputs; i++) {
        low = least(low, x[i]);
        high = greatest(high, x[i]);
    }
    if (has_offset(type)) return fit_affine(type, x, importance, low, high);
    return fit_symmetric(type, x, importance, low, high);
}
