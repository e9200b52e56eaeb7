/* The other byte products of an instruction set whose dot_wide is one instruction, and needs no 16-bit sums. */
#pragma once

INLINE Ints dot_narrow(Ints partial, Words codes, Words quad) { return dot_wide(partial, codes, quad); }
INLINE Ints widen(Ints partial) { return partial; }

INLINE Ints dot_pair(Ints sums, Words codes, Words quad, Words next_codes, Words next_quad) {
    return dot_wide(dot_wide(sums, codes, quad), next_codes, next_quad);
}
