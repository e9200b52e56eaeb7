/* Routed experts. Rows are grouped by expert, so each chosen expert's weights are read once, and no other's at all. */
#pragma once
#include "matmul.h"
#include "rowwise.h"

enum { EXPERTS_AT_ONCE = 64 };

typedef struct {
    int32_t expert;
    int32_t slot; /* the row of the working space; an expert's slots are consecutive */
    float share;
} Route;

INLINE Strided slots(const Batch *batch, const ExpertsOp *op, Value space) {
    return (Strided){strided(batch, space).first, space.stride / op->used};
}

/* Best first. NaN scores still give valid experts, and NaN shares. */
static void route_row(const Batch *batch, const void *arguments, int64_t row) {
    const ExpertsOp *op = arguments;
    const float *scores = row_of(batch, op->scores, row);
    Route *routes = row_of(batch, op->routes, row);
    for (int32_t expert = 0; expert < op->scores.width; expert++) {
        int64_t rank = MIN(expert, op->used);
        for (; rank > 0 && scores[expert] > scores[routes[rank - 1].expert]; rank--)
            if (rank < op->used) routes[rank] = routes[rank - 1];
        if (rank < op->used) routes[rank].expert = expert;
    }
    float total = 0;
    for (int64_t i = 0; i < op->used; i++)
        total += routes[i].share = exponential(splat(scores[routes[i].expert] - scores[routes[0].expert]))[0];
    for (int64_t i = 0; i < op->used; i++)
        routes[i].share = routes[i].share / total * (op->scales ? op->scales[routes[i].expert] : 1);
}

static void quantize_inner_row(const Batch *batch, const void *arguments, int64_t row) {
    const ExpertsOp *op = arguments;
    quantize_row(row_of(batch, op->inner.floats, row), row_of(batch, op->inner.quants, row), op->inner.floats.width);
}

static void combine_row(const Batch *batch, const void *arguments, int64_t row) {
    const ExpertsOp *op = arguments;
    const Route *routes = row_of(batch, op->routes, row);
    float *restrict out = row_of(batch, op->out, row);
    memset(out, 0, op->out.stride);
    for (int64_t i = 0; i < op->used; i++) {
        const float *result = row_at(slots(batch, op, op->results), routes[i].slot), share = routes[i].share;
        for (int64_t column = 0; column < op->out.width; column++) out[column] += share * result[column];
    }
}

INLINE Strided from_slot(Strided rows, int64_t slot) {
    return (Strided){rows.first ? row_at(rows, slot) : NULL, rows.stride};
}

/* `model` for each expert that has slots. Its rows are slots, but for its input if it has `sources`. */
static void run_for_experts(const Batch *batch, Product model, const int32_t *starts, int64_t experts) {
    Product products[EXPERTS_AT_ONCE];
    int count = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        const int32_t first = starts[expert];
        Product product = model;
        product.expert = expert;
        product.tokens = starts[expert + 1] - first;
        product.out = from_slot(model.out, first);
        if (model.sources) product.sources += first;
        else product.floats = from_slot(model.floats, first), product.quants = from_slot(model.quants, first);
        if (product.tokens) products[count++] = product;
        if (count == EXPERTS_AT_ONCE || expert == experts - 1) {
            run_products(batch, products, count);
            count = 0;
        }
    }
}

static void run_experts(const Batch *batch, const ExpertsOp *op) {
    const int64_t experts = op->scores.width, route_count = row_count(batch, op->out) * op->used;
    for_rows(batch, op, op->scores, route_row);

    Route *routes = row_of(batch, op->routes, 0);
    int32_t *sources = row_of(batch, op->sources, 0), starts[MAX_EXPERTS + 1];
    memset(starts, 0, (experts + 1) * sizeof *starts);
    for (int64_t i = 0; i < route_count; i++) routes[i].slot = starts[routes[i].expert + 1]++;
    for (int64_t expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
    for (int64_t i = 0; i < route_count; i++) sources[routes[i].slot += starts[routes[i].expert]] = i / op->used;

    const Strided inner = slots(batch, op, op->inner.floats);
    const Product inward = {.matrix = &op->gate, .up = &op->up, .activation = op->activation, .sources = sources,
                            .floats = strided(batch, op->x.floats), .quants = strided(batch, op->x.quants),
                            .out = inner};
    const Product outward = {.matrix = &op->down, .floats = inner, .quants = slots(batch, op, op->inner.quants),
                             .out = slots(batch, op, op->results)};
    run_for_experts(batch, inward, starts, experts);
    if (op->inner.quants.width) for_rows(batch, op, op->inner.floats, quantize_inner_row);
    run_for_experts(batch, outward, starts, experts);
    for_rows(batch, op, op->results, combine_row);
}
