/* Moves the bits of one block to where ops/unpack.h and ops/codebook.h read them most cheaply. No block grows. */
#pragma once
#include <string.h>

#include "plan.h"

INLINE uint32_t read_word(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word;
}

INLINE void write_word(uint8_t *to, uint32_t word) { memcpy(to, &word, 4); }

/* Exchanges the bits of `mask` with those `distance` above them. */
INLINE uint32_t swap_bits(uint32_t x, uint32_t mask, int distance) {
    const uint32_t differing = (x ^ x >> distance) & mask;
    return x ^ differing ^ differing << distance;
}

/* Of a word with a bit for each column c. Moves it beside its column's byte: to bit c / 4 of byte c % 4. */
static uint32_t spread_bits(uint32_t bits) {
    uint32_t spread = 0;
    for (int byte = 0; byte < 4; byte++) {
        uint32_t picked = bits >> byte & 0x11111111;
        picked = (picked | picked >> 3) & 0x03030303;
        picked = (picked | picked >> 6) & 0x000F000F;
        spread |= ((picked | picked >> 12) & 0xFF) << 8 * byte;
    }
    return spread;
}

/* Exchanges the number of a bit's byte with the lowest two bits of its place in that byte. So the bit of column
   8 * r + 4 * h + j goes to bit 4 * h + r of byte j. */
INLINE uint32_t transpose_bits(uint32_t x) { return swap_bits(swap_bits(x, 0x00AA00AA, 7), 0x0000CCCC, 14); }

/* The same for 16 columns of two bits: column 4 * q + j goes to field q of byte j. */
INLINE uint32_t transpose_bit_pairs(uint32_t x) { return swap_bits(swap_bits(x, 0x00CC00CC, 6), 0x0000F0F0, 12); }

/* From four runs of seven signs and then a sub-scale. The sub-scale takes the place of the eighth signs, which is
   the top nibble again once the word is transposed. */
INLINE uint32_t transpose_seven_signs(uint32_t x) {
    const uint32_t bytes = (x & 0x7F) | (x << 1 & 0x7F00) | (x << 2 & 0x7F0000) | (x << 3 & 0x7F000000);
    return transpose_bits(bytes) | (x & 0xF0000000);
}

enum { EACH_BYTE = 0x01010101 };

/* Four words of 6-bit numbers, in three. The first three stay whole, and their top bits are chosen so that the words,
   shifted right by 6, 4 and 2 and joined by exclusive or, give the fourth. */
INLINE void write_sixes(uint8_t *to, const uint32_t words[4]) {
    const uint32_t tops = words[3] ^ words[0] >> 6 ^ words[1] >> 4 ^ words[2] >> 2;
    for (int i = 0; i < 3; i++) write_word(to + 4 * i, words[i] | (tops << (6 - 2 * i) & 0xC0u * EACH_BYTE));
}

/* Each 16 columns' codes come together, after the scales, so that a block is read in order. */
INLINE void regroup_q6_k(const uint8_t *restrict source, uint8_t *restrict target) {
    memcpy(target, source + 208, 2);
    memcpy(target + 2, source + 192, 16);
#pragma GCC unroll 16
    for (int group = 0; group < 16; group++) {
        const int half = group / 8, quarter = group / 2 % 4;
        const uint8_t *low = source + 64 * half + group % 4 * 16, *high = source + 128 + 32 * half + group % 2 * 16;
        uint32_t words[4];
        for (int i = 0; i < 4; i++)
            words[i] = (read_word(low + 4 * i) >> quarter / 2 * 4 & 0x0F * EACH_BYTE) |
                       (read_word(high + 4 * i) >> 2 * quarter & 3 * EACH_BYTE) << 4;
        write_sixes(target + 18 + 12 * group, words);
    }
}

/* Q4_K and Q5_K: each two slices get a word, of their scales and then their minimums. */
INLINE void regroup_six_bit_factors(const uint8_t *restrict source, uint8_t *restrict target) {
    uint32_t words[4];
    for (int i = 0; i < 2; i++) {
        const uint32_t own = read_word(source + 4 + 4 * i);
        words[2 * i] = own & 0x3F * EACH_BYTE;
        words[2 * i + 1] = (read_word(source + 12) >> 4 * i & 0x0F * EACH_BYTE) | (own >> 2 & 0x30 * EACH_BYTE);
    }
    const uint32_t firsts = (words[0] & 0xFFFF) | words[2] << 16, seconds = words[0] >> 16 | (words[2] & 0xFFFF0000);
    const uint32_t thirds = (words[1] & 0xFFFF) | words[3] << 16, fourths = words[1] >> 16 | (words[3] & 0xFFFF0000);
    target[3] ^= 0x80; /* the sign of the minimums' scale, so that they are added */
    write_sixes(target + 4, (uint32_t[]){firsts, seconds, thirds, fourths});
}

/* The file has 16 bits for each run: an index of 9, then 7 signs. Split them as the other IQ2 types are: the indexes'
   low bytes at 2, their top bits at 34, signs with the even sub-scales at 38, and the odd sub-scales at 70. */
INLINE void regroup_iq2_xs(const uint8_t *restrict source, uint8_t *restrict target) {
    uint32_t top_bits = 0, odd_scales = 0;
    for (int i = 0; i < 32; i++) target[2 + i] = source[2 + 2 * i];
    uint8_t high[32];
    for (int i = 0; i < 32; i++) high[i] = source[3 + 2 * i];
    for (int s = 0; s < 8; s++) {
        const uint32_t runs = read_word(high + 4 * s), scales = source[66 + s];
        write_word(target + 38 + 4 * s, transpose_bits(runs >> 1 & 0x7F7F7F7F) | scales << 28);
        top_bits |= (runs & 0x01010101) * 0x10204080 >> 28 << 4 * s; /* the product brings the four bits together */
        odd_scales |= scales >> 4 << 4 * s;
    }
    write_word(target + 34, top_bits);
    write_word(target + 70, odd_scales);
}

/* A TQ1_0 byte is a fraction of 256, whose first base-3 digits are the codes of columns `count` apart. */
INLINE void split_digits(const uint8_t *restrict fractions, uint8_t *restrict codes, int count, int digits) {
    for (int i = 0; i < count; i++) {
        uint8_t rest = fractions[i];
        for (int k = 0; k < digits; k++, rest *= 3) codes[count * k + i] = (rest > 85) + (rest > 170);
    }
}

/* Makes 16-bit fractions of five base-9 digits, since SIMD multiplies those. Digit n of a row, in half h of its word,
   is column 2 * h + n % 2 of quads n & ~1 and n | 1. */
INLINE void regroup_tq1_0(const uint8_t *restrict source, uint8_t *restrict target) {
    uint8_t codes[264];
    memset(codes + 256, 0, 8);
    split_digits(source, codes, 32, 5);
    split_digits(source + 32, codes + 160, 16, 5);
    split_digits(source + 48, codes + 240, 4, 4);
    uint32_t digits[66]; /* for both halves at once */
    for (int n = 0; n < 66; n += 2) {
        const uint32_t columns = 3 * read_word(codes + 4 * n) + read_word(codes + 4 * n + 4);
        digits[n] = columns & 0x00FF00FF;
        digits[n + 1] = columns >> 8 & 0x00FF00FF;
    }
    uint16_t halves[26];
    for (int i = 0; i < 13; i++) {
        uint32_t numbers = 0;
        for (int k = 0; k < 5; k++) numbers = 9 * numbers + digits[5 * i + k];
        memcpy(halves + 2 * i, &numbers, 4);
    }
    /* Times 2^16 / 9^5, rounded up. That is 1 + 28,799 / 2^18, closely enough for every number to keep its digits. */
    for (int i = 0; i < 26; i++) halves[i] += (halves[i] * 28799u + (1 << 18) - 1) >> 18;
    memcpy(target, halves, sizeof halves);
}

/* The regrouped block: `target`, or `source` itself for a type that needs none of this. */
INLINE const uint8_t *regroup(WeightType type, const uint8_t *restrict source, uint8_t *restrict target) {
#define COPY_BLOCK() memcpy(target, source, BLOCK_SHAPES[type].bytes)
#define MAP_WORDS(function, count, to, from, stride) \
    for (int i = 0; i < count; i++) write_word(target + to + 4 * i, function(read_word(source + from + stride * i)))
    switch (type) {
    case Q4_K: case Q5_K: COPY_BLOCK(); regroup_six_bit_factors(source, target); break;
    case Q6_K: regroup_q6_k(source, target); break;
    case Q1_0: COPY_BLOCK(); MAP_WORDS(transpose_bits, 4, 2, 2, 4); break;
    case Q2_0: COPY_BLOCK(); MAP_WORDS(transpose_bit_pairs, 4, 2, 2, 4); break;
    case TQ1_0: COPY_BLOCK(); regroup_tq1_0(source, target); break;
    case IQ2_XXS: /* its words of indexes and of signs alternate */
        COPY_BLOCK();
        MAP_WORDS(, 8, 2, 2, 8);
        MAP_WORDS(transpose_seven_signs, 8, 34, 6, 8);
        break;
    case IQ2_XS: COPY_BLOCK(); regroup_iq2_xs(source, target); break;
    case IQ2_S: /* the indexes' top bits move in front of the signs */
        COPY_BLOCK();
        memcpy(target + 34, source + 66, 8);
        MAP_WORDS(transpose_bits, 8, 42, 34, 4);
        break;
    case IQ3_XXS: COPY_BLOCK(); MAP_WORDS(transpose_seven_signs, 8, 66, 66, 4); break;
    case IQ3_S: COPY_BLOCK(); MAP_WORDS(transpose_bits, 8, 74, 74, 4); break;
    case NVFP4: /* a scale's sign is ignored, and its NaN counts as zero */
        COPY_BLOCK();
        for (int i = 0; i < 4; i++) target[i] = source[i] == 0x7F ? 0 : source[i] & 0x7F;
        break;
    default: return source;
    }
    return target;
#undef MAP_WORDS
#undef COPY_BLOCK
}
