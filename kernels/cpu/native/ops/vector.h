/* Loads, stores and functions on vectors. A row's tail goes through the same vector code as its body. */
#pragma once
#include "../elementary.h"

#ifndef keep_in_order
#define keep_in_order keep
#endif

#ifndef HAS_FUSED_IN_ORDER
INLINE Floats fused_in_order(Floats a, Floats b, Floats c) {
    c = fused(a, b, c);
    keep_in_order(c);
    return c;
}
#endif

enum { LINE = 64 }; /* bytes of a cache line */

#define LARGEST_HALF 65504.0f

/* For a length that is known only at run time. */
INLINE void fetch_bytes(const void *first, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += LINE) __builtin_prefetch((const char *)first + at);
}

/* The same for lines that are about to be written, which another core may hold. */
INLINE void claim_bytes(void *first, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += LINE) __builtin_prefetch((char *)first + at, 1);
}

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }
INLINE Floats clamp(Floats x, float low, float high) { return minimum(splat(high), maximum(splat(low), x)); }

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

/* `left` floats remain in the row; lanes past its end read as zero, and are not written. */
INLINE Floats load_some(const float *from, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float padded[LANES] = {0};
    if (left > 0) memcpy(padded, from, left * sizeof(float));
    return load(padded);
}

INLINE void store_some(float *to, Floats x, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) store(to, x);
    else if (left > 0) memcpy(to, (Floats[]){x}, left * sizeof(float));
}

/* Lane i takes lane i ^ distance. */
#define FOUR_SWAPPED(i, d) (i ^ d) % LANES, ((i + 1) ^ d) % LANES, ((i + 2) ^ d) % LANES, ((i + 3) ^ d) % LANES
#if LANES == 16
#define SWAPPED_LANES(d) FOUR_SWAPPED(0, d), FOUR_SWAPPED(4, d), FOUR_SWAPPED(8, d), FOUR_SWAPPED(12, d)
#elif LANES == 8
#define SWAPPED_LANES(d) FOUR_SWAPPED(0, d), FOUR_SWAPPED(4, d)
#else
#define SWAPPED_LANES(d) FOUR_SWAPPED(0, d)
#endif
#if defined(__clang__)
#define swap_lanes(x, distance) __builtin_shufflevector(x, x, SWAPPED_LANES(distance))
#else
#define swap_lanes(x, distance) __builtin_shuffle(x, (Ints){SWAPPED_LANES(distance)})
#endif

/* Its rounding depends on LANES, so alone it serves only sums that are exact. */
INLINE float sum_lanes(Floats x) {
    if (LANES == 16) x += swap_lanes(x, 8);
    if (LANES >= 8) x += swap_lanes(x, 4);
    x += swap_lanes(x, 2);
    return (x + swap_lanes(x, 1))[0];
}

INLINE float max_lanes(Floats x) {
    if (LANES == 16) x = maximum(x, swap_lanes(x, 8));
    if (LANES >= 8) x = maximum(x, swap_lanes(x, 4));
    x = maximum(x, swap_lanes(x, 2));
    return maximum(x, swap_lanes(x, 1))[0];
}

/* A sum along a row keeps SUM_LANES running sums, in as many vectors as that takes, and then adds the upper half of
   them to the lower until one is left. So its order is the same in every instruction set. */
enum { SUM_LANES = 16, SUM_VECTORS = SUM_LANES / LANES };

/* `count` is a power of two. It overwrites `sums`. */
INLINE float sum_vectors(Floats sums[], int count) {
    UNROLL for (int half = count / 2; half; half /= 2) UNROLL for (int v = 0; v < half; v++) sums[v] += sums[v + half];
    return sum_lanes(sums[0]);
}

INLINE float sum_floats(const float *x, int64_t count) {
    Floats sums[SUM_VECTORS] = {0};
    for (int64_t i = 0; i < count;)
        UNROLL for (int v = 0; v < SUM_VECTORS; v++, i += LANES) sums[v] += load_some(x + i, count - i);
    return sum_vectors(sums, SUM_VECTORS);
}

INLINE float dot_floats(const float *a, const float *b, int64_t count) {
    Floats sums[SUM_VECTORS] = {0};
    for (int64_t i = 0; i < count;) UNROLL for (int v = 0; v < SUM_VECTORS; v++, i += LANES)
        sums[v] = fused(load_some(a + i, count - i), load_some(b + i, count - i), sums[v]);
    return sum_vectors(sums, SUM_VECTORS);
}

/* Adding this rounds a small float to an integer, which the sum's low bits then hold. */
#define ROUNDER 0x1.8p23f

enum { MAX_ABREAST = 4 };

/* Within 2e-7 of e^x. Exactly 0 below -80, which masks scores and keeps slow subnormals out of later products.
   Each step waits for the one before, so a few vectors go abreast in little more than the time of one. */
INLINE void exponentials(Floats x[], int count) {
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats rest[MAX_ABREAST], series[MAX_ABREAST], rounded[MAX_ABREAST];
    UNROLL for (int v = 0; v < count; v++) {
        const Floats bounded = clamp(x[v], -80.0f, 88.0f);
        rounded[v] = fused(bounded, splat(1.44269504f), splat(ROUNDER));
        const Floats n = rounded[v] - ROUNDER;
        rest[v] = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), bounded)); /* x - n ln 2, in parts */
        series[v] = splat(1.0f / 720);
    }
    UNROLL for (int i = 0; i < 6; i++) UNROLL for (int v = 0; v < count; v++) {
        Floats sum = fused(series[v], rest[v], splat(terms[i]));
        if (count > 1) keep_in_order(sum);
        series[v] = sum;
    }
    UNROLL for (int v = 0; v < count; v++)
        x[v] = (Floats)((Ints)(series[v] * (Floats)(((Words)rounded[v] + 127) << 23)) & ~(x[v] < -80.0f));
}

INLINE Floats exponential(Floats x) {
    exponentials(&x, 1);
    return x;
}

INLINE Floats chance_from(Floats odds_against) { return 1.0f / (1.0f + odds_against); }
INLINE Floats sigmoid(Floats x) { return chance_from(exponential(-x)); }

INLINE float softplus(float x) { return x > 20 ? x : own_log1p(own_exp(x)); }

/* Within 1e-7 of the chance that a normal variable exceeds z >= 0 (Abramowitz and Stegun, 26.2.17). */
INLINE Floats normal_tail(Floats z) {
    const Floats t = 1.0f / fused(z, splat(0.2316419f), splat(1));
    Floats series = splat(1.330274429f);
    const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    UNROLL for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    return series * t * 0.39894228f * exponential(-0.5f * z * z);
}

INLINE Floats activate(Activation activation, Floats x) {
    switch (activation) {
    case SILU: return x * sigmoid(x);
    case GELU: return x * sigmoid(x * fused(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case GELU_ERF: return maximum(splat(0), x) - absolute(x) * normal_tail(absolute(x));
    case SIGMOID: return sigmoid(x);
    case RELU_SQUARED: return maximum(splat(0), x) * maximum(splat(0), x);
    default: return 2.0f * sigmoid(2.0f * x) - 1.0f;
    }
}

INLINE Floats gate(Activation activation, Floats x, Floats up) {
    if (activation != CLAMPED_SWIGLU) return activate(activation, x) * up;
    x = minimum(splat(7), x);
    return x * sigmoid(1.702f * x) * (clamp(up, -7, 7) + 1.0f);
}

/* `gate` with SILU, which most models have, for MAX_ABREAST vectors in place. */
INLINE void silu_gates(Floats x[], const Floats up[]) {
    Floats powers[MAX_ABREAST];
    UNROLL for (int v = 0; v < MAX_ABREAST; v++) powers[v] = -x[v];
    exponentials(powers, MAX_ABREAST);
    UNROLL for (int v = 0; v < MAX_ABREAST; v++) x[v] = x[v] * chance_from(powers[v]) * up[v];
}

/* The sum of (x - mean)^2. Its rows are long, so twice the usual running sums keep the pipelines full. */
INLINE float sum_squares(const float *x, int64_t count, float mean) {
    Floats sums[2 * SUM_VECTORS] = {0};
    int64_t i = 0;
    for (; i + 2 * SUM_LANES <= count; i += 2 * SUM_LANES) UNROLL for (int j = 0; j < 2 * SUM_VECTORS; j++) {
        Floats centered = load(x + i + j * LANES) - mean;
        sums[j] = fused(centered, centered, sums[j]);
    }
    float sum = sum_vectors(sums, 2 * SUM_VECTORS);
    for (; i < count; i++) sum += (x[i] - mean) * (x[i] - mean);
    return sum;
}
