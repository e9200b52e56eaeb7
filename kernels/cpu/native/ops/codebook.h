/* The IQ1, IQ2 and IQ3 types, whose blocks hold an index into a codebook for each run of 4 or 8 columns.
   kernels/codebooks.py gives their maths, and regroup.h the order of their fields. */
#pragma once
#include "fields.h"

/* As kernels/cpu/packing.py writes it. A weight is scale * (2 * sub-scale + 1) * unit * (code - zero). */
typedef struct {
    uint8_t codes[16]; /* of each of eight magnitudes, then of their negatives */
    float unit, zero;
    uint32_t padding[10]; /* `gather` may read a little to either side of the entries */
    /* Byte j holds column j in its low nibble, and any column 4 + j in its high one. A nibble is the number of a
       magnitude, or in IQ1, which has no signs, the code itself. */
    uint32_t entries[];
} Codebook;

enum { BLOCK_SLICES = 256 / SLICE_COLUMNS };

/* One block of a panel, with each index in one piece, where `gather` can read it. */
typedef struct {
    const Codebook *codebook;
    uint16_t indexes[BLOCK_SLICES][QUADS][PANEL_ROWS] __attribute__((aligned(64)));
    uint16_t scale[PANEL_ROWS]; /* IQ1_M's float16, which its blocks scatter */
} Lookups;

INLINE int is_iq1(WeightType type) { return type == IQ1_S || type == IQ1_M; }
INLINE int is_iq2(WeightType type) { return type == IQ2_XXS || type == IQ2_XS || type == IQ2_S; }
INLINE int is_iq3(WeightType type) { return type == IQ3_XXS || type == IQ3_S; }
INLINE int has_codebook(WeightType type) { return is_iq1(type) || is_iq2(type) || is_iq3(type); }

/* A 16-bit field of twice as many rows as `word` reads, if a panel has that many. */
typedef uint32_t ShortPairs __attribute__((vector_size(MIN(4 * LANES, 2 * PANEL_ROWS))));

INLINE ShortPairs shorts(Fields f, int at) {
    ShortPairs x;
    memcpy(&x, field(f, at, 2), sizeof x);
    return x;
}

INLINE void store_shorts(uint16_t *to, ShortPairs x) { memcpy(to, &x, sizeof x); }

/* In each 16 bits: `count` bits from bit `from`, moved to bit `to`. */
INLINE ShortPairs short_bits(ShortPairs x, int from, int count, int to) {
    return (from >= to ? x >> (from - to) : x << (to - from)) & ((1u << count) - 1) * 0x00010001u << to;
}

/* Index i of slice s. */
INLINE ShortPairs unpack_index(WeightType type, Fields f, int s, int i) {
    const int at = (type == IQ1_M ? 0 : 2) + s * (is_iq3(type) ? 8 : 4) + i / 2 * 2;
    const ShortPairs low = short_bits(shorts(f, at), i % 2 * 8, 8, 0);
    switch (type) {
    case IQ1_S: {
        const ShortPairs high = shorts(f, 34 + 2 * s);
        return low | short_bits(high, 3 * i, 3, 8) | short_bits(high, 15, 1, 11);
    }
    case IQ1_M: return low | short_bits(shorts(f, 32 + 2 * s), 4 * i, 4, 8);
    case IQ2_XS: return low | short_bits(shorts(f, 34 + s / 4 * 2) >> s % 4 * 4, i, 1, 8);
    case IQ2_S: return low | short_bits(shorts(f, 34 + s / 2 * 2) >> s % 2 * 8, 2 * i, 2, 8);
    case IQ3_S: return low | short_bits(shorts(f, 66 + s / 2 * 2) >> s % 2 * 8, i, 1, 8);
    default: return low;
    }
}

INLINE void prepare_lookups(WeightType type, const Codebook *codebook, const uint8_t *block, Lookups *restrict out) {
    out->codebook = codebook;
    const int indexes = is_iq3(type) ? QUADS : QUADS / 2;
    for (int row = 0; row < PANEL_ROWS; row += 2 * LANES) {
        const Fields f = {block, row};
        ROLLED for (int s = 0; s < BLOCK_SLICES; s++) UNROLL for (int i = 0; i < indexes; i++)
            store_shorts(&out->indexes[s][i][row], unpack_index(type, f, s, i));
        if (type != IQ1_M) continue;
        ShortPairs scale = {0};
        UNROLL for (int i = 0; i < 4; i++) scale |= short_bits(shorts(f, 48 + 2 * i), 12, 4, 4 * i);
        store_shorts(&out->scale[row], scale);
    }
}

/* The word of slice s that holds its signs. Where only seven of eight are stored, its top nibble is a sub-scale. */
INLINE Words sign_word(WeightType type, Fields f, int s) {
    const int at = type == IQ2_XXS ? 34 : type == IQ2_XS ? 38 : type == IQ2_S ? 42 : type == IQ3_XXS ? 66 : 74;
    return word(f, at + 4 * s);
}

/* Each nibble lines up with an entry's, and its bit r is the sign for run r of eight columns. */
INLINE Words unpack_signs(WeightType type, Fields f, int s) {
    const Words stored = sign_word(type, f, s);
    if (type == IQ2_S || type == IQ3_S) return stored;
    Words parity = stored ^ stored << 16; /* the eighth sign makes the count of negatives even */
    parity ^= parity << 8;
    return stored ^ ((parity ^ parity << 4) & 0xF0000000);
}

INLINE Words codebook_codes(WeightType type, Fields f, const Lookups *lookups, int s, int quad) {
    const Codebook *codebook = lookups->codebook;
    const int run = quad / 2, nibble = quad % 2 * 4;
    const Words entries = gather(codebook->entries, &lookups->indexes[s][is_iq3(type) ? quad : run][f.first_row]);
    if (is_iq1(type)) return bits(entries, nibble, 4, 0);
    const Words signs = unpack_signs(type, f, s);
    if (is_iq3(type)) return look_up(codebook->codes, entries | bits(signs, nibble + run, 1, 3));
    return look_up(codebook->codes, bits(entries | (signs << (3 - run) & 0x88888888), nibble, 4, 0));
}

/* `group` is the half of slice s, in the types that give each half a sub-scale. */
INLINE Words unpack_sub_scale(WeightType type, Fields f, int s, int group) {
    switch (type) {
    case IQ1_S: return load_shorts(field(f, 34 + 2 * s, 2)) >> 12 & 7;
    case IQ1_M: return load_shorts(field(f, 48 + s / 2 * 2, 2)) >> (s % 2 * 6 + group * 3) & 7;
    case IQ2_XS: return group ? word(f, 70) >> 4 * s & 15 : sign_word(type, f, s) >> 28;
    case IQ2_S: return word(f, 74 + s / 4 * 4) >> (s % 4 * 8 + group * 4) & 15;
    case IQ3_S: return word(f, 106) >> 4 * s & 15;
    default: return sign_word(type, f, s) >> 28;
    }
}

INLINE Factors codebook_factors(WeightType type, Fields f, const Lookups *lookups, int s, int group) {
    const Floats block_scale = type == IQ1_M ? load_halves(lookups->scale + f.first_row) : half(f, 0);
    const Floats step = block_scale * lookups->codebook->unit;
    const Floats scale = fused(to_floats((Ints)unpack_sub_scale(type, f, s, group)), step + step, step);
    return (Factors){scale, scale * -lookups->codebook->zero};
}
