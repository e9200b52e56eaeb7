/* The primitives of the x86-64 instruction sets. The including file has the intrinsics, and defines LANES (8 or 16)
   and, if it has VNNI, DOT_BYTES: its spelling of vpdpbusd. */
#define WIDE_ZERO 128 /* byte products take one side unsigned */

#include "x86_tuning.h" /* first, or the defaults would stand */
#include "vector_types.h"

#if LANES == 16
#define X86(name) _mm512_##name
typedef __m512i Register;
typedef __m256i HalfRegister;
#else
#define X86(name) _mm256_##name
typedef __m256i Register;
typedef __m128i HalfRegister;
#endif

#ifndef keep
#define keep(vector) __asm__("" : "+v"(vector))
#define keep_in_order(vector) __asm__ volatile("" : "+v"(vector))
#endif

INLINE HalfRegister load_half_register(const void *from) {
    HalfRegister x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Floats fused(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats load_halves(const void *from) { return X86(cvtph_ps)(load_half_register(from)); }
INLINE Words load_shorts(const void *from) { return (Words)X86(cvtepu16_epi32)(load_half_register(from)); }

#if LANES == 8
/* With 16 registers nearly all in use, GCC otherwise moves running sums from one to another. */
#define HAS_FUSED_IN_ORDER
INLINE Floats fused_in_order(Floats a, Floats b, Floats c) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}
#endif

INLINE void store_halves(void *to, Floats x) {
    const HalfRegister halves = X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &halves, sizeof halves);
}

INLINE Words load_bytes(const uint8_t *from) {
    return (Words)X86(cvtepu8_epi32)(LANES == 16 ? _mm_loadu_si128((void *)from) : _mm_loadl_epi64((void *)from));
}

INLINE UnsignedShorts high_product(UnsignedShorts a, UnsignedShorts b) {
    return (UnsignedShorts)X86(mulhi_epu16)((Register)a, (Register)b);
}

/* A blend loads the four words that put the wanted one in its lane. */
INLINE __m128i gather_four(const uint32_t *table, const uint16_t *indexes) {
    uint32_t first, second;
    memcpy(&first, indexes, 4);
    memcpy(&second, indexes + 2, 4);
    __m128i words = _mm_cvtsi32_si128(table[first & 0xFFFF]);
    words = _mm_blend_epi32(words, _mm_loadu_si128((void *)(table + (first >> 16) - 1)), 2);
    words = _mm_blend_epi32(words, _mm_loadu_si128((void *)(table + (second & 0xFFFF) - 2)), 4);
    return _mm_blend_epi32(words, _mm_loadu_si128((void *)(table + (second >> 16) - 3)), 8);
}

/* On Zen 3, products take about twice as long with vpgatherdd. */
INLINE __m256i gather_eight(const uint32_t *table, const uint16_t *indexes) {
    return _mm256_set_m128i(gather_four(table, indexes + 4), gather_four(table, indexes));
}

#if LANES == 16
INLINE Register load_table(const uint8_t table[16]) { return _mm512_broadcast_i32x4(_mm_loadu_si128((void *)table)); }

INLINE Words gather(const uint32_t *table, const uint16_t *indexes) {
    const Register low = _mm512_castsi256_si512(gather_eight(table, indexes));
    return (Words)_mm512_inserti64x4(low, gather_eight(table, indexes + 8), 1);
}
#else
INLINE Register load_table(const uint8_t table[16]) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((void *)table));
}

INLINE Words gather(const uint32_t *table, const uint16_t *indexes) { return (Words)gather_eight(table, indexes); }
#endif

INLINE Words look_up(const uint8_t table[16], Words indexes) {
    return (Words)X86(shuffle_epi8)(load_table(table), (Register)indexes);
}

#ifdef DOT_BYTES
#define PARTIAL_BITS 32
INLINE Ints dot_bytes(Ints partial, Words codes, Words quad) {
    return (Ints)DOT_BYTES((Register)partial, (Register)codes, (Register)quad);
}

INLINE Ints widen(Ints partial) { return partial; }
#else
#define PARTIAL_BITS 16
INLINE Ints dot_bytes(Ints partial, Words codes, Words quad) {
    return (Ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)codes, (__m256i)quad));
}

#define HAS_WIDEN_TIMES
INLINE Ints widen_times(Ints partial, Words factors) {
    return (Ints)_mm256_madd_epi16((__m256i)partial, (__m256i)factors);
}

INLINE Ints widen(Ints partial) { return widen_times(partial, 0x10001 + (Words){0}); }
#endif

#include "../ops/run.h"
