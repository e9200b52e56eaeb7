/* What an instruction set may define for the sake of speed, and the values of one that does not. None changes a bit. */
#pragma once

/* How many distant panels a core reads side by side in a product with few tokens, and how many pages attention
   prefetches at once. A power of two. */
#ifndef STREAMS
#define STREAMS 4
#endif

/* Whether a pass over weights of this type, for so many tokens, has enough arithmetic to read one panel at a time
   whatever STREAMS is, and to put its prefetches among that arithmetic. */
#ifndef STREAMS_ALONE
#define STREAMS_ALONE(type, tokens) 0
#endif

/* How far a stream prefetches. A lone one must cover memory's whole latency, which is more bytes on a faster core. Side
   by side, they share the few reads that a core can have under way, and each is slower if it reaches further. */
#ifndef LONE_BYTES_AHEAD
#define LONE_BYTES_AHEAD 3072
#endif
#ifndef ABREAST_BYTES_AHEAD
#define ABREAST_BYTES_AHEAD 640
#endif

/* X(type, tokens, passes): the most tokens that a stream takes in a pass over a panel (3, 4, 5 or 8), and the most
   passes (1 or 2). Any other type streams one token, once. Each count of tokens is a long function of its own, so only
   the types that most files are made of have several. These values have not been timed on Arm. */
#ifndef LONG_STREAMS
#define LONG_STREAMS(X) X(Q8_0, 5, 2) X(Q4_0, 5, 2) X(Q4_K, 5, 1) X(Q6_K, 3, 1)
#endif

/* The most tokens in a block, whose activations stay in the second-level cache while the panels pass. */
#ifndef BLOCK_TOKENS
#define BLOCK_TOKENS 128
#endif

/* The most tokens in a tile of weights with 8-bit codes: from 3 to TILE_TOKENS. */
#ifndef WIDE_TILE_TOKENS
#define WIDE_TILE_TOKENS TILE_TOKENS
#endif

/* Whether this CPU cuts tokens into pairs, for ops/pipeline.h. A set that does not define it has no pipeline. */
#ifdef PIPELINE_PAYS
#define HAS_PIPELINE 1
#else
#define HAS_PIPELINE 0
#define PIPELINE_PAYS 0
#endif

/* Whether this CPU takes the products of ops/winograd.h. Code that is told whether to fold tests this again, so that
   the other instruction sets compile no folded kernels. */
#ifndef FOLDING_PAYS
#define FOLDING_PAYS 0
#endif
