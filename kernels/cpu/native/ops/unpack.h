/* How to read a panel's block of each weight type into one of four shared forms. */
#pragma once
#include "codebook.h"

typedef enum {
    WIDE,   /* 8-bit codes, with factors for each 32 columns */
    NARROW, /* the same with codes below 32 */
    HALVED, /* codes below 64, with factors for each 16 columns */
    PAIRED, /* as HALVED with codes below 128, so that only two quads at a time fit a 16-bit sum */
} Form;

typedef Factors SliceFactors[2][PANEL_VECTORS]; /* for each group of columns that has its own */

/* 32 columns of a panel. Each word of `codes` is four columns of one row. */
typedef struct {
    Words codes[QUADS][PANEL_VECTORS];
    union {
        SliceFactors factors;
        struct { Factors only_group[PANEL_VECTORS]; Ints crossed[PANEL_VECTORS]; }; /* once winograd.h has folded it */
    };
} Slice;

INLINE Form form_of(WeightType type) {
    if (type == Q8_0 || type == IQ4_NL || type == IQ4_XS) return WIDE;
    if (type == Q2_K || type == Q3_K || type == Q6_K || type == NVFP4 || type == IQ1_M) return HALVED;
    if (type == IQ3_XXS) return HALVED; /* it has one scale for 32 columns, but 6-bit codes */
    return is_iq2(type) ? PAIRED : NARROW;
}

/* A weight is scale * (code - zero_code) in these types, and scale * code + offset in the others. */
INLINE int is_centered(WeightType type) {
    return form_of(type) == WIDE || type == Q4_0 || type == Q5_0 || type == MXFP4;
}

INLINE int zero_code(WeightType type) { return form_of(type) == WIDE ? WIDE_ZERO : type == Q4_0 ? 8 : 16; }

INLINE int group_count(WeightType type) { return form_of(type) == HALVED || form_of(type) == PAIRED ? 2 : 1; }

INLINE Floats unsigned_byte(Words x, int index) { return to_floats((Ints)(x >> 8 * index & 0xFF)); }
INLINE Floats nibble(Words x, int index) { return to_floats((Ints)(x >> 4 * index & 0xF)); }

/* 16 bytes whose low nibbles are the first 16 columns, and whose high ones are the rest. */
INLINE Words nibbles(Fields f, int at, int quad) { return bits(word(f, at + quad % 4 * 4), quad / 4 * 4, 4, 0); }

/* The same for 8 bytes and 16 columns. */
INLINE Words nvfp4_nibbles(Fields f, int at, int quad) { return bits(word(f, at + quad % 2 * 4), quad / 2 * 4, 4, 0); }

#define W(value) (uint8_t)(value + WIDE_ZERO)
static const uint8_t IQ4_VALUES[16] = {W(-127), W(-104), W(-83), W(-65), W(-49), W(-35), W(-22), W(-10),
                                       W(1),    W(13),   W(25),  W(38),  W(53),  W(69),  W(89),  W(113)};
#undef W
/* Twice each E2M1 value, plus 16. */
static const uint8_t MXFP4_VALUES[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

/* Q2_K's codes stay at their place in the byte, where that is below 64, and the scale makes up for it. */
INLINE int q2_k_place(int s) { return s % 4 == 3 ? 0 : s % 4 * 2; }
INLINE int tq2_place(int s) { return s % 4 == 1 ? 2 : 0; } /* likewise, below 32 */

/* TQ1_0: base-9 digit `number` of a row, counted through its words, in each of which both halves hold five. */
INLINE Words base_9_digits(Fields f, int number) {
    UnsignedShorts fractions = (UnsignedShorts)word(f, number / 5 * 4), nine = 9 + (UnsignedShorts){0};
    keep(nine); /* or GCC multiplies with a shift and an add */
    UNROLL for (int i = 0; i < number % 5; i++) fractions *= nine;
    return (Words)high_product(fractions, nine);
}

/* Each base-9 digit is the codes of two quads. `quad` counts through the block. */
INLINE Words ternary_codes(Fields f, int quad) {
    static const uint8_t CODES[2][16] = {{0, 0, 0, 1, 1, 1, 2, 2, 2}, {0, 1, 2, 0, 1, 2, 0, 1, 2}};
    return look_up(CODES[quad % 2], base_9_digits(f, quad & ~1) | base_9_digits(f, quad | 1) << 8);
}

/* One of the four words that `write_sixes` packed, in the low six bits of each byte. */
INLINE Words sixes(Fields f, int at, int index) {
    return index < 3 ? word(f, at + 4 * index) : word(f, at) >> 6 ^ word(f, at + 4) >> 4 ^ word(f, at + 8) >> 2;
}

/* `s` is the slice's index in its block. */
INLINE Words unpack_codes(WeightType type, Fields f, int s, int quad) {
    const int at = 4 * quad;
    switch (type) {
    case Q8_0: return word(f, 2 + at) ^ (Q8_0_ZERO - WIDE_ZERO) * 0x01010101u;
    case Q4_0: return nibbles(f, 2, quad);
    case Q4_1: return nibbles(f, 4, quad);
    case Q5_0: return nibbles(f, 6, quad) | bits(word(f, 2), quad, 1, 4);
    case Q5_1: return nibbles(f, 8, quad) | bits(word(f, 4), quad, 1, 4);
    case IQ4_NL: return look_up(IQ4_VALUES, nibbles(f, 2, quad));
    case IQ4_XS: return look_up(IQ4_VALUES, nibbles(f, 8 + 16 * s, quad));
    case MXFP4: return look_up(MXFP4_VALUES, nibbles(f, 1, quad));
    case NVFP4: return look_up(MXFP4_VALUES, nvfp4_nibbles(f, 4 + 16 * s + quad / 4 * 8, quad % 4));
    case Q1_0: return bits(word(f, 2 + 4 * s), quad % 2 * 4 + quad / 2, 1, 0);
    case Q2_0: return bits(word(f, 2 + 8 * s + quad / 4 * 4), quad % 4 * 2, 2, 0);
    case TQ1_0: return ternary_codes(f, QUADS * s + quad);
    case TQ2_0: return bits(word(f, s / 4 * 32 + at), s % 4 * 2, 2, tq2_place(s));
    case Q2_K: return bits(word(f, 16 + s / 4 * 32 + at), s % 4 * 2, 2, q2_k_place(s));
    case Q3_K: return bits(word(f, 32 + s / 4 * 32 + at), s % 4 * 2, 2, 0) | bits(word(f, at), s, 1, 2);
    case Q4_K: return bits(word(f, 16 + s / 2 * 32 + at), s % 2 * 4, 4, 0);
    case Q5_K: return bits(word(f, 48 + s / 2 * 32 + at), s % 2 * 4, 4, 0) | bits(word(f, 16 + at), s, 1, 4);
    case Q6_K: return bits(sixes(f, 18 + 24 * s + quad / 4 * 12, quad % 4), 0, 6, 0);
    default: __builtin_unreachable();
    }
}

/* Q4_K and Q5_K: the 6-bit scale (which = 0) or minimum (1) of slice s. */
INLINE Floats six_bit_factor(Fields f, int s, int which) {
    const int byte = 2 * which + s % 2;
    return to_floats((Ints)((s < 6 ? shifted_word(f, 4 + s / 2 * 4, byte) : sixes(f, 4, 3) >> 8 * byte) & 0x3F));
}

/* `g` counts groups of 16 columns in the block. */
INLINE Floats unpack_scale(WeightType type, Fields f, int s, int g) {
    switch (type) {
    case MXFP4: return (Floats)(load_bytes(field(f, 0, 1)) << 23) * 0.5f; /* the byte is an exponent */
    case NVFP4: { /* half of an E4M3 byte: the lesser of its readings as a normal and as a subnormal number */
        const Floats normal = (Floats)(((word(f, 0) >> 8 * g & 0xFF) << 20) + (119 << 23));
        return minimum(normal, fused(normal, splat(2), splat(-0x1p-7f)));
    }
    case Q1_0: return 2 * half(f, 0);
    case TQ1_0: return half(f, 52);
    case TQ2_0: return half(f, 64) / (float)(1 << tq2_place(s));
    case Q2_K: return half(f, 80) / (float)(1 << q2_k_place(s)) * nibble(word(f, g / 4 * 4), g % 4 * 2);
    case Q3_K: {
        Words factors = bits(word(f, 96 + g % 8 / 4 * 4), g / 8 * 4, 4, 0) | bits(word(f, 104), g / 4 * 2, 2, 4);
        return half(f, 108) * (unsigned_byte(factors, g % 4) - 32);
    }
    case Q4_K: case Q5_K: return half(f, 0) * six_bit_factor(f, s, 0);
    case Q6_K: return half(f, 0) * to_floats((Ints)shifted_word(f, 2 + g / 4 * 4, g % 4 - 3) >> 24);
    case IQ4_XS: {
        Words factor = (word(f, 4) >> 4 * s & 15) | (load_shorts(field(f, 2, 2)) >> 2 * s & 3) << 4;
        return half(f, 0) * to_floats((Ints)factor - 32);
    }
    default: return half(f, 0);
    }
}

INLINE Floats unpack_offset(WeightType type, Fields f, int s, int g, Floats scale) {
    switch (type) {
    case NVFP4: return -16 * scale;
    case Q1_0: return -half(f, 0);
    case Q2_0: case TQ1_0: return -scale;
    case TQ2_0: return -half(f, 64);
    case Q3_K: return -4 * scale;
    case Q6_K: return -32 * scale;
    case Q4_1: case Q5_1: return half(f, 2);
    case Q2_K: return -half(f, 82) * nibble(word(f, g / 4 * 4), g % 4 * 2 + 1);
    case Q4_K: case Q5_K: return half(f, 2) * six_bit_factor(f, s, 1);
    default: return splat(0);
    }
}

/* A slice that is read in place, as slice `s` of a block, or else one that was unpacked before. */
typedef struct {
    int in_place;
    const void *data;
    int s;
    const Lookups *lookups;
    int has_factors; /* they alone were unpacked before */
    SliceFactors *factors;
} Source;

INLINE Words codes_of(WeightType type, Source from, int quad, int v) {
    if (!from.in_place) return ((const Slice *)from.data)->codes[quad][v];
    const Fields f = {from.data, v * LANES};
    if (has_codebook(type)) return codebook_codes(type, f, from.lookups, from.s, quad);
    return unpack_codes(type, f, from.s, quad);
}

INLINE Factors factors_of(WeightType type, Source from, int group, int v) {
    if (!from.in_place) return ((const Slice *)from.data)->factors[group][v];
    if (from.has_factors) return (*from.factors)[group][v];
    const Fields f = {from.data, v * LANES};
    if (has_codebook(type)) return codebook_factors(type, f, from.lookups, from.s, group);
    const Floats scale = unpack_scale(type, f, from.s, 2 * from.s + group);
    return (Factors){scale, unpack_offset(type, f, from.s, 2 * from.s + group, scale)};
}

/* A block's slices share its scale and the words that hold theirs, so this is less work than one at a time. */
INLINE void unpack_block_factors(WeightType type, const uint8_t *block, SliceFactors *restrict out) {
    const int groups = group_count(type);
    ROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        UNROLL for (int s = 0; s < BLOCK_SLICES; s++) UNROLL for (int group = 0; group < groups; group++)
            out[s][group][v] = factors_of(type, (Source){1, block, s}, group, v);
}

INLINE void unpack(WeightType type, Source from, Slice *restrict out) {
    const int groups = group_count(type);
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) out->codes[quad][v] = codes_of(type, from, quad, v);
        UNROLL for (int group = 0; group < groups; group++) out->factors[group][v] = factors_of(type, from, group, v);
    }
}

/* Their sum is a weight. */
typedef struct { Floats scaled, offset; } Terms;

/* One column of vector `v` of an unpacked slice. */
INLINE Terms terms_of(WeightType type, const Slice *slice, int column, int v) {
    const Factors factors = slice->factors[group_count(type) == 2 && column >= SLICE_COLUMNS / 2][v];
    const Words codes = slice->codes[column / 4][v];
    if (!is_centered(type)) return (Terms){factors.scale * unsigned_byte(codes, column % 4), factors.offset};
    const Ints centered = (Ints)(((codes >> column % 4 * 8) - zero_code(type)) << 24) >> 24;
    return (Terms){factors.scale * to_floats(centered), splat(-0.0f)}; /* which leaves either zero as it is */
}

/* One column of LANES rows of an unquantized panel. */
INLINE Floats load_column(WeightType type, const uint8_t *panel, int64_t column, int first_row) {
    const uint8_t *at = panel + (column * PANEL_ROWS + first_row) * BLOCK_SHAPES[type].bytes;
    return type == F32 ? load(at) : type == F16 ? load_halves(at) : (Floats)(load_shorts(at) << 16);
}
