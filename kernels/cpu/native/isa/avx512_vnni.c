/* AVX-512 with VNNI's byte products. One vector holds all the rows of a panel. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "x86_features.h"

int tk_supports_avx512_vnni(void) { return runs_avx512_vnni(read_features()); }

/* For ops/winograd.h. AMD's cores have four vector ports, of which two multiply. Intel's have only two of this width. */
int tk_avx512_folds;
__attribute__((constructor)) static void choose_folding(void) { tk_avx512_folds = is_amd(); }

#define LANES 16
#define FOLDING_PAYS tk_avx512_folds
#define DOT_BYTES _mm512_dpbusd_epi32
#define RUN_PLAN tk_run_avx512_vnni
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,prfchw,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")
#include "x86.h"
END_TARGET
#endif
