/* Makes the coarse copy of an output head that screen.h multiplies, and measures how far each row is from the head's.

   The copy is Q4_0, of each row less a centre that all rows share. A hidden row has much of its length in a few
   columns, the outliers, where an error counts the most. So one more slice holds the errors that were left there. */
#pragma once
#include "matmul.h"

enum {
    OUTLIERS = SLICE_COLUMNS,
    CENTRE_ROWS = 256, /* any centre is correct, and the mean of a sample is nearly as good as that of all */
};

static void find_centre(const Matrix *head, float *restrict centre, float *restrict row) {
    memset(centre, 0, head->columns * sizeof(float));
    for (int64_t i = 0; i < CENTRE_ROWS; i++) {
        read_matrix_row(head, i * head->rows / CENTRE_ROWS, row);
        for (int64_t column = 0; column < head->columns; column++) centre[column] += row[column] / CENTRE_ROWS;
    }
}

/* Writes vector `v` of a Q4_0 block's rows. It leaves the errors in `x`, and returns the sums of their squares. */
static Floats round_to_q4_0(Floats x[SLICE_COLUMNS], uint8_t *block, int v) {
    const Fields f = {block, v * LANES};
    Floats highest = {0}, lowest = {0}, squares = {0};
    for (int i = 0; i < SLICE_COLUMNS; i++) highest = maximum(highest, x[i]), lowest = minimum(lowest, x[i]);
    const Ints sign = (highest > -lowest) & INT32_MIN; /* the farthest value gets the code of -8 */
    const Floats step = minimum(splat(LARGEST_HALF), maximum(highest, -lowest) / 8); /* as `store_halves` asks */
    store_halves((void *)field(f, 0, 2), (Floats)((Ints)step | sign));
    const Floats scale = half(f, 0), inverse = (Floats)((Ints)(1 / scale) & (scale != 0));
    UNROLL for (int quad = 0; quad < QUADS / 2; quad++) {
        Words codes = {0};
        UNROLL for (int nibble = 0; nibble < 8; nibble++) {
            Floats *value = x + nibble % 2 * SLICE_COLUMNS / 2 + 4 * quad + nibble / 2;
            const Floats rounded = clamp(*value * inverse, -8, 7) + (ROUNDER + 8);
            codes |= ((Words)rounded & 0xF) << 4 * nibble;
            *value = fused((ROUNDER + 8) - rounded, scale, *value);
            squares = fused(*value, *value, squares);
        }
        store((void *)field(f, 2 + 4 * quad, 4), (Floats)codes);
    }
    return squares;
}

/* From a sum of squares. What is added outweighs any squares that were too small for a float. */
INLINE float norm_from(float squares) { return sqrtf(squares + 1e-30f); }

/* Sums of squares along rows. A weight's magnitude is that of the terms that a product adds up for it. */
typedef struct { Floats errors, magnitudes; } Squares;

/* Vector `v` of one slice of the head, from column `first`. It leaves the errors in `x`. */
INLINE void copy_slice(const ScreenOp *op, const Slice *slice, int64_t first, int v, uint8_t *block,
                       Floats x[SLICE_COLUMNS], Squares *squares) {
    UNROLL for (int i = 0; i < SLICE_COLUMNS; i++) {
        const Terms terms = terms_of(op->head.type, slice, i, v);
        const float centre = op->centre[first + i];
        const Floats magnitude = absolute(terms.scaled) + absolute(terms.offset) + fabsf(centre);
        squares->magnitudes = fused(magnitude, magnitude, squares->magnitudes);
        x[i] = terms.scaled + terms.offset - centre;
    }
    squares->errors += round_to_q4_0(x, block, v);
}

static void coarse_panel(const void *context, int64_t task) {
    const ScreenOp *op = context;
    const int64_t panel = op->first_panel + task;
    const Matrix *head = &op->head;
    const int slices = BLOCK_SHAPES[head->type].weights / SLICE_COLUMNS;
    uint8_t *block = (uint8_t *)panel_at(&op->coarse, panel);
    Floats x[PANEL_VECTORS][SLICE_COLUMNS], outliers[PANEL_VECTORS][OUTLIERS];
    Squares squares[PANEL_VECTORS] = {0};
    Slice unpacked[BLOCK_SLICES];
    Lookahead ahead = {panel_at(head, panel + 1), panel_bytes(head->type, 256) / BLOCK_SLICES / LINE};
    for (int64_t first = 0, found = 0; first < head->columns; first += SLICE_COLUMNS) {
        const int s = first / SLICE_COLUMNS % slices;
        const uint8_t *source = panel_at(head, panel) + panel_bytes(head->type, first);
        if (!s) UNPACKERS[head->type](head, source, slices, 0, unpacked, &ahead);
        ROLLED for (int v = 0; v < PANEL_VECTORS; v++) copy_slice(op, unpacked + s, first, v, block, x[v], squares + v);
        for (; found < OUTLIERS && op->outliers[found] < first + SLICE_COLUMNS; found++)
            FOR_PANEL(v) outliers[v][found] = x[v][op->outliers[found] - first];
        block += panel_bytes(Q4_0, SLICE_COLUMNS);
    }
    /* Times the norms of a row's magnitudes and of the input, this exceeds all the rounding that floats can add: in the
       head's product, the copy's and the centre's, and in the norms. Each takes at most one step for 8 columns. */
    const float rounding = (head->columns + 256) * 0x1p-23f;
    FOR_PANEL(v) {
        const Floats left = round_to_q4_0(outliers[v], block, v);
        for (int64_t lane = 0, row = panel * PANEL_ROWS + v * LANES; lane < LANES; lane++, row++) {
            op->errors[row] = norm_from(squares[v].errors[lane]);
            op->slacks[row] = norm_from(left[lane]) + rounding * norm_from(squares[v].magnitudes[lane]);
        }
    }
}

static void run_build_screen(const Batch *batch, const ScreenOp *op) {
    if (!op->first_panel) find_centre(&op->head, op->centre, (float *)batch->scratch);
    parallel_for(batch->threads, op->end_panel - op->first_panel, coarse_panel, op);
}
