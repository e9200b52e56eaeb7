/* The gated delta rule, token after token at any batch size: the chunked form would round differently. */
#pragma once
#include "convolve.h"

enum { SCAN_VECTORS = 4, SCAN_COLUMNS = SCAN_VECTORS * LANES };

typedef struct { const Batch *batch; const DeltaOp *op; } DeltaJob;

INLINE float *slot_matrix(const Batch *batch, const DeltaOp *op, int64_t slot, int64_t head) {
    const int64_t history = (op->convolution.taps - 1) * op->convolution.x.width;
    return slot_floats(batch, slot, op->convolution.offset) + history + head * op->key_size * op->value_size;
}

/* Makes a row of the convolution's result q, k and v, then each value head's decay and write strength. */
static void mix_row(const Batch *batch, const void *arguments, int64_t row) {
    const DeltaOp *op = arguments;
    const int64_t channels = op->convolution.x.width;
    convolve_row(batch, &op->convolution, row);
    float *restrict mixed = row_of(batch, op->convolution.out, row);
    for (int64_t head = 0; head < 2 * op->key_heads; head++) {
        float *x = mixed + head * op->key_size, length = sqrtf(sum_squares(x, op->key_size, 0) + (float)op->eps);
        scale_floats(x, x, op->key_size, 1 / (head < op->key_heads ? length * sqrtf(op->key_size) : length));
    }
    const float *alpha = row_of(batch, op->alpha, row), *beta = row_of(batch, op->beta, row);
    for (int64_t head = 0; head < op->value_heads; head++) {
        const float step = softplus(alpha[head] + op->alpha_bias[head]);
        mixed[channels + 2 * head] = exponential(splat(op->decay[head] * step))[0];
        mixed[channels + 2 * head + 1] = sigmoid(splat(beta[head]))[0];
    }
}

/* A matrix's columns move independently, so a strip of them stays in the first-level cache for the whole lane. */
static void scan_strip(const Batch *batch, const DeltaOp *op, const Lane *lane, int64_t head, int64_t column) {
    const int64_t keys = op->key_size, left = op->value_size - column, at = head * op->value_size + column;
    const int64_t key_head = op->grouped ? head / (op->value_heads / op->key_heads) : head % op->key_heads;
    Floats state[keys][SCAN_VECTORS];
    const float *resumed = lane->resume < 0 ? NULL : slot_matrix(batch, op, lane->resume, head) + column;
    for (int64_t i = 0; i < keys; i++) UNROLL for (int v = 0; v < SCAN_VECTORS; v++)
        state[i][v] = resumed ? load_some(resumed + i * op->value_size + v * LANES, left - v * LANES) : splat(0);

    const int32_t *save = batch->tables + lane->saves, *saves_end = save + 2 * lane->save_count;
    for (int64_t index = 0; index < lane->count; index++) {
        const float *mixed = row_of(batch, op->convolution.out, lane->first_row + index);
        const float *q = mixed + key_head * keys, *k = q + op->key_heads * keys;
        const float *value = mixed + 2 * op->key_heads * keys + at, *gates = mixed + op->convolution.x.width + 2 * head;
        const Floats decay = splat(gates[0]);

        /* q @ (the new state) is q @ (the decayed one) + (q . k) * change, so one pass reads and one writes. */
        Floats recalled[SCAN_VECTORS] = {0}, answer[SCAN_VECTORS] = {0}, change[SCAN_VECTORS];
        for (int64_t i = 0; i < keys; i++) UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
            recalled[v] = fused(state[i][v], splat(k[i]), recalled[v]);
            answer[v] = fused(state[i][v], splat(q[i]), answer[v]);
        }
        const float overlap = dot_floats(q, k, keys);
        float *out = (float *)row_of(batch, op->out, lane->first_row + index) + at;
        UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
            change[v] = (load_some(value + v * LANES, left - v * LANES) - recalled[v] * decay) * gates[1];
            const Floats result = fused(change[v], splat(overlap), answer[v] * decay);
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
    for_rows(batch, op, op->convolution.out, mix_row);
    parallel_for(batch->threads, batch->lane_count, save_histories, &(ConvolveJob){batch, &op->convolution});
    parallel_for(batch->threads, batch->lane_count * op->value_heads, scan_head, &(DeltaJob){batch, op});
}
