/* AVX2 with VNNI's byte products. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "x86_features.h"

int tk_supports_avx_vnni(void) { return runs_avx_vnni(read_features()); }

#define LANES 8
#define DOT_BYTES _mm256_dpbusd_avx_epi32
#define RUN_PLAN tk_run_avx_vnni
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,prfchw,avxvnni")
#include "x86.h"
END_TARGET
#endif
