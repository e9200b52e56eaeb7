/* The gated delta rule, token after token at any batch size: the chunked form would round differently. */
#pragma once
#include "rowwise.h"

enum { RECURRENT_POOL = 2, SCAN_VECTORS = 4, SCAN_COLUMNS = SCAN_VECTORS * LANES };

typedef struct { const Batch *batch; const DeltaOp *op; } DeltaJob;

/* A slot holds the history, [taps - 1, channels], then the matrices, [value heads, key_size, value_size]. */
INLINE float *slot_history(const Batch *batch, const DeltaOp *op, int64_t slot) {
    return (float *)(batch->pools[RECURRENT_POOL] + slot * batch->unit_strides[RECURRENT_POOL] + op->offset);
}

INLINE float *slot_matrix(const Batch *batch, const DeltaOp *op, int64_t slot, int64_t head) {
    return slot_history(batch, op, slot) + (op->taps - 1) * op->qkv.width + head * op->key_size * op->value_size;
}

/* The convolution's input for the lane's token `index`, which may lie before the lane; NULL stands for zeros. */
INLINE const float *past_input(const Batch *batch, const DeltaOp *op, const Lane *lane, int64_t index) {
    if (index >= 0) return row_of(batch, op->qkv, lane->first_row + index);
    return lane->resume < 0 ? NULL : slot_history(batch, op, lane->resume) + (op->taps - 1 + index) * op->qkv.width;
}

/* A row of `mixed` is q, k and v, then each value head's decay and write strength. */
static void convolve_row(const Batch *batch, const void *arguments, int64_t row) {
    const DeltaOp *op = arguments;
    const Lane *lane = &batch->lanes[batch->rows[ALL_ROWS][row].lane];
    const int64_t channels = op->qkv.width, index = row - lane->first_row;
    float *restrict mixed = row_of(batch, op->mixed, row);
    memset(mixed, 0, channels * sizeof(float));
    for (int64_t tap = 0; tap < op->taps; tap++) {
        const float *input = past_input(batch, op, lane, index - (op->taps - 1) + tap);
        const float *weights = op->convolution + tap * channels;
        if (input) for (int64_t i = 0; i < channels; i++) mixed[i] += weights[i] * input[i];
    }
    for (int64_t i = 0, left = channels; left > 0; i += LANES, left -= LANES)
        store_some(mixed + i, activate(SILU, load_some(mixed + i, left)), left);
    for (int64_t head = 0; head < 2 * op->key_heads; head++) {
        float *x = mixed + head * op->key_size, length = sqrtf(sum_squares(x, op->key_size, 0) + (float)op->eps);
        scale_floats(x, x, op->key_size, 1 / (head < op->key_heads ? length * sqrtf(op->key_size) : length));
    }
    const float *alpha = row_of(batch, op->alpha, row), *beta = row_of(batch, op->beta, row);
    for (int64_t head = 0; head < op->value_heads; head++) {
        const float step = alpha[head] + op->alpha_bias[head];
        mixed[channels + 2 * head] = exponential(splat(op->decay[head] * (step > 20 ? step : log1pf(expf(step)))))[0];
        mixed[channels + 2 * head + 1] = sigmoid(splat(beta[head]))[0];
    }
}

static void save_histories(const void *context, int64_t lane_index) {
    const Batch *batch = ((const DeltaJob *)context)->batch;
    const DeltaOp *op = ((const DeltaJob *)context)->op;
    const Lane *lane = &batch->lanes[lane_index];
    for (const int32_t *save = batch->tables + lane->saves, *end = save + 2 * lane->save_count; save < end; save += 2)
        for (int64_t i = 0; i < op->taps - 1; i++) {
            const float *input = past_input(batch, op, lane, save[0] - (op->taps - 2) + i);
            float *target = slot_history(batch, op, save[1]) + i * op->qkv.width;
            if (input) memcpy(target, input, op->qkv.stride);
            else memset(target, 0, op->qkv.stride);
        }
}

/* A matrix's columns move independently, so a strip of them stays in the first-level cache for the whole lane. */
static void scan_strip(const Batch *batch, const DeltaOp *op, const Lane *lane, int64_t head, int64_t column) {
    const int64_t keys = op->key_size, left = op->value_size - column, at = head * op->value_size + column;
    Floats state[keys][SCAN_VECTORS];
    const float *resumed = lane->resume < 0 ? NULL : slot_matrix(batch, op, lane->resume, head) + column;
    for (int64_t i = 0; i < keys; i++) UNROLL for (int v = 0; v < SCAN_VECTORS; v++)
        state[i][v] = resumed ? load_some(resumed + i * op->value_size + v * LANES, left - v * LANES) : splat(0);

    const int32_t *save = batch->tables + lane->saves, *saves_end = save + 2 * lane->save_count;
    for (int64_t index = 0; index < lane->count; index++) {
        const float *mixed = row_of(batch, op->mixed, lane->first_row + index);
        const float *q = mixed + head % op->key_heads * keys, *k = q + op->key_heads * keys;
        const float *value = mixed + 2 * op->key_heads * keys + at, *gates = mixed + op->qkv.width + 2 * head;
        const Floats decay = splat(gates[0]);

        /* q @ (the new state) is q @ (the decayed one) + (q . k) * change, so one pass reads and one writes. */
        Floats recalled[SCAN_VECTORS] = {0}, answer[SCAN_VECTORS] = {0}, change[SCAN_VECTORS], overlaps = {0};
        for (int64_t i = 0; i < keys; i++) UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
            recalled[v] = fused(state[i][v], splat(k[i]), recalled[v]);
            answer[v] = fused(state[i][v], splat(q[i]), answer[v]);
        }
        for (int64_t i = 0; i < keys; i += LANES)
            overlaps = fused(load_some(q + i, keys - i), load_some(k + i, keys - i), overlaps);
        float *out = (float *)row_of(batch, op->out, lane->first_row + index) + at;
        UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
            change[v] = (load_some(value + v * LANES, left - v * LANES) - recalled[v] * decay) * gates[1];
            const Floats result = fused(change[v], splat(sum_lanes(overlaps)), answer[v] * decay);
            store_some(out + v * LANES, result, left - v * LANES);
        }
        for (int64_t i = 0; i < keys; i++) {
            const Floats key = splat(k[i]);
            UNROLL for (int v = 0; v < SCAN_VECTORS; v++) state[i][v] = fused(change[v], key, state[i][v] * decay);
        }

        if (save == saves_end || save[0] != index) continue;
        float *saved = slot_matrix(batch, op, save[1], head) + column;
        for (int64_t i = 0; i < keys; i++) UNROLL for (int v = 0; v < SCAN_VECTORS; v++)
            store_some(saved + i * op->value_size + v * LANES, state[i][v], left - v * LANES);
        save += 2;
    }
}

static void scan_head(const void *context, int64_t task) {
    const DeltaJob *job = context;
    const Lane *lane = &job->batch->lanes[task % job->batch->lane_count];
    for (int64_t column = 0; column < job->op->value_size; column += SCAN_COLUMNS)
        scan_strip(job->batch, job->op, lane, task / job->batch->lane_count, column);
}

static void run_delta_net(const Batch *batch, const DeltaOp *op) {
    const DeltaJob job = {batch, op};
    for_rows(batch, op, op->mixed, convolve_row);
    parallel_for(batch->threads, batch->lane_count, save_histories, &job);
    parallel_for(batch->threads, batch->lane_count * op->value_heads, scan_head, &job);
}
