/* Products with stacks of matrices: one for each head, or routed experts. Rows are grouped by expert, so each chosen
   expert's weights are read once, and no other's at all. */
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include "matmul.h"
#include "routing.h"

enum { EXPERTS_AT_ONCE = 64 };
enum { READ_BYTES = 128 << 10 }; /* Linux may read no more than this for one piece of advice */

/* One of `heads` equal parts of each row. */
INLINE Strided head_columns(const Batch *batch, Value value, int64_t head, int64_t heads) {
    const Strided whole = strided(batch, value);
    return (Strided){whole.first ? whole.first + head * (value.bytes / heads) : NULL, whole.stride};
}

static void run_project_heads(const Batch *batch, const ProjectHeadsOp *op) {
    const int64_t heads = op->out.width / op->matrix.rows;
    Product products[EXPERTS_AT_ONCE];
    for (int64_t head = 0, count = 0; head < heads; head++) {
        products[count++] = (Product){
            .matrix = &op->matrix,
            .expert = head,
            .tokens = row_count(batch, op->out),
            .floats = head_columns(batch, op->x.floats, head, heads),
            .quants = head_columns(batch, op->x.quants, head, heads),
            .out = head_columns(batch, op->out, head, heads),
        };
        if (count == EXPERTS_AT_ONCE || head == heads - 1) {
            run_products(batch, products, count);
            count = 0;
        }
    }
}

INLINE Strided slots(const Batch *batch, const ExpertsOp *op, Value space) {
    return (Strided){strided(batch, space).first, space.stride / op->used};
}

/* Readies a row for `down`. With a gate, the product has applied the activation already. The row's slots belong to
   different tokens, so each is rounded alone. */
static void finish_inner_row(const Batch *batch, const void *arguments, int64_t row) {
    const ExpertsOp *op = arguments;
    float *inner = row_of(batch, op->inner.floats, row);
    if (!op->gate.data) activate_floats(inner, inner, op->inner.floats.width, op->activation);
    if (!op->inner.quants.width) return;
    const Strided floats = slots(batch, op, op->inner.floats), quants = slots(batch, op, op->inner.quants);
    for (int64_t slot = row * op->used; slot < (row + 1) * op->used; slot++)
        quantize_row(row_at(floats, slot), row_at(floats, slot + 1), row_at(quants, slot), op->down.columns,
                     op->bounded);
}

static void combine_row(const Batch *batch, const void *arguments, int64_t row) {
    const ExpertsOp *op = arguments;
    const Route *routes = row_of(batch, op->routes, row);
    float *restrict out = row_of(batch, op->out, row);
    memset(out, 0, op->out.bytes);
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

typedef struct { const ExpertsOp *op; const int32_t *starts; } Chosen;

/* Has the system start to read one matrix of an expert, if it was chosen. Faults would wait for the disk one at a time,
   and read the neighbouring experts too. The tasks come in the order that the products need them. */
static void request_matrix(const void *arguments, int64_t task) {
    const Chosen *chosen = arguments;
    const ExpertsOp *op = chosen->op;
    const int64_t inward = 2 * op->scores.width, expert = task < inward ? task / 2 : task - inward;
    const Matrix *matrix = task >= inward ? &op->down : task % 2 ? &op->up : &op->gate;
    if (!matrix->data || chosen->starts[expert] == chosen->starts[expert + 1]) return;
    const int64_t bytes = panel_count(matrix) * panel_bytes(matrix->type, matrix->columns);
    const uintptr_t start = (uintptr_t)matrix->data + expert * bytes, stop = start + bytes;
    for (uintptr_t at = start & -(uintptr_t)getpagesize(); at < stop; at += READ_BYTES)
        madvise((void *)at, MIN(READ_BYTES, stop - at), MADV_WILLNEED);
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

    if (op->paged) parallel_for(batch->threads, 3 * experts, request_matrix, &(Chosen){op, starts});

    const Strided inner = slots(batch, op, op->inner.floats);
    const Product inward = {.matrix = op->gate.data ? &op->gate : &op->up, .up = op->gate.data ? &op->up : NULL,
                            .activation = op->activation, .sources = sources,
                            .floats = strided(batch, op->x.floats), .quants = strided(batch, op->x.quants),
                            .out = inner};
    const Product outward = {.matrix = &op->down, .floats = inner, .quants = slots(batch, op, op->inner.quants),
                             .out = slots(batch, op, op->results)};
    run_for_experts(batch, inward, starts, experts);
    if (op->inner.quants.width || !op->gate.data) for_rows(batch, op, op->inner.floats, finish_inner_row);
    run_for_experts(batch, outward, starts, experts);
    for_rows(batch, op, op->results, combine_row);
}
