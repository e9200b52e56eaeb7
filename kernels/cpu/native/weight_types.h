/* GGUF's weight types, and their layout in memory.

   A panel is PANEL_ROWS rows. Its blocks keep the file's fields, but interleave the rows: what lay at
   byte `at` of a row's block, in a field of `size` bytes, lies at PANEL_ROWS * at + row * size. Fields are 4-byte
   words, but for short scales and codebook indexes. So a SIMD lane is a row, and no product needs a horizontal sum.
   For some types, regroup.h first moves bits to where they are cheaper to read. */
#pragma once
#include <stdint.h>

enum { PANEL_ROWS = 16, Q8_0_ZERO = 128 /* added to Q8_0's codes, so that AVX2 reads them in place */ };

/* name, GGML's number, weights and bytes in a block, and its short fields: where, how many, and their size */
#define WEIGHT_TYPES(X)               \
    X(F32, 0, 1, 4, 0, 0, 0)          \
    X(F16, 1, 1, 2, 0, 1, 2)          \
    X(BF16, 30, 1, 2, 0, 1, 2)        \
    X(Q4_0, 2, 32, 18, 0, 1, 2)       \
    X(Q4_1, 3, 32, 20, 0, 2, 2)       \
    X(Q5_0, 6, 32, 22, 0, 1, 2)       \
    X(Q5_1, 7, 32, 24, 0, 2, 2)       \
    X(Q8_0, 8, 32, 34, 0, 1, 2)       \
    X(Q2_K, 10, 256, 84, 80, 2, 2)    \
    X(Q3_K, 11, 256, 110, 108, 1, 2)  \
    X(Q4_K, 12, 256, 144, 0, 2, 2)    \
    X(Q5_K, 13, 256, 176, 0, 2, 2)    \
    X(Q6_K, 14, 256, 210, 0, 1, 2)    \
    X(IQ4_NL, 20, 32, 18, 0, 1, 2)    \
    X(IQ4_XS, 23, 256, 136, 0, 2, 2)  \
    X(MXFP4, 39, 32, 17, 0, 1, 1)     \
    X(NVFP4, 40, 64, 36, 0, 0, 0)     \
    X(Q1_0, 41, 128, 18, 0, 1, 2)     \
    X(Q2_0, 42, 64, 18, 0, 1, 2)      \
    X(TQ1_0, 34, 256, 54, 52, 1, 2)   \
    X(TQ2_0, 35, 256, 66, 64, 1, 2)   \
    X(IQ1_S, 19, 256, 50, 0, 25, 2)   \
    X(IQ1_M, 29, 256, 56, 0, 28, 2)   \
    X(IQ2_XXS, 16, 256, 66, 0, 17, 2) \
    X(IQ2_XS, 17, 256, 74, 0, 19, 2)  \
    X(IQ2_S, 22, 256, 82, 0, 21, 2)   \
    X(IQ3_XXS, 18, 256, 98, 0, 33, 2) \
    X(IQ3_S, 21, 256, 110, 0, 37, 2)

#define X(name, number, ...) name = number,
typedef enum { WEIGHT_TYPES(X) } WeightType;
#undef X

typedef struct { int weights, bytes, short_at, short_count, short_size; } BlockShape;

#define X(name, number, ...) [name] = {__VA_ARGS__},
static const BlockShape BLOCK_SHAPES[] = {WEIGHT_TYPES(X)};
#undef X

static inline int is_quantized(WeightType type) { return BLOCK_SHAPES[type].weights > 1; }

/* Of that many columns of one panel. */
static inline int64_t panel_bytes(WeightType type, int64_t columns) {
    return columns / BLOCK_SHAPES[type].weights * BLOCK_SHAPES[type].bytes * PANEL_ROWS;
}
