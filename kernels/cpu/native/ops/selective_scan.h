/* Mamba-2's scan, token after token at any batch size: the chunked form would round differently. */
#pragma once
#include "convolve.h"

enum { STATE_VECTORS = 4 };

typedef struct { const Batch *batch; const ScanOp *op; } ScanJob;

/* A row of `gates` holds, for each head, how much of its state lasts and then its time step. */
static void scan_gates_row(const Batch *batch, const void *arguments, int64_t row) {
    const ScanOp *op = arguments;
    const float *steps = row_of(batch, op->steps, row);
    float *gates = row_of(batch, op->gates, row);
    for (int64_t head = 0; head < op->steps.width; head++) {
        gates[2 * head + 1] = softplus(steps[head] + op->step_bias[head]);
        gates[2 * head] = exponential(splat(op->decay[head] * gates[2 * head + 1]))[0];
    }
}

/* Some columns of a head's matrix. They move independently of the others, and so stay in the first-level cache. */
typedef struct { float *first; int64_t stride; } Strip;

INLINE Strip strip_in_slot(const Batch *batch, const ScanOp *op, int64_t slot, int64_t head, int64_t column) {
    return (Strip){slot_floats(batch, slot, op->offset) + head * op->state_size * op->head_size + column, op->head_size};
}

/* A token reads the state where the last one left it, and writes it straight to its slot if it has one. So a decode
   passes over the state once. `width` is `vectors` whole vectors, or less than one. */
INLINE void scan_columns(int vectors, int64_t width, const Batch *batch, const ScanOp *op, const Lane *lane,
                         int64_t head, int64_t column) {
    const int64_t size = op->state_size, at = head * op->head_size + column;
    const int64_t group = head / (op->steps.width / op->groups);
    Floats space[size][vectors];
    const Strip own = {(float *)space, vectors * LANES};
    Strip from = lane->resume < 0 ? own : strip_in_slot(batch, op, lane->resume, head, column);
    if (lane->resume < 0) memset(space, 0, sizeof space);

    const int32_t *save = batch->tables + lane->saves, *saves_end = save + 2 * lane->save_count;
    for (int64_t index = 0, row = lane->first_row; index < lane->count; index++, row++) {
        const float *xbc = row_of(batch, op->xbc, row), *gates = (float *)row_of(batch, op->gates, row) + 2 * head;
        const float *b = xbc + op->out.width + group * size, *c = b + op->groups * size;
        const int is_saved = save < saves_end && save[0] == index;
        const Strip to = is_saved ? strip_in_slot(batch, op, save[1], head, column) : own;
        const Floats decay = splat(gates[0]);
        Floats written[STATE_VECTORS], answer[STATE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            const Floats x = load_some(xbc + at + v * LANES, width);
            written[v] = x * gates[1], answer[v] = x * op->skip[head];
        }
        for (int64_t i = 0; i < size; i++) {
            const Floats key = splat(b[i]), query = splat(c[i]);
            UNROLL for (int v = 0; v < vectors; v++) {
                const Floats before = load_some(from.first + i * from.stride + v * LANES, width);
                const Floats state = fused(written[v], key, before * decay);
                store_some(to.first + i * to.stride + v * LANES, state, width);
                answer[v] = fused(state, query, answer[v]);
            }
        }
        UNROLL for (int v = 0; v < vectors; v++)
            store_some((float *)row_of(batch, op->out, row) + at + v * LANES, answer[v], width);
        from = to, save += 2 * is_saved;
    }
}

static void selective_scan_head(const void *context, int64_t task) {
    const Batch *batch = ((const ScanJob *)context)->batch;
    const ScanOp *op = ((const ScanJob *)context)->op;
    const Lane *lane = &batch->lanes[task % batch->lane_count];
    const int64_t head = task / batch->lane_count, size = op->head_size;
    int64_t column = 0;
    for (; column + STATE_VECTORS * LANES <= size; column += STATE_VECTORS * LANES)
        scan_columns(STATE_VECTORS, STATE_VECTORS * LANES, batch, op, lane, head, column);
    for (; column + 2 * LANES <= size; column += 2 * LANES) scan_columns(2, 2 * LANES, batch, op, lane, head, column);
    for (; column < size; column += LANES) scan_columns(1, MIN(LANES, size - column), batch, op, lane, head, column);
}

static void run_selective_scan(const Batch *batch, const ScanOp *op) {
    for_rows(batch, op, op->gates, scan_gates_row);
    parallel_for(batch->threads, batch->lane_count * op->steps.width, selective_scan_head, &(ScanJob){batch, op});
}
