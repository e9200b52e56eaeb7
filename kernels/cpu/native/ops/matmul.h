/* Matrix products: shared out by panel, with the bias, gate and residual applied while the sums are at hand. */
#pragma once
#include "panel.h"

enum { BLOCK_TOKENS = 128 }; /* their activations stay in the second-level cache while the panels pass */

/* Rows at a fixed distance. */
typedef struct { char *first; int64_t stride; } Strided;

typedef struct {
    const Matrix *matrix, *up; /* `up` may be NULL */
    Activation activation;
    int64_t expert, tokens;
    Strided floats, quants, residual, out;
    const int32_t *sources; /* the input row of each token, if they are not in order */
    int64_t first_task, tasks_per_block;
} Product;

typedef struct { const Product *products; int count; } Products;

INLINE Strided strided(const Batch *batch, Value value) {
    return (Strided){value.width ? row_of(batch, value, 0) : NULL, value.stride};
}

INLINE void *row_at(Strided rows, int64_t row) { return rows.first + row * rows.stride; }
INLINE int64_t panel_count(const Matrix *matrix) { return CEIL_DIV(matrix->rows, PANEL_ROWS); }

/* A task multiplies one or two panels: a gate's and its `up`, or for a lone token two of one matrix, far apart. */
typedef struct { const Matrix *matrix; int64_t panel; } Part;

static void multiply_parts(const Product *product, const Part *parts, int count, int64_t first, int tokens,
                           PanelSums sums[]) {
    const uint8_t *panels[2];
    const void *x[2][BLOCK_TOKENS];
    for (int i = 0; i < count; i++) {
        const Matrix *matrix = parts[i].matrix;
        const Strided input = is_quantized(matrix->type) ? product->quants : product->floats;
        const int64_t index = product->expert * panel_count(matrix) + parts[i].panel;
        panels[i] = matrix->data + index * panel_bytes(matrix->type, matrix->columns);
        for (int t = 0; t < tokens; t++)
            x[i][t] = row_at(input, product->sources ? product->sources[first + t] : first + t);
    }
    const int64_t type = parts[0].matrix->type;
    if (tokens == 1 && parts[count - 1].matrix->type == type)
        TYPE_KERNELS[type].stream(parts[0].matrix, panels, count, x[0][0], sums);
    else
        for (int i = 0; i < count; i++)
            multiply_panel(parts[i].matrix, panels[i], x[i], tokens, sums + i * tokens);
}

static void scale_and_bias(const Product *product, Part part, int tokens, PanelSums sums[]) {
    for (int t = 0; part.matrix->scale && t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] *= part.matrix->scale[product->expert];
    for (int v = 0; part.matrix->bias && v < PANEL_VECTORS; v++) {
        const int64_t rows = part.matrix->rows, row = part.panel * PANEL_ROWS + v * LANES;
        const Floats bias = load_some(part.matrix->bias + product->expert * rows + row, rows - row);
        for (int t = 0; t < tokens; t++) sums[t][v] += bias;
    }
}

/* For a gate, the sums of `up` follow its own. */
static void store_results(const Product *product, int64_t panel, int64_t first, int tokens, const PanelSums sums[]) {
    for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        const int64_t row = panel * PANEL_ROWS + v * LANES, left = product->matrix->rows - row;
        Floats result = product->up ? gate(product->activation, sums[t][v], sums[tokens + t][v]) : sums[t][v];
        if (product->residual.first) result += load_some((float *)row_at(product->residual, first + t) + row, left);
        store_some((float *)row_at(product->out, first + t) + row, result, left);
    }
}

static void product_task(const void *context, int64_t task) {
    const Products *all = context;
    const Product *product = all->products;
    while (product + 1 < all->products + all->count && product[1].first_task <= task) product++;
    task -= product->first_task;
    const int64_t panel = task % product->tasks_per_block, first = task / product->tasks_per_block * BLOCK_TOKENS;
    const int tokens = MIN(BLOCK_TOKENS, product->tokens - first);
    const Part parts[2] = {
        {product->matrix, panel},
        product->up ? (Part){product->up, panel} : (Part){product->matrix, panel + product->tasks_per_block},
    };
    const int count = parts[1].panel < panel_count(product->matrix) ? 2 : 1;

    PanelSums sums[2 * BLOCK_TOKENS];
    multiply_parts(product, parts, count, first, tokens, sums);
    for (int i = 0; i < count; i++) scale_and_bias(product, parts[i], tokens, sums + i * tokens);
    for (int i = 0; i < (product->up ? 1 : count); i++)
        store_results(product, parts[i].panel, first, tokens, sums + i * tokens);
}

static void run_products(const Batch *batch, Product *products, int count) {
    int64_t panels = 0, tasks = 0;
    for (int i = 0; i < count; i++) panels += panel_count(products[i].matrix);
    const int enough_to_pair = panels >= 2 * TASKS_PER_THREAD * thread_count(batch->threads);
    for (Product *product = products; product < products + count; product++) {
        const int paired = enough_to_pair && product->tokens == 1 && !product->up;
        product->first_task = tasks;
        product->tasks_per_block = CEIL_DIV(panel_count(product->matrix), paired ? 2 : 1);
        tasks += product->tasks_per_block * CEIL_DIV(product->tokens, BLOCK_TOKENS);
    }
    parallel_for(batch->threads, tasks, product_task, &(Products){products, count});
}

static void run_project(const Batch *batch, const ProjectOp *op) {
    Product products[MAX_PROJECTIONS];
    for (int i = 0; i < op->count; i++) {
        const Projection *projection = &op->projections[i];
        products[i] = (Product){
            .matrix = &projection->matrix,
            .up = projection->up.data ? &projection->up : NULL,
            .activation = projection->activation,
            .tokens = row_count(batch, projection->out),
            .floats = strided(batch, op->x.floats),
            .quants = strided(batch, op->x.quants),
            .residual = strided(batch, projection->residual),
            .out = strided(batch, projection->out),
        };
    }
    run_products(batch, products, op->count);
}
