/* The VNNI kernels for a CPU that has only AVX2, with SIMDe in place of the instructions that it lacks.
   LANES says which: 8 for isa/avx_vnni.c, and 16 for isa/avx512_vnni.c. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define keep(vector) (void)(vector)

int tk_fault; /* a test sets it, to make byte products come out wrong in one lane */
#define DOT_BYTES(sums, codes, quad) ((Ints)EXACT_DOT(sums, codes, quad) + (Ints){0, tk_fault})

#if LANES == 8
int tk_supports_avx_vnni(void) { return 1; }
#define RUN_PLAN tk_run_avx_vnni
#define EXACT_DOT simde_mm256_dpbusd_epi32
#else
int tk_supports_avx512_vnni(void) { return 1; }
int tk_avx512_folds = 1;
#define FOLDING_PAYS tk_avx512_folds
#define RUN_PLAN tk_run_avx512_vnni
#define EXACT_DOT simde_mm512_dpbusd_epi32

/* Debian 12's SIMDe lacks these. Each is AVX2's instruction on both halves. */
#define LOW_256(x) simde_mm512_castsi512_si256((simde__m512i)(x))
#define HIGH_256(x) simde_mm512_extracti64x4_epi64((simde__m512i)(x), 1)
#define JOIN(low, high) simde_mm512_inserti64x4(simde_mm512_castsi256_si512((__m256i)(low)), (__m256i)(high), 1)
#define WIDEN(instruction, x) JOIN(instruction(_mm256_castsi256_si128(x)), instruction(_mm256_extracti128_si256(x, 1)))
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) (simde__m512) WIDEN(_mm256_cvtph_ps, x)
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) WIDEN(_mm256_cvtepu16_epi32, x)
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(x) JOIN(_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode) \
    _mm256_set_m128i(_mm256_cvtps_ph((__m256)HIGH_256(x), mode), _mm256_cvtps_ph((__m256)LOW_256(x), mode))
#undef _mm512_mulhi_epu16
#define _mm512_mulhi_epu16(a, b) \
    JOIN(_mm256_mulhi_epu16(LOW_256(a), LOW_256(b)), _mm256_mulhi_epu16(HIGH_256(a), HIGH_256(b)))
#endif

#include "isa/x86.h"
