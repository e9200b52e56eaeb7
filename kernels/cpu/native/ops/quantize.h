/* Activations as signed bytes, for products with quantized weights. */
#pragma once
#include "vector.h"

enum { SLICE_COLUMNS = 32 };

typedef struct {
    int8_t bytes[SLICE_COLUMNS];
    float scale;
    float sum, half_sums[2]; /* of scale * bytes, to multiply the weights' offsets by */
    int32_t wide_start;      /* cancels WIDE_ZERO */
} Quants;

/* The scale bounds each pair of neighbours' sum, as well as each value. So two unsigned bytes times a pair cannot
   pass 255 * 128, and fit the 16 bits that SIMD byte products give, without the usual juggling of signs. */
INLINE void quantize_slice(const float *x, Quants *out) {
    enum { COUNT = SLICE_COLUMNS / LANES };
    Floats largest = {0}, poison = {0}, halves[2] = {0};
    UNROLL for (int i = 0; i < COUNT; i++) {
        Floats values = load(x + i * LANES);
        largest = maximum(largest, maximum(absolute(values), absolute(values + swap_lanes(values, 1))));
        poison = fused(values, splat(0), poison); /* rounding would hide a NaN or an infinity */
    }
    float bound = max_lanes(largest), inverse = bound > 1e-30f ? 127 / bound : 0;
    Ints ints[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) {
        Floats rounded = load(x + i * LANES) * inverse + ROUNDER;
        ints[i] = (Ints)((Words)rounded << 24) >> 24;
        halves[2 * i / COUNT] += to_floats(ints[i]);
    }
    store_bytes(out->bytes, ints);
    float low = sum_lanes(halves[0]), high = sum_lanes(halves[1]);
    out->scale = bound * (1.0f / 127) + sum_lanes(poison);
    out->sum = out->scale * (low + high);
    out->half_sums[0] = out->scale * low;
    out->half_sums[1] = out->scale * high;
    out->wide_start = -WIDE_ZERO * (int32_t)(low + high);
}

static void quantize_row(const float *x, Quants *out, int64_t width) {
    for (int64_t i = 0; i < width / SLICE_COLUMNS; i++) quantize_slice(x + i * SLICE_COLUMNS, out + i);
}
