/* Matrix products: shared out by panel, with the bias, gate and residual applied while the sums are at hand. */
#pragma once
#include "panel.h"

enum { RUN_PANELS = 32 }; /* the most neighbours that a lone stream reads without a pause */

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

INLINE int matrix_count(const Product *product) { return product->up ? 2 : 1; }
INLINE int64_t block_count(const Product *product) { return CEIL_DIV(product->tokens, BLOCK_TOKENS); }
INLINE int64_t panel_count(const Matrix *matrix) { return CEIL_DIV(matrix->rows, PANEL_ROWS); }

/* A task multiplies the panels of one tile or of one set of streams, which lie far apart. Each panel of a gate is
   followed by the same one of its `up`. A lone stream joins neighbouring tasks: see `stream_run`. */
typedef struct { const Matrix *matrix; int64_t panel; } Part;

/* How many times a stream must pass over each slice, or 0 if the product is not for a stream. */
INLINE int stream_passes(const Product *product) {
    const WeightType type = product->matrix->type;
    const int64_t passes = CEIL_DIV(product->tokens, streamed_tokens(type));
    return passes <= most_passes(type) && (!product->up || product->up->type == type) ? passes : 0;
}

INLINE int pass_tokens(const Product *product) { return CEIL_DIV(product->tokens, stream_passes(product)); }

INLINE const uint8_t *weights_of(const Product *product, Part part) {
    return panel_at(part.matrix, product->expert * panel_count(part.matrix) + part.panel);
}

INLINE const void *input_of(const Product *product, Part part, int64_t token) {
    const Strided input = is_quantized(part.matrix->type) ? product->quants : product->floats;
    return row_at(input, product->sources ? product->sources[token] : token);
}

/* Returns the distance between two parts' sums. */
static int stream_parts(const Product *product, const Part *parts, int count, PanelSums sums[]) {
    const int passes = stream_passes(product), size = pass_tokens(product), padded = passes * size;
    const uint8_t *panels[MAX_PASSES * MAX_PARTS];
    const void *x[MAX_PASSES * MAX_PARTS * STREAM_TOKENS];
    for (int i = 0; i < count; i++) {
        for (int pass = 0; pass < passes; pass++) panels[i * passes + pass] = weights_of(product, parts[i]);
        for (int t = 0; t < padded; t++) x[i * padded + t] = input_of(product, parts[i], MIN(t, product->tokens - 1));
    }
    STREAM_KERNELS[product->matrix->type][size - 1](product->matrix, panels, count * passes, x, sums);
    return padded;
}

INLINE Results results_of(const Product *product, const Part *parts, int count, int64_t first) {
    Results results;
    results.count = 0;
    const Strided places[] = {product->out, product->residual};
    for (const Strided *place = places; place < places + 2 && place->first; place++)
        for (int i = 0; i < count; i += matrix_count(product)) {
            float *line = (float *)row_at(*place, first) + parts[i].panel * PANEL_ROWS;
            results.lines[results.count++] = (Strided){(char *)line, place->stride};
        }
    return results;
}

static int multiply_parts(const Product *product, const Part *parts, int count, int64_t first, int tokens,
                          PanelSums sums[]) {
    static const Results NONE;
    const Results results = results_of(product, parts, count, first);
    if (STREAMS > 1 && stream_passes(product)) {
        fetch_results(&results, 0, tokens);
        return stream_parts(product, parts, count, sums);
    }
    const void *x[BLOCK_TOKENS];
    for (int i = 0, matrices = matrix_count(product); i < matrices; i++) {
        const Matrix *matrix = parts[i].matrix;
        /* A tile takes a panel with no partner twice, and its spare sums are ignored. */
        const uint8_t *panels[TILE_PANELS];
        FOR_TILE(p) panels[p] = weights_of(product, parts[i + MIN(p * matrices, count - matrices)]);
        for (int t = 0; t < tokens; t++) x[t] = input_of(product, parts[i], first + t);
        if (tokens > streamed_tokens(matrix->type))
            multiply_panels(matrix, panels, x, tokens, sums + i * tokens, matrices * tokens,
                            i + 1 < matrices ? &NONE : &results);
        else /* a gate and an `up` of two types */
            for (int p = 0, part = i; part < count; p++, part += matrices)
                STREAM_KERNELS[matrix->type][tokens - 1](matrix, panels + p, 1, x, sums + part * tokens);
    }
    return tokens;
}

static void scale_and_bias(const Product *product, Part part, int tokens, PanelSums sums[]) {
    for (int t = 0; part.matrix->scale && t < tokens; t++)
        FOR_PANEL(v) sums[t][v] *= part.matrix->scale[product->expert];
    for (int v = 0; part.matrix->bias && v < PANEL_VECTORS; v++) {
        const int64_t rows = part.matrix->rows, row = part.panel * PANEL_ROWS + v * LANES;
        const Floats bias = load_some(part.matrix->bias + product->expert * rows + row, rows - row);
        for (int t = 0; t < tokens; t++) sums[t][v] += bias;
    }
}

static void apply_gate(Activation activation, int tokens, PanelSums gates[], const PanelSums ups[]) {
    Floats *sums = (Floats *)gates;
    const Floats *up = (const Floats *)ups;
    int i = 0, count = tokens * PANEL_VECTORS;
    for (; activation == SILU && i + MAX_ABREAST <= count; i += MAX_ABREAST) silu_gates(sums + i, up + i);
    for (; i < count; i++) sums[i] = gate(activation, sums[i], up[i]);
}

/* `rows` counts the panel's rows of weights, which the matrix's last panel may have fewer of. */
INLINE void store_rows(Strided residual, Strided out, int64_t panel, int64_t rows, int64_t first, int tokens,
                       const PanelSums sums[]) {
    for (int t = 0; t < tokens; t++) FOR_PANEL(v) {
        const int64_t row = panel * PANEL_ROWS + v * LANES, left = rows - v * LANES;
        Floats result = sums[t][v];
        if (residual.first) result += load_some((float *)row_at(residual, first + t) + row, left);
        store_some((float *)row_at(out, first + t) + row, result, left);
    }
}

static void store_results(const Product *product, int64_t panel, int64_t first, int tokens, const PanelSums sums[]) {
    const int64_t rows = product->matrix->rows - panel * PANEL_ROWS;
    if (rows >= PANEL_ROWS) store_rows(product->residual, product->out, panel, PANEL_ROWS, first, tokens, sums);
    else store_rows(product->residual, product->out, panel, rows, first, tokens, sums);
}

/* For a lone stream, which is fastest when it seldom jumps: a run of the gate's panels, and then the same of `up`. */
static void stream_run(const Product *product, int64_t first_panel, int count) {
    const int tokens = product->tokens, per_pass = pass_tokens(product);
    Stream *const *streams = STREAM_KERNELS[product->matrix->type];
    PanelSums sums[2][RUN_PANELS * MAX_PASSES * STREAM_TOKENS];
    const void *x[MAX_PASSES * STREAM_TOKENS];
    for (int t = 0; t < tokens; t++) x[t] = input_of(product, (Part){product->matrix}, t);
    for (int m = 0; m < matrix_count(product); m++) {
        const Matrix *matrix = m ? product->up : product->matrix;
        const uint8_t *panel = weights_of(product, (Part){matrix, first_panel});
        const int64_t bytes = panel_bytes(matrix->type, matrix->columns);
        for (int p = 0; p < count; p++, panel += bytes)
            for (int t = 0; t < tokens; t += per_pass)
                streams[MIN(per_pass, tokens - t) - 1](matrix, &panel, 1, x + t, sums[m] + p * tokens + t);
        for (int p = 0; (matrix->scale || matrix->bias) && p < count; p++)
            scale_and_bias(product, (Part){matrix, first_panel + p}, tokens, sums[m] + p * tokens);
    }
    if (product->up) apply_gate(product->activation, count * tokens, sums[0], sums[1]);
    for (int p = 0; p < count; p++) store_results(product, first_panel + p, 0, tokens, sums[0] + p * tokens);
}

INLINE int goes_by_runs(const Product *product) {
    return stream_passes(product) && is_lone(product->matrix->type, pass_tokens(product));
}

static void product_task(const Product *product, int64_t task) {
    const int64_t panel = task % product->tasks_per_block, block = task / product->tasks_per_block;
    /* Blocks are even, as a short last one would read all the weights again for a few tokens. */
    const int64_t first = block * product->tokens / block_count(product);
    const int tokens = (block + 1) * product->tokens / block_count(product) - first;
    Part parts[MAX_PARTS] = {0};
    int count = 0;
    for (int64_t next = panel; next < panel_count(product->matrix); next += product->tasks_per_block) {
        parts[count++] = (Part){product->matrix, next};
        if (product->up) parts[count++] = (Part){product->up, next};
    }

    PanelSums sums[2 * TILE_PANELS * BLOCK_TOKENS];
    const int distance = multiply_parts(product, parts, count, first, tokens, sums);
    for (int i = 0; i < count; i++) scale_and_bias(product, parts[i], tokens, sums + i * distance);
    for (int i = 0; i < count; i += matrix_count(product)) {
        PanelSums *own = sums + i * distance;
        if (product->up) apply_gate(product->activation, tokens, own, own + distance);
        store_results(product, parts[i].panel, first, tokens, own);
    }
}

/* Searches on from `product`. */
INLINE const Product *product_of(const Products *all, const Product *product, int64_t task) {
    while (product + 1 < all->products + all->count && product[1].first_task <= task) product++;
    return product;
}

static void product_tasks(const void *context, int64_t task, int64_t end) {
    const Products *all = context;
    const Product *product = all->products;
    for (int64_t count; task < end; task += count) {
        product = product_of(all, product, task);
        const int64_t own = task - product->first_task;
        count = goes_by_runs(product) ? MIN(MIN(end - task, RUN_PANELS), product->tasks_per_block - own) : 1;
        if (goes_by_runs(product)) stream_run(product, own, count);
        else product_task(product, own);
    }
}

/* The weights that these tasks begin with, in their first matrix. None unless they are read from front to back. */
static Span first_weights(const void *context, int64_t task, int64_t end) {
    const Products *all = context;
    const Product *product = product_of(all, all->products, task);
    if (task == end || !goes_by_runs(product)) return (Span){0};
    const Matrix *matrix = product->matrix;
    const int64_t own = task - product->first_task, panels = MIN(end - task, product->tasks_per_block - own);
    return (Span){weights_of(product, (Part){matrix, own}), panels * panel_bytes(matrix->type, matrix->columns)};
}

/* Gives each product its tasks, and returns how many they have together. */
static int64_t number_tasks(const Batch *batch, Product *products, int count) {
    int64_t panels = 0, tasks = 0;
    for (int i = 0; i < count; i++) panels += panel_count(products[i].matrix);
    const int64_t most = MAX(1, panels / (TASKS_PER_THREAD * thread_count(batch->threads)));
    for (Product *product = products; product < products + count; product++) {
        const int streams = goes_by_runs(product) ? 1 : CEIL_DIV(STREAMS, matrix_count(product));
        const int64_t per_task = stream_passes(product) ? MIN(most, streams) : TILE_PANELS;
        product->first_task = tasks;
        product->tasks_per_block = CEIL_DIV(panel_count(product->matrix), per_task);
        tasks += product->tasks_per_block * block_count(product);
    }
    return tasks;
}

static void run_products(const Batch *batch, Product *products, int count) {
    const int64_t tasks = number_tasks(batch, products, count);
    int64_t in_a_row = 1;
    for (int i = 0; i < count; i++)
        if (goes_by_runs(&products[i])) in_a_row = RUN_PANELS;
    parallel_ranges(batch->threads, tasks, in_a_row, product_tasks, &(Products){products, count});
}

static void list_products(const Batch *batch, const ProjectOp *op, Product products[MAX_PROJECTIONS]) {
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
}

static void run_project(const Batch *batch, const ProjectOp *op) {
    Product products[MAX_PROJECTIONS];
    list_products(batch, op, products);
    run_products(batch, products, op->count);
}

static void announce_project(const Batch *batch, const ProjectOp *op) {
    Product products[MAX_PROJECTIONS];
    list_products(batch, op, products);
    const int64_t tasks = number_tasks(batch, products, op->count);
    prefetch_when_idle(batch->threads, tasks, first_weights, &(Products){products, op->count});
}
