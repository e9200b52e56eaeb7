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

enum { SLICE_VECTORS = SLICE_COLUMNS / LANES, SLICES_AT_ONCE = 8 };

/* The scale bounds each pair of neighbours' sum, as well as each value. So two unsigned bytes times a pair cannot
   pass 255 * 128, and fit the 16 bits that SIMD byte products give, without the usual juggling of signs. */
INLINE float slice_scale(const float *x) {
    Floats singles = {0}, pairs = {0}, poison = {0};
    UNROLL for (int i = 0; i < SLICE_VECTORS; i++) {
        Floats values = load(x + i * LANES);
        singles = maximum(singles, absolute(values));
        pairs = maximum(pairs, absolute(values + swap_lanes(values, 1)));
        poison = fused(values, splat(0), poison); /* rounding would hide a NaN or an infinity */
    }
    /* The finest steps that rounding cannot take past 127 for a value, or 128 for a pair. */
    return max_lanes(maximum(singles * (1 / 127.49f), pairs * (1 / 127.99f))) + sum_lanes(poison);
}

INLINE void round_slice(const float *x, Quants *out) {
    const float scale = out->scale, inverse = scale > 1e-30f ? 1 / scale : 0;
    Floats halves[2] = {0};
    Ints ints[SLICE_VECTORS];
    UNROLL for (int i = 0; i < SLICE_VECTORS; i++) {
        Floats rounded = fused(load(x + i * LANES), splat(inverse), splat(ROUNDER));
        ints[i] = (Ints)((Words)rounded - (Words)splat(ROUNDER));
        halves[2 * i / SLICE_VECTORS] += rounded - ROUNDER;
    }
    store_bytes(out->bytes, ints);
    const float low = sum_lanes(halves[0]), high = sum_lanes(halves[1]), sum = low + high;
    out->sum = scale * sum;
    out->half_sums[0] = scale * low;
    out->half_sums[1] = scale * high;
    out->wide_start = sum == sum ? -WIDE_ZERO * (int32_t)sum : 0;
}

/* Each half is one long chain of dependent steps, so several slices' are put side by side. */
static void quantize_row(const float *x, Quants *out, int64_t width) {
    for (int64_t first = 0; first < width / SLICE_COLUMNS; first += SLICES_AT_ONCE) {
        const int64_t end = MIN(first + SLICES_AT_ONCE, width / SLICE_COLUMNS);
        for (int64_t i = first; i < end; i++) out[i].scale = slice_scale(x + i * SLICE_COLUMNS);
        for (int64_t i = first; i < end; i++) round_slice(x + i * SLICE_COLUMNS, out + i);
    }
}
