/* x86-64 with AVX2, FMA and F16C. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "x86_features.h"

int tk_supports_avx2(void) { return runs_avx2(read_features()); }

#define LANES 8
#define RUN_PLAN tk_run_avx2
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c")
#include "x86.h"
END_TARGET
#endif
