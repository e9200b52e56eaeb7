/* Turns LANES vectors, so that the rows of a square become its columns. */
#pragma once
#include "vector.h"

#define LOW_LANE(i, bit) ((i) & (bit) ? LANES + ((i) ^ (bit)) : (i))
#define HIGH_LANE(i, bit) ((i) & (bit) ? LANES + (i) : ((i) ^ (bit)) % LANES)
#define FOUR_LANES(f, i, bit) f(i, bit), f(i + 1, bit), f(i + 2, bit), f(i + 3, bit)
#if LANES == 16
#define EACH_LANE(f, bit) FOUR_LANES(f, 0, bit), FOUR_LANES(f, 4, bit), FOUR_LANES(f, 8, bit), FOUR_LANES(f, 12, bit)
#elif LANES == 8
#define EACH_LANE(f, bit) FOUR_LANES(f, 0, bit), FOUR_LANES(f, 4, bit)
#else
#define EACH_LANE(f, bit) FOUR_LANES(f, 0, bit)
#endif
#if defined(__clang__)
#define pick_lanes(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define pick_lanes(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

/* Swaps the elements whose row and lane differ in this bit. */
#define EXCHANGE(rows, bit)                                                \
    UNROLL for (int i = 0; i < LANES; i++) if (~i & bit & (LANES - 1)) {   \
        const Words a = rows[i], b = rows[i | bit];                        \
        rows[i] = pick_lanes(a, b, EACH_LANE(LOW_LANE, bit));              \
        rows[i | bit] = pick_lanes(a, b, EACH_LANE(HIGH_LANE, bit));       \
    }

INLINE void transpose(Words rows[LANES]) { EXCHANGE(rows, 8) EXCHANGE(rows, 4) EXCHANGE(rows, 2) EXCHANGE(rows, 1) }
