/* slice.h's integer sums with half of the multiplications, by Winograd's identity for inner products:

       w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1

   The last two terms, the cross products, are found once for a slice of weights and once for a slice of activations.
   So two byte products fold into one product and two additions, which pays where a core has ports that add and cannot
   multiply. The sums are exact, so no bit changes. */
#pragma once
#include "slice.h"

/* Whether the type is narrow and its codes are below 16, so that the sum of a code and an activation fits a byte.
   Q4_0 is the only centered one: another would need a tile and a folded start for its own zero code. */
INLINE int can_fold(WeightType type) {
    return type == Q4_0 || type == Q4_1 || type == Q4_K || type == Q2_0 || type == Q1_0 || type == TQ2_0 ||
           type == TQ1_0;
}

/* Readies an unpacked slice. A byte product takes one side unsigned, so the first quad of each pair is raised by 128.
   What that adds to the sum is a part of the cross products. */
INLINE void fold(Slice *slice) {
    FOR_PANEL(v) {
        Words codes[QUADS];
        UNROLL for (int quad = 0; quad < QUADS; quad++) codes[quad] = slice->codes[quad][v];
        slice->crossed[v] = cross_products(codes, 0);
        UNROLL for (int quad = 0; quad < QUADS; quad += 2) slice->codes[quad][v] = codes[quad] ^ 0x80808080;
    }
}

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

INLINE Words add_bytes(Words a, Words b) { return (Words)((Bytes)a + (Bytes)b); }

/* dots[t] += this quad of the slices and the next . x[t], and their cross products. */
INLINE void add_folded_quads(WeightType type, int tokens, Sources slices, int quad, const Quants *const x[],
                             TileDots dots[]) {
    Words codes[2][TILE_VECTORS];
    UNROLL for (int i = 0; i < 2; i++) FOR_VECTORS(v, slices) {
        codes[i][v] = codes_of(type, slices.of[v / PANEL_VECTORS], quad + i, v % PANEL_VECTORS);
        keep(codes[i][v]);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        const Words first = splat_word(x[t]->bytes + 4 * quad), second = splat_word(x[t]->bytes + 4 * quad + 4);
        FOR_VECTORS(v, slices) {
            Ints sum = dot_bytes(dots[t][v], add_bytes(codes[0][v], second), add_bytes(codes[1][v], first));
            keep(sum);
            dots[t][v] = sum;
        }
    }
}

/* `add_slices`, for slices that are folded. */
INLINE void add_folded_slices(WeightType type, int tokens, Sources slices, const void *const rows[], int64_t index,
                              PanelSums panel_sums[]) {
    const Quants *x[TILE_TOKENS];
    Floats *sums[TILE_TOKENS];
    TileDots dots[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) {
        x[t] = (const Quants *)rows[t] + index, sums[t] = (Floats *)(panel_sums + t * slices.count);
        const Ints start = (Ints)splat_word(x[t]->folded_starts + is_centered(type));
        FOR_VECTORS(v, slices)
            dots[t][v] = start - ((const Slice *)slices.of[v / PANEL_VECTORS].data)->crossed[v % PANEL_VECTORS];
    }
    UNROLL for (int quad = 0; quad < QUADS; quad += 2) add_folded_quads(type, tokens, slices, quad, x, dots);
    add_dots(type, tokens, slices, 0, x, dots, sums);
}
