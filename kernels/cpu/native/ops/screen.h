/* Finds each row's greatest logit without reading all of the output head.

   A product with coarse.h's copy estimates every logit. By the Cauchy-Schwarz inequality, an estimate is off by at most
   the norm of that row's errors times the norm of the input. Wherever that could lift it to a logit that is known,
   the head's own panel is multiplied. So the greatest logits have the head's bits, and every estimate left is less. */
#pragma once
#include "coarse.h"

enum { SCREENED_PANELS = 32 }; /* in a task */

/* What is known of one row of the head's input. It is taken as the head's product reads it, rounded to bytes. */
typedef struct {
    float shift;     /* its product with the centre, which the copy leaves out of every logit */
    float rest;      /* for `errors`: its norm, once what the outliers' slice holds is taken away */
    float whole;     /* for `slacks`: its norm, or that slice's if that is greater */
    float threshold; /* one of its true logits, which is likely the greatest */
    Quants quants[]; /* for the copy: its own slices, and then the outliers' */
} HeadInput;

typedef struct { const Batch *batch; const ScreenOp *op; Strided inputs; } ScreenJob;

INLINE void dequantize_row(const Quants *x, float *restrict out, int64_t width) {
    for (; width; width -= SLICE_COLUMNS, x++)
        for (int i = 0; i < SLICE_COLUMNS; i++) *out++ = x->scale * x->bytes[i];
}

/* `x` is working space for a row of floats. */
static void prepare_input(const ScreenOp *op, const Quants *quants, float *x, HeadInput *input) {
    const int64_t width = op->head.columns, slices = width / SLICE_COLUMNS;
    float outliers[OUTLIERS];
    dequantize_row(quants, x, width);
    for (int i = 0; i < OUTLIERS; i++) outliers[i] = x[op->outliers[i]];
    memcpy(input->quants, quants, slices * sizeof(Quants));
    quantize_slices(outliers, input->quants + slices, 1, quants->unit, 0); /* Q4_0's codes need no bounds */
    dequantize_row(input->quants + slices, outliers, OUTLIERS);
    input->shift = dot_floats(x, op->centre, width);
    const float squares = sum_squares(x, width, 0), outlier_squares = sum_squares(outliers, OUTLIERS, 0);
    input->whole = norm_from(MAX(squares, outlier_squares));
    for (int i = 0; i < OUTLIERS; i++) x[op->outliers[i]] -= outliers[i];
    input->rest = norm_from(sum_squares(x, width, 0));
}

/* The index of the first greatest value. Any index would give a correct threshold, only a lower one. */
INLINE int64_t find_greatest(const float *x, int64_t count) {
    enum { RUN = 16 * LANES };
    float best = -INFINITY;
    int64_t first = 0, index = 0;
    for (; first + RUN <= count; first += RUN) {
        Floats peaks = load(x + first);
        UNROLL for (int i = LANES; i < RUN; i += LANES) peaks = maximum(peaks, load(x + first + i));
        if (max_lanes(peaks) > best) best = max_lanes(peaks), index = first;
    }
    for (int64_t i = index, end = MIN(index + RUN, count); i < end; i++) index = x[i] > x[index] ? i : index;
    for (int64_t i = first; i < count; i++) index = x[i] > x[index] ? i : index;
    return index;
}

static void find_threshold(const void *context, int64_t row) {
    const ScreenJob *job = context;
    const Matrix *head = &job->op->head;
    const int64_t token = find_greatest(row_of(job->batch, job->op->out, row), head->rows);
    const uint8_t *panel = panel_at(head, token / PANEL_ROWS);
    const void *x = row_of(job->batch, job->op->x, row);
    PanelSums sums;
    STREAM_KERNELS[head->type][0](head, &panel, 1, &x, &sums);
    ((HeadInput *)row_at(job->inputs, row))->threshold = sums[token % PANEL_ROWS / LANES][token % LANES];
}

/* Adds the shift to a panel's estimates, and returns whether one of them may be the greatest logit, or not finite. */
INLINE int shift_and_test(const ScreenOp *op, const HeadInput *input, int64_t panel, float *logits) {
    Ints may_win = {0};
    FOR_PANEL(v) {
        const int64_t token = panel * PANEL_ROWS + v * LANES, left = op->head.rows - token;
        const Floats estimate = load_some(logits + token, left) + input->shift;
        const Floats bound = load(op->errors + token) * input->rest + load(op->slacks + token) * input->whole;
        store_some(logits + token, estimate, left);
        may_win |= ~(estimate + bound < input->threshold);
    }
    return sum_lanes(to_floats(may_win)) != 0;
}

/* Pairs of a panel and a row, which wait for the head's product until there is one for each stream that it
   reads side by side. */
typedef struct { int count; int64_t panels[STREAMS], rows[STREAMS]; } Doubts;

static void settle(const ScreenJob *job, Doubts *doubts) {
    const ScreenOp *op = job->op;
    const Product product = {&op->head, .out = strided(job->batch, op->out)};
    const uint8_t *panels[STREAMS];
    const void *x[STREAMS];
    PanelSums sums[STREAMS];
    for (int i = 0; i < doubts->count; i++)
        panels[i] = panel_at(&op->head, doubts->panels[i]), x[i] = row_of(job->batch, op->x, doubts->rows[i]);
    STREAM_KERNELS[op->head.type][0](&op->head, panels, doubts->count, x, sums);
    for (int i = 0; i < doubts->count; i++) store_results(&product, doubts->panels[i], doubts->rows[i], 1, sums + i);
    __atomic_fetch_add(op->num_settled, doubts->count, __ATOMIC_RELAXED);
    doubts->count = 0;
}

static void screen_panels(const void *context, int64_t first, int64_t end) {
    const ScreenJob *job = context;
    const ScreenOp op = *job->op; /* a copy, which the stores cannot change */
    Doubts doubts = {0};
    for (int64_t row = 0; row < row_count(job->batch, op.out); row++) {
        const HeadInput input = *(HeadInput *)row_at(job->inputs, row);
        float *logits = row_of(job->batch, op.out, row);
        for (int64_t panel = first; panel < end; panel++) {
            if (!shift_and_test(&op, &input, panel, logits)) continue;
            doubts.panels[doubts.count] = panel, doubts.rows[doubts.count++] = row;
            if (doubts.count == STREAMS || is_lone(op.head.type, 1)) settle(job, &doubts);
        }
    }
    if (doubts.count) settle(job, &doubts);
}

static void run_screen(const Batch *batch, const ScreenOp *op) {
    const int64_t rows = row_count(batch, op->out), slices = op->coarse.columns / SLICE_COLUMNS;
    float *floats = (float *)batch->scratch;
    const Strided inputs = {(char *)(floats + op->head.columns), sizeof(HeadInput) + slices * sizeof(Quants)};
    for (int64_t row = 0; row < rows; row++) prepare_input(op, row_of(batch, op->x, row), floats, row_at(inputs, row));
    const Strided quants = {inputs.first + sizeof(HeadInput), inputs.stride};
    run_products(batch, &(Product){&op->coarse, .tokens = rows, .quants = quants, .out = strided(batch, op->out)}, 1);
    const ScreenJob job = {batch, op, inputs};
    parallel_for(batch->threads, rows, find_threshold, &job);
    parallel_ranges(batch->threads, panel_count(&op->head), SCREENED_PANELS, screen_panels, &job);
}
