/* 32 columns of a panel times a few tokens' activations: the arithmetic of every quantized product.

   Each output is a lane that adds its columns in rising order. Integer sums within a slice are exact, and every slice
   then takes the same float steps. So no way of tiling, chunking or streaming a product changes a bit. */
#pragma once
#include "unpack.h"

enum {
    TILE_TOKENS = 5, /* their sums fill the registers */
    TILE_PANELS = PANEL_VECTORS == 1 ? 2 : 1, /* loading an activation is worth it only for two vectors of rows */
    TILE_VECTORS = TILE_PANELS * PANEL_VECTORS,
    STREAM_TOKENS = 8, /* the most that any instruction set streams in one pass */
};

typedef Floats PanelSums[PANEL_VECTORS];
typedef Ints TileDots[TILE_VECTORS];

/* The compiler moves no load, store or prefetch across this. It would otherwise hold sums in registers that it then
   spills, and gather prefetches into bursts that stall the core. */
#define IN_ORDER() __asm__ volatile("" ::: "memory")

#define FOR_PANEL(v) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)

INLINE Words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word + (Words){0};
}

/* Whether a partial sum holds only two quads of this type's codes, and not all of a group. */
INLINE int goes_by_pairs(WeightType type) {
    return PARTIAL_BITS == 16 && (form_of(type) == WIDE || form_of(type) == PAIRED);
}

INLINE int is_wide(WeightType type) { return is_quantized(type) && form_of(type) == WIDE; }

INLINE int tile_tokens(WeightType type) { return is_wide(type) ? WIDE_TILE_TOKENS : TILE_TOKENS; }

/* Starts a sum at what cancels the type's zero code, which spares a multiply-add of floats at its end. */
INLINE Ints empty_partial(WeightType type, const Quants *x, int quad) {
    if (!is_centered(type) || zero_code(type) == 0) return (Ints){0};
    if (form_of(type) == NARROW) return times_partial((Ints)splat_word(&x->narrow_start), zero_code(type) / 8);
    return (Ints)splat_word(PARTIAL_BITS == 16 ? &x->wide_starts[quad / 2] : &x->wide_start);
}

/* Cache lines to prefetch. */
typedef struct { const uint8_t *first; int count; } Lines;

/* The part of `lines` to fetch during the steps from `from` up to `to`, out of `steps`. */
INLINE Lines share_of(Lines lines, int from, int to, int steps) {
    const int before = from * lines.count / steps;
    return (Lines){lines.first + before * LINE, to * lines.count / steps - before};
}

INLINE void fetch_lines(Lines lines) {
    UNROLL for (int i = 0; i < lines.count; i++) __builtin_prefetch(lines.first + i * LINE);
}

INLINE void fetch_in_order(Lines lines) {
    IN_ORDER();
    fetch_lines(lines);
    IN_ORDER();
}

/* The same slice of each of `count` panels, whose vectors of rows are numbered consecutively. Any lines that are
   `ahead` are fetched a few at a time, between its quads. */
typedef struct { int count; Source of[TILE_PANELS]; Lines ahead; } Sources;

#define FOR_VECTORS(v, slices) UNROLL for (int v = 0; v < slices.count * PANEL_VECTORS; v++)

INLINE Factors factors_in(WeightType type, Sources slices, int group, int v) {
    return factors_of(type, slices.of[v / PANEL_VECTORS], group, v % PANEL_VECTORS);
}

/* dots[t] += one quad of the slices . x[t], or a pair of them. */
INLINE void add_quads(WeightType type, int tokens, Sources slices, int quad, const Quants *const x[], TileDots dots[]) {
    const int paired = goes_by_pairs(type), count = 1 + paired;
    Words codes[2][TILE_VECTORS];
    UNROLL for (int i = 0; i < count; i++) FOR_VECTORS(v, slices) {
        codes[i][v] = codes_of(type, slices.of[v / PANEL_VECTORS], quad + i, v % PANEL_VECTORS);
        if (tokens > 1) keep(codes[i][v]);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        TileDots partial;
        FOR_VECTORS(v, slices) partial[v] = paired ? empty_partial(type, x[t], quad) : dots[t][v];
        UNROLL for (int i = 0; i < count; i++) FOR_VECTORS(v, slices) {
            Ints sum = dot_bytes(partial[v], codes[i][v], splat_word(x[t]->bytes + 4 * (quad + i)));
            keep(sum);
            partial[v] = sum;
        }
        FOR_VECTORS(v, slices) {
            Ints sum = paired ? dots[t][v] + widen(partial[v]) : partial[v];
            if (paired) keep(sum);
            dots[t][v] = sum;
        }
    }
}

/* What a group's offsets are multiplied by. */
INLINE Floats total_of(WeightType type, const Quants *x, int group) {
    return splat(group_count(type) == 2 ? x->half_sums[group] : x->sum);
}

/* Whether a product takes the activations' multiples for their scales, and applies their unit at its end. A type with
   offsets must, because the activations' sums are in units. The wide form has none, and would gain nothing: its dot
   products would overflow if they were multiplied as they are widened. */
INLINE int counts_in_units(WeightType type) { return is_quantized(type) && !is_wide(type); }

/* Where it is free, a group's dot product is multiplied by the activations' multiple as it is widened. That is exact,
   and the conversion to a float then rounds as a multiplication of floats would. */
#ifdef HAS_WIDEN_TIMES
INLINE int multiplies_as_it_widens(WeightType type) { return !goes_by_pairs(type); }
INLINE Ints widen_group(Ints partial, const Quants *x) { return widen_times(partial, splat_word(x->multiples)); }
#else
INLINE int multiplies_as_it_widens(WeightType type) { return 0; }
INLINE Ints widen_group(Ints partial, const Quants *x) { return widen(partial); }
#endif

/* sums[t] += one group's dots[t], as floats under their scales, and its offsets. */
INLINE void add_dots(WeightType type, int tokens, Sources slices, int group, const Quants *const x[], TileDots dots[],
                     Floats *const sums[]) {
    Factors factors[TILE_VECTORS];
    FOR_VECTORS(v, slices) factors[v] = factors_in(type, slices, group, v);
    UNROLL for (int t = 0; t < tokens; t++) {
        const Floats scale = splat(x[t]->scale), multiple = splat(x[t]->multiple), total = total_of(type, x[t], group);
        FOR_VECTORS(v, slices) {
            const Floats sum = is_centered(type) ? sums[t][v] : fused(factors[v].offset, total, sums[t][v]);
            const Floats dot = to_floats(dots[t][v]);
            if (!counts_in_units(type)) sums[t][v] = fused(dot, factors[v].scale * scale, sum);
            else sums[t][v] = fused(multiplies_as_it_widens(type) ? dot : dot * multiple, factors[v].scale, sum);
        }
    }
}

/* Ends a product with a row. Every slice has the unit, and the last is the one still in the cache. */
INLINE void apply_unit(const Quants *row, int64_t columns, PanelSums sums) {
    const float unit = row[columns / SLICE_COLUMNS - 1].unit;
    FOR_PANEL(v) sums[v] *= unit;
}

/* sums[t * slices.count + i] += slice i . rows[t][index], for `tokens` tokens. */
INLINE void add_slices(WeightType type, int tokens, Sources slices, const void *const rows[], int64_t index,
                       PanelSums panel_sums[]) {
    const int groups = group_count(type), quads = QUADS / groups, paired = goes_by_pairs(type);
    const Quants *x[STREAM_TOKENS];
    Floats *sums[STREAM_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++)
        x[t] = (const Quants *)rows[t] + index, sums[t] = (Floats *)(panel_sums + t * slices.count);
    UNROLL for (int group = 0; group < groups; group++) {
        TileDots dots[STREAM_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) FOR_VECTORS(v, slices)
            dots[t][v] = paired ? (Ints){0} : empty_partial(type, x[t], 0);
        UNROLL for (int quad = 0; quad < quads; quad += 1 + paired) {
            const int number = group * quads + quad;
            add_quads(type, tokens, slices, number, x, dots);
            const Lines ahead = share_of(slices.ahead, number, number + 1 + paired, QUADS);
            if (ahead.count) fetch_in_order(ahead);
        }
        UNROLL for (int t = 0; t < tokens; t++) FOR_VECTORS(v, slices)
            if (!paired) dots[t][v] = widen_group(dots[t][v], x[t]);
        add_dots(type, tokens, slices, group, x, dots, sums);
        if (tokens > 1 && PANEL_VECTORS > 1) IN_ORDER(); /* with one vector to a panel, the sums do fit */
    }
}
