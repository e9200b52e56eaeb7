/* exp, log, sin and cos in double precision, from + - * / alone.

   IEEE 754 fixes the results of those four. The C library's functions differ in their last bit from one library to
   the next, and within glibc from one CPU to the next. */
#pragma once
#include <math.h>
#include <string.h>

#include "plan.h"

#define LN2_HIGH 0x1.62e42feep-1 /* its last 21 bits are 0, so that a multiple by an exponent is exact */
#define LN2_LOW 0x1.a39ef35793c76p-33
#define DOUBLE_ROUNDER 0x1.8p52 /* adding it rounds to an integer, which the sum's low bits then hold */

INLINE uint64_t double_bits(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE double double_from(uint64_t bits) {
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE double power_of_two(int exponent) { return double_from((uint64_t)(exponent + 1023) << 52); }

/* terms[0] + terms[step] x + terms[2 step] x^2 + ..., with `count` terms. */
INLINE double polynomial(double x, const double *terms, int step, int count) {
    double sum = terms[step * (count - 1)];
    _Pragma("GCC unroll 16") for (int i = count - 2; i >= 0; i--) sum = sum * x + terms[step * i];
    return sum;
}

static const double INVERSE_FACTORIALS[] = {
    1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800,
    1. / 39916800, 1. / 479001600, 1. / 6227020800, 1. / 87178291200, 1. / 1307674368000, 1. / 20922789888000,
};

/* Within two units in the last place, as are the logarithms. */
INLINE double own_exp(double x) {
    if (x != x) return x;
    x = MAX(-750, MIN(x, 750)); /* these give 0 and infinity */
    const double n = x * 0x1.71547652b82fep0 + DOUBLE_ROUNDER - DOUBLE_ROUNDER;
    const double rest = polynomial(x - n * LN2_HIGH - n * LN2_LOW, INVERSE_FACTORIALS, 1, 14);
    return rest * power_of_two((int)n / 2) * power_of_two((int)n - (int)n / 2); /* 2^n itself may not be a double */
}

INLINE double own_log(double x) {
    static const double TERMS[] = {2. / 3,  2. / 5,  2. / 7,  2. / 9,  2. / 11,
                                   2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
    if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x > 0 ? x : NAN;
    const int shift = x < 0x1p-1022 ? 54 : 0; /* a subnormal number has no exponent to read */
    const uint64_t bits = double_bits(x * power_of_two(shift));
    const int64_t exponent = (int64_t)(bits - double_bits(0x1.6a09e667f3bcdp-1)) >> 52;
    /* 1 + f is within a factor of sqrt(2) of 1. Its logarithm is 2 atanh(s), whose first term, 2 s, is f - s f. */
    const double f = double_from(bits - ((uint64_t)exponent << 52)) - 1, s = f / (2 + f), n = exponent - shift;
    return n * LN2_HIGH + (f - (s * (f - s * s * polynomial(s * s, TERMS, 1, 10)) - n * LN2_LOW));
}

/* log(1 + x) for a finite x, with the part of x that the sum rounds away. */
INLINE double own_log1p(double x) {
    const double sum = 1 + x;
    return own_log(sum) + (x - (sum - 1)) / sum;
}

typedef struct { double cos, sin; } Turn;

/* Within 3e-16 * max(1, |angle|), which is about what rounding the angle has already lost. It has no branch, so that
   a loop over it is vectorized. */
INLINE Turn own_sincos(double angle) {
    const double quarters = angle * 0x1.45f306dc9c883p-1, rounded = quarters + DOUBLE_ROUNDER;
    const double r = (quarters - (rounded - DOUBLE_ROUNDER)) * 0x1.921fb54442d18p0;
    const uint64_t cosine = double_bits(polynomial(-r * r, INVERSE_FACTORIALS, 2, 9));
    const uint64_t sine = double_bits(r * polynomial(-r * r, INVERSE_FACTORIALS + 1, 2, 8));
    const uint64_t quadrant = double_bits(rounded), swap = (cosine ^ sine) & -(quadrant & 1);
    return (Turn){double_from(cosine ^ swap ^ (quadrant + 1) >> 1 << 63),
                  double_from(sine ^ swap ^ quadrant >> 1 << 63)};
}
