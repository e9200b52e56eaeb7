/* x86-64 with AVX2, FMA and F16C. */
#if defined(__x86_64__)
#include <immintrin.h>

#include "x86_features.h"

int tk_supports_avx2(void) { return runs_avx2(read_features()); }

/* For ops/pipeline.h. Before Zen 3, AMD's cores multiply integers on one port. */
int tk_avx2_pipelines;
__attribute__((constructor)) static void choose_pipeline(void) { tk_avx2_pipelines = is_amd() && family() < ZEN_3; }

#define LANES 8
#define RUN_PLAN tk_run_avx2
#define PIPELINE_PAYS tk_avx2_pipelines
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,prfchw") /* Haswell lacks the last, a prefetch for writing, and ignores it */
#include "x86.h"
END_TARGET
#endif
