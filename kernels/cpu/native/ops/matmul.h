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
    int64_t first_task;
} Product;

typedef struct { const Product *products; int count; } Products;

INLINE Strided strided(const Batch *batch, Value value) {
    return (Strided){value.width ? row_of(batch, value, 0) : NULL, value.stride};
}

INLINE void *row_at(Strided rows, int64_t row) { return rows.first + row * rows.stride; }
INLINE int64_t panel_count(const Matrix *matrix) { return CEIL_DIV(matrix->rows, PANEL_ROWS); }

static void panel_sums(const Product *product, const Matrix *matrix, int64_t panel, int64_t first, int tokens,
                       PanelSums sums[]) {
    const void *x[BLOCK_TOKENS];
    const Strided input = is_quantized(matrix->type) ? product->quants : product->floats;
    for (int t = 0; t < tokens; t++) x[t] = row_at(input, product->sources ? product->sources[first + t] : first + t);
    const int64_t index = product->expert * panel_count(matrix) + panel;
    multiply_panel(matrix->type, matrix->data + index * panel_bytes(matrix->type, matrix->columns), matrix->columns, x,
                   tokens, sums);
    if (!matrix->bias) return;
    for (int v = 0; v < PANEL_VECTORS; v++) {
        const int64_t row = panel * PANEL_ROWS + v * LANES;
        Floats bias = load_some(matrix->bias + product->expert * matrix->rows + row, matrix->rows - row);
        for (int t = 0; t < tokens; t++) sums[t][v] += bias;
    }
}

static void product_task(const void *context, int64_t task) {
    const Products *all = context;
    const Product *product = all->products;
    while (product + 1 < all->products + all->count && product[1].first_task <= task) product++;
    task -= product->first_task;
    const int64_t panels = panel_count(product->matrix), panel = task % panels, first = task / panels * BLOCK_TOKENS;
    const int tokens = MIN(BLOCK_TOKENS, product->tokens - first);

    PanelSums sums[BLOCK_TOKENS], ups[BLOCK_TOKENS];
    panel_sums(product, product->matrix, panel, first, tokens, sums);
    if (product->up) panel_sums(product, product->up, panel, first, tokens, ups);
    for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        const int64_t row = panel * PANEL_ROWS + v * LANES, left = product->matrix->rows - row;
        Floats result = product->up ? gate(product->activation, sums[t][v], ups[t][v]) : sums[t][v];
        if (product->residual.first) result += load_some((float *)row_at(product->residual, first + t) + row, left);
        store_some((float *)row_at(product->out, first + t) + row, result, left);
    }
}

static void run_products(const Batch *batch, Product *products, int count) {
    int64_t tasks = 0;
    for (int i = 0; i < count; i++) {
        products[i].first_task = tasks;
        tasks += panel_count(products[i].matrix) * CEIL_DIV(products[i].tokens, BLOCK_TOKENS);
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
