/* 32 columns of a panel times a few tokens' activations: the arithmetic of every quantized product.

   Each output is a lane that adds its columns in rising order. Integer sums within a slice are exact, and every slice
   then takes the same float steps. So no way of tiling, chunking or streaming a product changes a bit. */
#pragma once
#include "unpack.h"

enum {
    TILE_TOKENS = 5, /* their sums fill the registers */
    LINE = 64,
};

typedef Floats PanelSums[PANEL_VECTORS];
typedef Ints PanelDots[PANEL_VECTORS];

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

INLINE Ints empty_partial(WeightType type, const Quants *x, int quad) {
    return form_of(type) == WIDE && WIDE_ZERO != 0 ? (Ints)splat_word(x->wide_starts + quad / 2) : (Ints){0};
}

/* dots[t] += one quad of the slice . x[t], or a pair of them. */
INLINE void add_quads(WeightType type, int tokens, Source slice, int quad, const Quants *const x[], PanelDots dots[]) {
    const int paired = goes_by_pairs(type), count = 1 + paired;
    Words codes[2][PANEL_VECTORS];
    UNROLL for (int i = 0; i < count; i++) FOR_PANEL(v) {
        codes[i][v] = codes_of(type, slice, quad + i, v);
        if (tokens > 1) keep(codes[i][v]);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        PanelDots partial;
        FOR_PANEL(v) partial[v] = paired ? empty_partial(type, x[t], quad) : dots[t][v];
        UNROLL for (int i = 0; i < count; i++) FOR_PANEL(v) {
            Ints sum = dot_bytes(partial[v], codes[i][v], splat_word(x[t]->bytes + 4 * (quad + i)));
            keep(sum);
            partial[v] = sum;
        }
        FOR_PANEL(v) {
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

/* sums[t] += the slice . rows[t][index], for `tokens` tokens. */
INLINE void add_slice(WeightType type, int tokens, Source slice, const void *const rows[], int64_t index,
                      PanelSums sums[]) {
    const int groups = group_count(type), quads = QUADS / groups, paired = goes_by_pairs(type);
    /* The offsets' multiply-adds need no dot product. Among the byte products, they use a port that would idle. */
    const int offsets_early = PARTIAL_BITS == 16 && !paired && !slice.in_place;
    const Quants *x[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = (const Quants *)rows[t] + index;
    UNROLL for (int group = 0; group < groups; group++) {
        PanelDots dots[TILE_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v)
            dots[t][v] = paired ? (Ints){0} : empty_partial(type, x[t], 0);
        UNROLL for (int quad = 0; quad < quads; quad += 1 + paired) {
            add_quads(type, tokens, slice, group * quads + quad, x, dots);
            UNROLL for (int t = 0; t < tokens; t++) if (offsets_early && quad == t * quads / tokens) {
                IN_ORDER();
                const Floats total = total_of(type, x[t], group);
                FOR_PANEL(v) sums[t][v] = fused(factors_of(type, slice, group, v).offset, total, sums[t][v]);
                IN_ORDER();
            }
        }
        UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v) if (!paired) {
            Ints dot = widen(dots[t][v]);
            if (offsets_early) keep_in_order(dot);
            dots[t][v] = dot;
        }

        Factors factors[PANEL_VECTORS];
        FOR_PANEL(v) factors[v] = factors_of(type, slice, group, v);
        UNROLL for (int t = 0; t < tokens; t++) {
            const Floats scale = splat(x[t]->scale), total = total_of(type, x[t], group);
            FOR_PANEL(v) {
                const int has_offset = form_of(type) != WIDE && !offsets_early;
                const Floats sum = has_offset ? fused(factors[v].offset, total, sums[t][v]) : sums[t][v];
                sums[t][v] = fused(to_floats(dots[t][v]), factors[v].scale * scale, sum);
            }
        }
        if (tokens > 1) IN_ORDER();
    }
}
