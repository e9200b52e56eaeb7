/* Activations as signed bytes, for products with quantized weights. While they are rounded, a lane is a slice.

   A value is its byte times its slice's scale. That is a 16-bit multiple of a unit which the row shares, so AVX2 can
   apply the multiple in the instruction that widens a dot product: see `counts_in_units`.

   Products with large codes would overflow AVX2's 16-bit sums, so their bytes are `bounded`, and a search among scales
   wins back what the bounds cost. Small codes need neither, which halves the work. ../../rounding.py chooses. */
#pragma once
#include "transpose.h"

enum { SLICE_COLUMNS = 32, QUADS = SLICE_COLUMNS / 4, CANDIDATES = 8 };

typedef struct {
    int8_t bytes[SLICE_COLUMNS];
    float scale, multiple;
    float unit;              /* a power of two, or NaN for a row that cannot be rounded */
    float sum, half_sums[2]; /* of multiple * bytes, to multiply the weights' offsets by */
    /* What a dot product starts at, so that the weights' zero code cancels: the partial sum of bytes * -(that code). */
    int32_t narrow_start; /* for a zero code of 8 */
    union {
        struct {                            /* where a partial sum has 16 bits: */
            int32_t wide_starts[QUADS / 2]; /* for WIDE_ZERO, one for each pair of quads */
            int16_t multiples[2];           /* `multiple`, for each half of a lane */
        };
        struct {                      /* and where it has 32: */
            int32_t wide_start;       /* one for all the quads */
            int32_t folded_starts[2]; /* for zero codes of 0 and 8, less the bytes' cross products */
        };
    };
} Quants;

_Static_assert(sizeof(Quants) == 80, "QUANTS_BYTES in abi.py must be the same");

INLINE Ints times_partial(Ints partial, int factor) {
    return PARTIAL_BITS == 16 ? (Ints)((UnsignedShorts)partial * (uint16_t)factor) : partial * factor;
}

static const float LEAST_MAGNITUDE = 1e-30f; /* a smaller one is taken for this, so that its step is a normal number */

/* The least power of two in which no slice's multiple can exceed 16 bits. It is NaN if a value is not finite, or so
   large that a sum of four is not, which rounding would hide. */
INLINE float find_unit(const float *x, int64_t width) {
    /* If all of a slice's values are equal, `find_range` allows a quarter of 255 steps, and the last candidate has
       fewer still. One more is to spare, for the rounding of this arithmetic. */
    enum { FEWEST_STEPS = 255 / 4 - CANDIDATES };
    int32_t highest = 0; /* as an integer, so that NaN is the highest of all */
    for (int64_t i = 0; i < width; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        highest = MAX(highest, bits & INT32_MAX);
    }
    const Floats largest = maximum(splat(LEAST_MAGNITUDE), (Floats)(highest + (Ints){0}));
    const Ints power = (Ints)(largest * (2.0f / FEWEST_STEPS / INT16_MAX)) & 0x7F800000;
    const Floats poison = largest * 4 * 0; /* zero, unless that is infinity times zero */
    return ((Floats)power + poison)[0];
}

/* The finest step with which 16-bit partial sums stay exact for any codes:
   - two neighbours add up to at most 128, so their products with unsigned bytes do not saturate;
   - they and the two that lie a quad further have magnitudes that add up to at most 255. So the products of all four
     with signed bytes fit, however their sum wraps on the way.
   Rounding adds up to half a step to each value. */
INLINE Floats bounded_step(const Floats x[SLICE_COLUMNS]) {
    Floats pairs = {0}, fours = {0};
    UNROLL for (int i = 0; i < QUADS; i++) {
        const Floats *at = x + i / 2 * 8 + i % 2 * 2;
        const Floats a = at[0], b = at[1], c = at[4], d = at[5];
        pairs = maximum(pairs, maximum(absolute(a + b), absolute(c + d)));
        fours = maximum(fours, (absolute(a) + absolute(b)) + (absolute(c) + absolute(d)));
    }
    return maximum(pairs * (1 / 127.99f), fours * (1 / 253.99f));
}

typedef struct { Floats inverse, most_steps; } Range;

/* The inverse of the largest magnitude, and the most steps that it can span: 127, unless a bound allows fewer.
   Also, winograd.h adds a code below 16 to each value, so none may exceed +112. To lose the least by that, the value
   of largest magnitude always becomes a negative byte: if it is positive, `inverse` and so the scale are negative. */
INLINE Range find_range(const Floats x[SLICE_COLUMNS], int bounded) {
    Floats highest = {0}, lowest = {0};
    UNROLL for (const Floats *at = x; at < x + SLICE_COLUMNS; at += 4) {
        highest = maximum(highest, maximum(maximum(at[0], at[1]), maximum(at[2], at[3])));
        lowest = minimum(lowest, minimum(minimum(at[0], at[1]), minimum(at[2], at[3])));
    }
    const Floats singles = maximum(splat(LEAST_MAGNITUDE), maximum(highest, -lowest));
    const Ints sign = (highest > -lowest) & INT32_MIN;
    Floats step = maximum(singles * (1 / 127.49f), minimum(highest, -lowest) * (1 / 112.49f));
    if (bounded) step = maximum(step, bounded_step(x));
    return (Range){1 / (Floats)((Ints)singles | sign), (singles / step - 0.5f + ROUNDER) - ROUNDER};
}

/* Of the CANDIDATES greatest counts of steps, the one that leaves the least squared error. That wins back what the
   bounds cost. Read as signed, the 16-bit fraction of a number is the error of rounding it. */
INLINE Floats best_steps(const Floats x[SLICE_COLUMNS], Range range) {
    const Words most = (Words)(range.most_steps + ROUNDER) & 0xFF;
    Shorts squares[CANDIDATES];
    UNROLL for (int fewer = 0; fewer < CANDIDATES; fewer++) squares[fewer] = (Shorts){0};
    ROLLED for (int i = 0; i < SLICE_COLUMNS; i += 2) {
        /* Between 128 and 256, a float's low 16 bits are its fraction. */
        const Words first = (Words)fused(x[i], range.inverse, splat(192));
        const Words second = (Words)fused(x[i + 1], range.inverse, splat(192));
        const UnsignedShorts share = (UnsignedShorts)((first & 0xFFFF) | second << 16);
        UnsignedShorts fractions = share * (UnsignedShorts)(most | most << 16);
        UNROLL for (int fewer = 0; fewer < CANDIDATES; fewer++, fractions -= share) {
            const Shorts errors = (Shorts)fractions >> 10;
            squares[fewer] += errors * errors;
        }
    }
    /* The least key wins. Its low bits say whose it is. With one step fewer, a squared step is larger by `growth`. */
    const Floats growth = 2 / (range.most_steps - CANDIDATES / 2);
    Floats best = splat(INFINITY);
    UNROLL for (int fewer = 0; fewer < CANDIDATES; fewer++) {
        const Ints both = (Ints)squares[fewer];
        const Floats error = to_floats((both & 0xFFFF) + (both >> 16) + 1) * (growth * (float)fewer + 1);
        best = minimum(best, (Floats)(((Ints)error & -CANDIDATES) | fewer));
    }
    return range.most_steps - to_floats((Ints)best & (CANDIDATES - 1));
}

/* The scale for that many steps, in units. It is rounded away from zero, so that the bounds hold. */
INLINE Floats find_multiple(Range range, Floats steps, float unit) {
    const Floats exact = 1 / (range.inverse * unit * steps);
    const Floats whole = maximum(splat(1), (absolute(exact) + 0.5f + ROUNDER) - ROUNDER);
    return (Floats)((Ints)whole | ((Ints)range.inverse & INT32_MIN));
}

INLINE Words round_quad(const Floats x[4], Floats factor) {
    Words quad = {0};
    UNROLL for (int i = 0; i < 4; i++) quad |= ((Words)fused(x[i], factor, splat(ROUNDER)) & 0xFF) << 8 * i;
    return quad;
}

/* The partial sum of `count` quads' bytes. */
INLINE Ints sum_quads(const Words quads[], int count) {
    Ints partial = {0};
    UNROLL for (int i = 0; i < count; i++) partial = dot_bytes(partial, 0x01010101 + (Words){0}, quads[i]);
    return partial;
}

/* What winograd.h's products hold beyond the wanted sum: the quads of each pair times each other. The one at index
   `raised` of a pair is read as unsigned, and so has 128 added. */
INLINE Ints cross_products(const Words quads[], int raised) {
    Ints sum = {0};
    UNROLL for (int i = 0; i < QUADS; i += 2)
        sum = dot_bytes(sum, quads[i + raised] ^ 0x80808080, quads[i + !raised]);
    return sum;
}

/* Up to LANES slices. */
static void quantize_slices(const float *row, Quants *out, int count, float unit, int bounded) {
    Floats x[SLICE_COLUMNS];
    Words words[sizeof(Quants) / 4];
    UNROLL for (int first = 0; first < SLICE_COLUMNS; first += LANES) {
        UNROLL for (int i = 0; i < LANES; i++) words[i] = (Words)load(row + MIN(i, count - 1) * SLICE_COLUMNS + first);
        transpose(words);
        UNROLL for (int i = 0; i < LANES; i++) x[first + i] = (Floats)words[i];
    }
    const Range range = find_range(x, bounded);
    const Floats steps = bounded ? best_steps(x, range) : range.most_steps;
    const Floats multiple = find_multiple(range, steps, unit), scale = multiple * unit;
    UNROLL for (int i = 0; i < QUADS; i++) words[i] = round_quad(x + 4 * i, 1 / scale);

    const Ints low = widen(sum_quads(words, QUADS / 2)), high = widen(sum_quads(words + QUADS / 2, QUADS / 2));
    Words *field = words + QUADS;
    *field++ = (Words)scale;
    *field++ = (Words)multiple;
    *field++ = (Words)splat(unit);
    *field++ = (Words)(multiple * to_floats(low + high));
    *field++ = (Words)(multiple * to_floats(low));
    *field++ = (Words)(multiple * to_floats(high));
    const Ints whole = sum_quads(words, QUADS), narrow_start = times_partial(whole, -8);
    *field++ = (Words)narrow_start;
    if (PARTIAL_BITS == 16) {
        UNROLL for (int i = 0; i < QUADS; i += 2) *field++ = (Words)times_partial(sum_quads(words + i, 2), -WIDE_ZERO);
        const Words whole_number = (Words)(multiple + ROUNDER);
        *field++ = (whole_number & 0xFFFF) | whole_number << 16;
    } else {
        const Ints crossed = cross_products(words, 1);
        *field++ = (Words)(whole * -WIDE_ZERO);
        *field++ = (Words)-crossed;
        *field++ = (Words)(narrow_start - crossed);
        *field++ = (Words){0};
        *field++ = (Words){0};
    }

    enum { WORDS = sizeof(Quants) / 4 };
    UNROLL for (int word = 0; word < WORDS; word += LANES) {
        const int first = MIN(word, WORDS - LANES); /* the last square overlaps the one before */
        Words square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = words[first + i];
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++)
            if (i < count) memcpy((char *)(out + i) + 4 * first, square + i, sizeof(Words));
    }
}

/* Other cores last read the results' place, and have just written `next`, a row of the same width that this thread is
   likely to read next. So both are fetched ahead. */
static void quantize_row(const float *x, const float *next, Quants *out, int64_t width, int bounded) {
    const float unit = find_unit(x, width);
    for (int64_t first = 0, fetched = 0, count = width / SLICE_COLUMNS; first < count; first += LANES) {
        for (; fetched < MIN(first + 2 * LANES, count); fetched++) {
            fetch_bytes(next + fetched * SLICE_COLUMNS, SLICE_COLUMNS * sizeof(float));
            claim_bytes(out + fetched, sizeof(Quants));
        }
        quantize_slices(x + first * SLICE_COLUMNS, out + first, MIN(LANES, count - first), unit, bounded);
    }
}
