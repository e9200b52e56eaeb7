/* Ops that treat each row alone. */
#pragma once
#include "panel.h"

enum {
    COLUMNS_PER_TASK = 16384, /* less work than this is not worth another thread's wait */
    QUANTIZING_COST = 8,      /* of a column, in columns of the other ops */
};

typedef void RowFunction(const Batch *batch, const void *op, int64_t row);
typedef struct { const Batch *batch; const void *op; RowFunction *function; int64_t rows, tasks; } RowJob;

static void row_task(const void *context, int64_t task) {
    const RowJob *job = context;
    for (int64_t row = task * job->rows / job->tasks, end = (task + 1) * job->rows / job->tasks; row < end; row++)
        job->function(job->batch, job->op, row);
}

static void for_rows(const Batch *batch, const void *op, Value shape, RowFunction *function) {
    const int64_t rows = row_count(batch, shape), threads = thread_count(batch->threads);
    int64_t tasks = CEIL_DIV(rows, CEIL_DIV(COLUMNS_PER_TASK, shape.width));
    if (tasks > threads) tasks -= tasks % threads; /* so that the threads end together */
    parallel_for(batch->threads, tasks, row_task, &(RowJob){batch, op, function, rows, tasks});
}

/* For a function that quantizes each row into `quants`. */
static void for_quantized_rows(const Batch *batch, const void *op, Value quants, RowFunction *function) {
    for_rows(batch, op, (Value){.set = quants.set, .width = QUANTIZING_COST * quants.width}, function);
}

static void embed_row(const Batch *batch, const void *arguments, int64_t row) {
    const EmbedOp *op = arguments;
    const int64_t set = op->out.set;
    const int32_t index = op->by_position ? extras_of(batch, set, row).axes[op->axis] : batch->rows[set][row].token;
    read_matrix_row(&op->table, index, row_of(batch, op->out, row));
}

static void given_row(const Batch *batch, const void *arguments, int64_t row) {
    const GivenOp *op = arguments;
    const float *embedding = extras_of(batch, op->out.set, row).embedding;
    void *out = row_of(batch, op->out, row);
    if (embedding) memcpy(out, embedding + op->start, op->out.bytes);
    else if (op->otherwise.width) memcpy(out, row_of(batch, op->otherwise, row), op->out.bytes);
    else memset(out, 0, op->out.bytes);
}

/* Into the next, smaller set of rows. */
static void gather_row(const Batch *batch, const void *arguments, int64_t row) {
    const GatherOp *op = arguments;
    memcpy(row_of(batch, op->out, row), row_of(batch, op->x, batch->rows[op->out.set][row].source), op->out.bytes);
}

static void quantize_op_row(const Batch *batch, const void *arguments, int64_t row) {
    const QuantizeOp *op = arguments;
    const float *next = row_of(batch, op->x, row + 1);
    quantize_row(row_of(batch, op->x, row), next, row_of(batch, op->out, row), op->x.width, op->bounded);
}

static void add_row(const Batch *batch, const void *arguments, int64_t row) {
    const BinaryOp *op = arguments;
    const float *a = row_of(batch, op->a, row), *b = row_of(batch, op->b, row);
    float *restrict out = row_of(batch, op->out, row);
    for (int64_t i = 0; i < op->out.width; i++) out[i] = a[i] + b[i];
}

static void scale_floats(float *out, const float *x, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i++) out[i] = x[i] * factor;
}

static void multiply_row(const Batch *batch, const void *arguments, int64_t row) {
    const BinaryOp *op = arguments;
    const float *a = row_of(batch, op->a, row), *b = row_of(batch, op->b, row);
    float *restrict out = row_of(batch, op->out, row);
    if (op->b.width == 1) scale_floats(out, a, op->out.width, b[0]);
    else for (int64_t i = 0; i < op->out.width; i++) out[i] = a[i] * b[i];
}

static void scale_row(const Batch *batch, const void *arguments, int64_t row) {
    const ScaleOp *op = arguments;
    scale_floats(row_of(batch, op->out, row), row_of(batch, op->x, row), op->out.width, op->factor);
}

static void clamp_row(const Batch *batch, const void *arguments, int64_t row) {
    const ClampOp *op = arguments;
    const float *x = row_of(batch, op->x, row);
    float *out = row_of(batch, op->out, row);
    for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES)
        store_some(out + i, clamp(load_some(x + i, left), op->low, op->high), left);
}

static void scale_by_position_row(const Batch *batch, const void *arguments, int64_t row) {
    const ScaleByPositionOp *op = arguments;
    const double factor = 1 + op->growth * own_log1p(extras_of(batch, op->out.set, row).axes[0] / op->period);
    scale_floats(row_of(batch, op->out, row), row_of(batch, op->x, row), op->out.width, factor);
}

static void activate_floats(float *out, const float *x, int64_t count, Activation activation) {
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES)
        store_some(out + i, activate(activation, load_some(x + i, left)), left);
}

static void activate_row(const Batch *batch, const void *arguments, int64_t row) {
    const ActivateOp *op = arguments;
    activate_floats(row_of(batch, op->out, row), row_of(batch, op->x, row), op->out.width, op->activation);
}

static void columns_row(const Batch *batch, const void *arguments, int64_t row) {
    const ColumnsOp *op = arguments;
    const float *x = row_of(batch, op->x, row);
    float *out = row_of(batch, op->out, row);
    const int64_t count = op->out.width / op->groups, distance = op->x.width / op->groups;
    for (int64_t i = 0; i < op->groups; i++)
        memcpy(out + i * count, x + i * distance + op->start, count * sizeof(float));
}

static void concat_row(const Batch *batch, const void *arguments, int64_t row) {
    const ConcatOp *op = arguments;
    const float *a = row_of(batch, op->a, row), *b = row_of(batch, op->b, row);
    float *out = row_of(batch, op->out, row);
    const int64_t from_b = op->b.width / op->groups, from_a = op->out.width / op->groups - from_b;
    for (int64_t i = 0; i < op->groups; i++, out += from_a + from_b) {
        memcpy(out, a + (op->shared ? 0 : i * from_a), from_a * sizeof(float));
        memcpy(out + from_a, b + i * from_b, from_b * sizeof(float));
    }
}

static void norm_row(const Batch *batch, const void *arguments, int64_t row) {
    const NormOp *op = arguments;
    const int64_t size = op->size;
    for (int64_t start = 0; start < op->out.width; start += size) {
        const float *x = (float *)row_of(batch, op->x, row) + start;
        float *out = (float *)row_of(batch, op->out, row) + start;
        const int64_t gain_start = op->gain_width > size ? start : 0;
        const float mean = op->centered ? sum_floats(x, size) / size : 0;
        const float factor = 1 / sqrtf(sum_squares(x, size, mean) / size + (float)op->eps);
        for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
            Floats result = (load_some(x + i, left) - mean) * factor;
            if (op->gain) result *= load_some(op->gain + gain_start + i, left);
            if (op->bias) result += load_some(op->bias + i, left);
            store_some(out + i, result, left);
        }
    }
}

/* One thread does both, so the floats need not move between cores. */
static void norm_and_quantize_row(const Batch *batch, const void *arguments, int64_t row) {
    const NormOp *op = arguments;
    norm_row(batch, op, row);
    const float *next = row_of(batch, op->x, row + 1);
    quantize_row(row_of(batch, op->out, row), next, row_of(batch, op->quants, row), op->out.width, op->bounded);
}

static void turns_row(const Batch *batch, const void *arguments, int64_t row) {
    const TurnsOp *op = arguments;
    float *out = row_of(batch, op->out, row);
    const int64_t pairs = op->out.width / 2;
    const Extras extras = extras_of(batch, op->out.set, row);
    for (int64_t i = 0; i < pairs; i++) {
        const Turn turn = own_sincos((double)extras.axes[op->axes[i]] * op->frequencies[i]);
        out[i] = turn.cos * op->magnitude;
        out[pairs + i] = turn.sin * op->magnitude;
    }
}
