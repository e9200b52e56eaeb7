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

/* The values below, which tuning.h explains, were timed on Zen 3. */
#define BLOCK_TOKENS 64    /* most cores with no VNNI have small second-level caches */
#define WIDE_TILE_TOKENS 4 /* pairs of quads keep twice the codes in registers, which leaves room for fewer sums */
/* Once the arithmetic takes about as long as the reading, more streams gain less than their turns cost. The K-quants
   are no faster alone. */
#define STREAMS_ALONE(type, tokens) ((type) == Q8_0 ? (tokens) >= 5 : (type) == Q4_0 && (tokens) >= 3)
#define LONG_STREAMS(X) X(Q8_0, 8, 2) STREAMS_OF_8_LANES(X)

#include "target.h"

BEGIN_TARGET("avx2,fma,f16c")
#include "x86.h"
END_TARGET
#endif
