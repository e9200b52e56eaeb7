/* The vectors of an instruction set that has defined LANES. Plain arithmetic on them is the compiler's; each file
   in this folder adds the few primitives that have no operator, then includes the ops:

   fused(a, b, c)                 a * b + c, rounded once
   maximum(a, b), minimum(a, b)   a > b ? a : b, and a < b ? a : b: so b, if either is NaN or both are zeros
   load_halves, store_halves      float16 in memory
   load_shorts, load_bytes        a lane from each unsigned 16-bit or 8-bit number in memory
   look_up(table, indexes)        a byte of a 16-byte table for each byte
   gather(table, indexes)         a word of the table for each 16-bit index in memory. It may read up to three words
                                  to either side of that word
   high_product(a, b)             the top 16 bits of each product of unsigned 16-bit numbers
   dot_bytes(partial, codes, quad)
                                  adds to each lane its four codes times the four signed bytes of `quad`. Codes of 8
                                  bits are signed bytes plus WIDE_ZERO. If PARTIAL_BITS is 16, a lane is two sums, each
                                  of two of the four products; otherwise it is one
   widen(partial)                 the lane's whole sum
   widen_times(partial, factors)  optional, with HAS_WIDEN_TIMES: the same, of each half times a signed 16-bit factor
   keep(vector)                   pins it to a register, so that the compiler does not reorder a long sum and spill
   keep_in_order(vector)          optional: the same, and the compiler may not move one of these past another
   fused_in_order(a, b, c)        optional, with HAS_FUSED_IN_ORDER: `fused`, kept in order and in c's register */
#pragma once
#include <string.h>

#include "../plan.h"
#include "tuning.h"

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

#define ROLLED _Pragma("GCC unroll 1")
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 32")
#endif
