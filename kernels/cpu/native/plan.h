/* What Python hands to C. kernels/cpu/abi.py mirrors these structs, and has checked every size and index. */
#pragma once
#include <stdint.h>

#include "pool.h"
#include "weight_types.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum { PAGE_TOKENS = 32, MAX_LATENT_SIZE = 640, MAX_EXPERTS = 4096, MAX_PROJECTIONS = 4 };

typedef enum { SILU, GELU, SIGMOID, TANH, CLAMPED_SWIGLU, RELU_SQUARED, GELU_ERF } Activation;

/* Each set is a subset of the one before, so that work whose result nobody reads is left out. */
enum { ALL_ROWS, OUTPUT_ROWS, LOGIT_ROWS, ROW_SETS };

typedef struct {
    int32_t token, position, lane;
    int32_t source; /* this row's index in the set before */
} Row;

/* What a row has beyond its token, in a batch that is not plain text. */
typedef struct {
    const float *embedding; /* or NULL */
    int32_t axes[3];        /* its position for rope and tables */
    int32_t later_rows;     /* in its span */
} Extras;

typedef struct {
    int32_t first_row, count;
    int32_t pages[2]; /* per pool: position p is in page tables[pages[pool] + p / PAGE_TOKENS] */
    int32_t resume;   /* a slot, or -1 for zeros */
    int32_t saves, save_count; /* pairs of (index in the lane, slot), from tables[saves] */
} Lane;

typedef struct {
    ThreadPool *threads;
    int64_t counts[ROW_SETS];
    const Row *rows[ROW_SETS];
    char *arenas[ROW_SETS];
    int64_t lane_count;
    const Lane *lanes;
    const int32_t *tables;
    const Extras *extras; /* for each of ALL_ROWS, or NULL */
    char *pools[3]; /* full pages, window pages, recurrent slots */
    int64_t unit_strides[3];
    char *scratch; /* for use within one op */
    int64_t scratch_bytes;
} Batch;

INLINE Extras extras_of(const Batch *batch, int64_t set, int64_t row) {
    const int32_t position = batch->rows[set][row].position;
    if (!batch->extras) return (Extras){.axes = {position, position, position}};
    for (; set != ALL_ROWS; set--) row = batch->rows[set][row].source;
    return batch->extras[row];
}

/* A buffer of [rows of the set, stride bytes]. `offset` is per row too, so that one plan serves any batch. */
typedef struct {
    int64_t set, offset, stride;
    int64_t width; /* in columns; 0 if the value is absent */
    int64_t bytes; /* of a row, without the padding that `stride` may add */
} Value;

INLINE int64_t row_count(const Batch *batch, Value value) { return batch->counts[value.set]; }

INLINE void *row_of(const Batch *batch, Value value, int64_t row) {
    return batch->arenas[value.set] + value.offset * row_count(batch, value) + row * value.stride;
}

/* Repacked weights: [experts, panels, blocks] */
typedef struct {
    const uint8_t *data;
    const float *bias; /* [experts, rows], or NULL */
    const float *scale; /* [experts], or NULL */
    const void *codebook; /* for the types that have one */
    int64_t type, rows, columns;
} Matrix;

/* A product reads whichever form its weights need. */
typedef struct { Value floats, quants; } Input;

typedef struct {
    Matrix matrix, up; /* with `up`, the result is activation(matrix x) * (up x) */
    int64_t activation;
    Value residual, out;
} Projection;

/* Within a page: [heads][keys: head_size, PAGE_TOKENS | values: PAGE_TOKENS, value_size], in float16.
   A latent cache has the keys alone. */
typedef struct { int64_t pool, offset, heads, head_size, value_size, latent, window; } Cache;

/* Each row of `turns` holds n cosines, then n sines. */
typedef struct { Value turns; int64_t interleaved; } Rope;

typedef struct { Value out; Matrix table; int64_t by_position, axis; } EmbedOp;
typedef struct { Value out, otherwise; int64_t start; } GivenOp;
typedef struct { Value out, x; } GatherOp;
typedef struct { Value out, x; int64_t bounded; } QuantizeOp; /* ops/quantize.h explains `bounded` */
typedef struct { Value out, a, b; } BinaryOp;
typedef struct { Value out, x; int64_t activation; } ActivateOp;
typedef struct { Value out, x; double factor; } ScaleOp;
typedef struct { Value out, x; double low, high; } ClampOp;
typedef struct { Value out, x; int64_t start, groups; } ColumnsOp;
typedef struct { Value out, x; int64_t period; double growth; } ScaleByPositionOp;
typedef struct { Value out, a, b; int64_t groups, shared; } ConcatOp;
typedef struct { Value out; Input x; Matrix matrix; } ProjectHeadsOp;
typedef struct { Input x; int64_t count; Projection projections[MAX_PROJECTIONS]; } ProjectOp;
typedef struct { Value out; const float *frequencies; const int32_t *axes; double magnitude; } TurnsOp;
typedef struct { Value k, v; Cache cache; Rope rope; } StoreOp;

typedef struct {
    Value out, quants, x; /* if `quants` has a width, each row of `out` is quantized into it */
    int64_t bounded, size, centered, gain_width;
    double eps;
    const float *gain, *bias;
} NormOp;

typedef struct {
    Value out, q;
    Cache cache;
    Rope rope;
    double scale;
    int64_t lookahead;
    const float *sinks;
    Value blocks; /* working space: three int32 for each query head */
} AttendOp;

typedef struct {
    int64_t sigmoid, groups, groups_used, group_top, normalized;
    double scale;
    const float *bias;
} Routing;

typedef struct {
    Value out, scores;
    Input x;
    Matrix gate, up, down; /* `gate` may be absent */
    int64_t used, activation;
    int64_t bounded; /* as `inner` is quantized */
    int64_t paged; /* the matrices are in a mapped file that memory cannot hold */
    const float *scales;
    Routing routing;
    Value routes, sources, results; /* working space, like `inner`: for each expert used, 3, 1 and out.width words */
    Input inner;
} ExpertsOp;

typedef struct {
    Value out, x;
    int64_t offset, taps, activation; /* `offset` is the block's, in a slot */
    const float *weights; /* [taps, channels] */
    const float *bias;
} ConvolveOp;

typedef struct {
    Value out, xbc, steps;
    Value gates; /* working space: two floats for each head */
    int64_t offset, groups, state_size, head_size;
    const float *decay, *step_bias, *skip;
} ScanOp;

typedef struct {
    Value out, alpha, beta;
    ConvolveOp convolution; /* its result is working space, with two more floats for each value head */
    int64_t key_heads, value_heads, key_size, value_size, grouped;
    const float *decay, *alpha_bias;
    double eps;
} DeltaOp;

/* It stands in for the product `out` = `head` `x`, where `x` is quantized. Building fills `coarse` and the floats. */
typedef struct {
    Value out, x;
    Matrix head, coarse;
    int64_t *num_settled;           /* counts the products of one of the head's panels and one row */
    const int32_t *outliers;        /* rising columns, as many as a slice has */
    float *centre;                  /* [columns] */
    float *errors, *slacks;         /* for each row of the head's panels */
    int64_t first_panel, end_panel; /* that are to be built now */
} ScreenOp;

typedef enum {
    OP_EMBED, OP_GATHER, OP_QUANTIZE, OP_ADD, OP_MULTIPLY, OP_ACTIVATE, OP_SCALE, OP_COLUMNS, OP_NORM,
    OP_PROJECT, OP_TURNS, OP_STORE, OP_ATTEND, OP_EXPERTS, OP_DELTA, OP_SCALE_BY_POSITION, OP_CONCAT,
    OP_PROJECT_HEADS, OP_CONVOLVE, OP_SCAN, OP_GIVEN, OP_CLAMP, OP_SCREEN, OP_BUILD_SCREEN,
} OpKind;

typedef struct { int64_t kind; const void *arguments; } Op;

/* Each instruction set exports one of these, as tk_run_<name>. It runs ops[next] to ops[end - 1], or stops early,
   after at least one, if *interrupt is set. It returns the index of the next op to run. */
typedef int64_t RunPlan(const Op *ops, int64_t next, int64_t end, const Batch *batch, const int32_t *interrupt);
