// Shares matrix products among the threads, a panel to a task.
#include "engine.h"
#include "layout.h"

static void multiply_panel(const Kernels *kernels, const Product *product, const Panel *panel) {
    size_t stride = product->matrix->outputs;
    float *out = product->out + panel->first;
    if (is_float(panel->type)) {
        for (int first = 0; first < panel->width; first += BAND)
            kernels->weigh(panel->type, band_at(panel, first), panel->inputs, product->rows, product->count,
                           out + first, stride);
    } else if (product->sparse && product->count == 1 &&
               !is_interleaved(panel->type)) {  // several rows between them need almost every weight
        kernels->multiply_live(panel, *product->rows, out);
    } else {
        kernels->multiply(panel, product->rows, product->count, out, stride);
    }
    const float *bias = product->matrix->bias;
    for (int row = 0; bias && row < product->count; row++)
        for (int i = 0; i < panel->width; i++) out[row * stride + i] += bias[panel->first + i];
}

// A layer's experts all have the same number of panels.
static void multiply_task(void *context, int task, int thread) {
    const Engine *engine = context;
    int panels = engine->products->matrix->count;
    const Product *product = engine->products + task / panels;
    multiply_panel(engine->kernels, product, product->matrix->panels + task % panels);
}

void multiply_rows(Engine *engine, const Matrix *matrix, const Row *rows, int count, bool sparse, float *out) {
    engine->products[0] = (Product){matrix, rows, count, sparse, out};
    pool_run(engine->pool, multiply_task, engine, matrix->count);
}

void multiply_experts(Engine *engine, Projection projection, const Row *rows, float *out) {
    bool sparse = threshold_of(engine, projection) > 0;
    Product *product = engine->products;
    for (int number = 0, start = 0; number < engine->mlp->count; start = engine->ends[number++]) {
        const Expert *expert = engine->mlp->experts + number;
        const Matrix *matrix = projection == DOWN ? &expert->down : &expert->gate_up;
        if (engine->ends[number] > start)
            *product++ = (Product){matrix, rows + start, engine->ends[number] - start, sparse,
                                   out + (size_t)start * matrix->outputs};
    }
    pool_run(engine->pool, multiply_task, engine, (int)(product - engine->products) * engine->products->matrix->count);
}
