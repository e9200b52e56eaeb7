/* Two tokens' products with weights of the wide form on AVX2, as a software pipeline. The arithmetic is slice.h's.

   In slice.h, each multiplication is followed at once by the additions that need its result. Waiting additions fill the
   core's scheduler, and Zen 2 then sends some to the only port that multiplies. So here each addition is put a few
   multiplications later, when its inputs are ready. Zen 3 has two such ports, and is faster with larger tiles. */
#pragma once
#include "chunk.h"

enum {
    PIPELINE_TOKENS = 2,            /* the other registers hold what is under way */
    PAIR_TERMS = 2 * PANEL_VECTORS, /* a term is one quad of one token, times one vector of rows */
    SLICE_TERMS = PIPELINE_TOKENS * QUADS * PANEL_VECTORS,
};

typedef enum { MULTIPLY, WIDEN, ACCUMULATE, SCALE, STAGES } Stage;

/* How many terms each stage runs behind the first. With longer lags, the registers run out. */
static const int LAGS[STAGES] = {0, 3, 7, 11};

typedef struct {
    Words codes[QUADS][PANEL_VECTORS], bytes;
    Ints terms[SLICE_TERMS]; /* each as its latest stage left it */
    TileDots dots[PIPELINE_TOKENS];
} Pipeline;

INLINE Ints in_order(Ints x) {
    keep_in_order(x);
    return x;
}

/* One stage of term `n` of slice `index`. */
INLINE void advance(WeightType type, Pipeline *pipeline, Stage stage, int n, Chunk chunk, const void *const rows[],
                    int64_t index, PanelSums sums[]) {
    const int t = n / PAIR_TERMS % PIPELINE_TOKENS, v = n % PANEL_VECTORS;
    const int quad = n / (PAIR_TERMS * PIPELINE_TOKENS) * 2 + n % PAIR_TERMS / PANEL_VECTORS, ends_pair = quad % 2;
    const Source slice = chunk_slice(type, chunk, index);
    const Quants *x = (const Quants *)rows[t] + index;
    Ints *term = &pipeline->terms[n], *dot = &pipeline->dots[t][v];
    if (stage == MULTIPLY) {
        if (t == 0) pipeline->codes[quad][v] = (Words)in_order((Ints)codes_of(type, slice, quad, v));
        if (v == 0) pipeline->bytes = (Words)in_order((Ints)splat_word(x->bytes + 4 * quad));
        *term = in_order(dot_bytes((Ints){0}, pipeline->codes[quad][v], pipeline->bytes));
    } else if (stage == WIDEN) {
        const Ints before = ends_pair ? term[-PANEL_VECTORS] : empty_partial(type, x, quad);
        const Ints partial = (Ints)((UnsignedShorts)*term + (UnsignedShorts)before);
        *term = in_order(ends_pair ? widen(partial) : partial);
    } else if (stage == ACCUMULATE && ends_pair) {
        *dot = quad == 1 ? *term : *dot + *term;
        if (quad == QUADS - 1) *term = in_order((Ints)to_floats(*dot));
        else *dot = in_order(*dot);
    } else if (stage == SCALE && quad == QUADS - 1) {
        const Floats scale = factors_of(type, slice, 0, v).scale * splat(x->scale);
        sums[t][v] = (Floats)in_order((Ints)fused((Floats)*term, scale, sums[t][v]));
    }
}

/* If `begins`, starts on slice `index`. If `finishes`, meanwhile completes the slice before it. */
INLINE void overlap_slices(WeightType type, Pipeline *pipeline, int begins, int finishes, Chunk chunk,
                           const void *const rows[], int64_t index, PanelSums sums[]) {
    UNROLL for (int n = 0; n < SLICE_TERMS; n++) UNROLL for (int stage = 0; stage < STAGES; stage++) {
        const int is_earlier = n < LAGS[stage], term = n - LAGS[stage] + is_earlier * SLICE_TERMS;
        if (is_earlier ? finishes : begins) advance(type, pipeline, stage, term, chunk, rows, index - is_earlier, sums);
    }
    IN_ORDER();
}

/* sums[t] += the chunk . rows[t] */
INLINE void pipe_chunk(WeightType type, Chunk chunk, const void *const rows[], PanelSums sums[], Lookahead *ahead) {
    const int64_t slices = chunk.columns / SLICE_COLUMNS;
    Pipeline pipeline;
    look_ahead(ahead);
    overlap_slices(type, &pipeline, 1, 0, chunk, rows, 0, sums);
    for (int64_t index = 1; index < slices; index++) {
        look_ahead(ahead);
        overlap_slices(type, &pipeline, 1, 1, chunk, rows, index, sums);
    }
    overlap_slices(type, &pipeline, 0, 1, chunk, rows, slices, sums);
}
