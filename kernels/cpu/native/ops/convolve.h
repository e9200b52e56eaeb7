/* A short causal convolution of each column, whose last inputs are kept in recurrent slots. */
#pragma once
#include "rowwise.h"

enum { RECURRENT_POOL = 2, NO_ACTIVATION = -1 };

/* A block's part of a slot: the history, [taps - 1, channels], then the matrices, [heads, key size, value size]. */
INLINE float *slot_floats(const Batch *batch, int64_t slot, int64_t offset) {
    return (float *)(batch->pools[RECURRENT_POOL] + slot * batch->unit_strides[RECURRENT_POOL] + offset);
}

/* The convolution's input for the lane's token `index`, which may lie before the lane; NULL stands for zeros. */
INLINE const float *past_input(const Batch *batch, const ConvolveOp *op, const Lane *lane, int64_t index) {
    if (index >= 0) return row_of(batch, op->x, lane->first_row + index);
    if (lane->resume < 0) return NULL;
    return slot_floats(batch, lane->resume, op->offset) + (op->taps - 1 + index) * op->x.width;
}

static void convolve_row(const Batch *batch, const void *arguments, int64_t row) {
    const ConvolveOp *op = arguments;
    const Lane *lane = &batch->lanes[batch->rows[ALL_ROWS][row].lane];
    const int64_t channels = op->x.width, index = row - lane->first_row;
    float *restrict out = row_of(batch, op->out, row);
    if (op->bias) memcpy(out, op->bias, channels * sizeof(float));
    else memset(out, 0, channels * sizeof(float));
    for (int64_t tap = 0; tap < op->taps; tap++) {
        const float *input = past_input(batch, op, lane, index - (op->taps - 1) + tap);
        const float *weights = op->weights + tap * channels;
        if (input) for (int64_t i = 0; i < channels; i++) out[i] += weights[i] * input[i];
    }
    if (op->activation != NO_ACTIVATION) activate_floats(out, out, channels, op->activation);
}

typedef struct { const Batch *batch; const ConvolveOp *op; } ConvolveJob;

static void save_histories(const void *context, int64_t lane_index) {
    const Batch *batch = ((const ConvolveJob *)context)->batch;
    const ConvolveOp *op = ((const ConvolveJob *)context)->op;
    const Lane *lane = &batch->lanes[lane_index];
    for (const int32_t *save = batch->tables + lane->saves, *end = save + 2 * lane->save_count; save < end; save += 2)
        for (int64_t i = 0; i < op->taps - 1; i++) {
            const float *input = past_input(batch, op, lane, save[0] - (op->taps - 2) + i);
            float *target = slot_floats(batch, save[1], op->offset) + i * op->x.width;
            if (input) memcpy(target, input, op->x.bytes);
            else memset(target, 0, op->x.bytes);
        }
}

static void run_convolve(const Batch *batch, const ConvolveOp *op) {
    for_rows(batch, op, op->out, convolve_row);
    parallel_for(batch->threads, batch->lane_count, save_histories, &(ConvolveJob){batch, op});
}
