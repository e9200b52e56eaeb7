/* x86-64 with AVX2, FMA and F16C. */
#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#include <math.h>

int tk_supports_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
}

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define WIDE_ZERO 128 /* vpmaddubsw takes one side unsigned */
#define RUN_PLAN tk_run_avx2
#include "vector_types.h"

#define keep(vector) __asm__("" : "+x"(vector))

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, Floats x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words load_shorts(const void *from) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE Words load_bytes(const uint8_t *from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)from)); }

INLINE Words look_up(const uint8_t table[16], Words indexes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((void *)table)), (__m256i)indexes);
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
INLINE Words gather(const uint32_t *table, const uint16_t *indexes) {
    return (Words)_mm256_set_m128i(gather_four(table, indexes + 4), gather_four(table, indexes));
}

INLINE UnsignedShorts high_product(UnsignedShorts a, UnsignedShorts b) {
    return (UnsignedShorts)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
}

INLINE void store_bytes(int8_t *to, const Ints ints[4]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)ints[0], (__m256i)ints[1]),
                                       _mm256_packs_epi32((__m256i)ints[2], (__m256i)ints[3]));
    _mm256_storeu_si256((void *)to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE Ints dot_narrow(Ints partial, Words codes, Words quad) {
    return (Ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)codes, (__m256i)quad));
}

INLINE Ints widen(Ints partial) { return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1)); }
INLINE Ints dot_wide(Ints sums, Words codes, Words quad) { return sums + widen(dot_narrow((Ints){0}, codes, quad)); }

INLINE Ints dot_pair(Ints sums, Words codes, Words quad, Words next_codes, Words next_quad) {
    return sums + widen(dot_narrow(dot_narrow((Ints){0}, codes, quad), next_codes, next_quad));
}

#include "../ops/run.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
