/* The x86-64 instruction sets' own values for tuning.h, which explains them. */
#pragma once

#define STREAMS_OF_8_LANES(X)                                                                             \
    X(Q4_0, 5, 2) X(Q4_K, 5, 1) X(IQ4_XS, 3, 1) X(IQ4_NL, 3, 1) X(MXFP4, 3, 1) X(Q5_K, 3, 1) X(Q3_K, 3, 1) \
    X(Q2_K, 3, 1)

#ifdef DOT_BYTES /* timed on Zen 5 */
#define STREAMS 1 /* two or four streams cost a tenth to a third of the bandwidth */
#define LONE_BYTES_AHEAD 8192
#if LANES == 16
#define LONG_STREAMS(X)                                                                                     \
    X(Q8_0, 8, 1) X(Q4_0, 8, 2) X(Q4_K, 8, 2) X(Q6_K, 8, 2) X(IQ4_XS, 4, 2) X(IQ4_NL, 4, 2) X(MXFP4, 4, 2) \
    X(Q5_K, 4, 1) X(Q5_0, 4, 1) X(Q3_K, 3, 1) X(Q2_K, 3, 1)
#else
#define LONG_STREAMS(X) X(Q8_0, 5, 1) X(Q6_K, 3, 1) STREAMS_OF_8_LANES(X)
#endif

#else /* AVX2, timed on Zen 3 */
#define BLOCK_TOKENS 64    /* most cores with no VNNI have small second-level caches */
#define WIDE_TILE_TOKENS 4 /* pairs of quads keep twice the codes in registers, which leaves room for fewer sums */
/* Once the arithmetic takes about as long as the reading, more streams gain less than their turns cost. The K-quants
   are no faster alone. */
#define STREAMS_ALONE(type, tokens) ((type) == Q8_0 ? (tokens) >= 5 : (type) == Q4_0 && (tokens) >= 3)
#define LONG_STREAMS(X) X(Q8_0, 8, 2) X(Q6_K, 4, 1) STREAMS_OF_8_LANES(X)
#endif
