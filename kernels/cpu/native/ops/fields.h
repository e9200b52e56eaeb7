/* Reads the fields of a panel's block, with a row in each lane. */
#pragma once
#include "quantize.h"

enum { PANEL_VECTORS = PANEL_ROWS / LANES };

typedef struct { Floats scale, offset; } Factors;

/* LANES rows of a block. Offsets are those of one row's block, as regroup.h leaves it. */
typedef struct { const uint8_t *block; int first_row; } Fields;

INLINE const uint8_t *field(Fields f, int at, int size) { return f.block + PANEL_ROWS * at + f.first_row * size; }
INLINE Words word(Fields f, int at) { return (Words)load(field(f, at, 4)); }
INLINE Floats half(Fields f, int at) { return load_halves(field(f, at, 2)); }

/* Shifted right by `bytes` (or left, if negative), at no cost. What is shifted in is a neighbour's, so the word must
   not be at that end of its block. */
INLINE Words shifted_word(Fields f, int at, int bytes) { return (Words)load(field(f, at, 4) + bytes); }

/* In each byte: `count` bits from bit `from`, moved to bit `to`. */
INLINE Words bits(Words x, int from, int count, int to) {
    return (from >= to ? x >> (from - to) : x << (to - from)) & ((1u << count) - 1) * 0x01010101u << to;
}
