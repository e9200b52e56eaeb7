/* Products for so few tokens that reading the weights takes much of the time: they are unpacked into registers as they
   arrive. Older cores read several distant panels side by side faster than they read one. */
#pragma once
#include "slice.h"

enum { MAX_PASSES = 2 }; /* over a panel, each for half of the tokens, where the registers cannot hold them all */

/* sums[i * tokens + t] = panels[i] . x[i * tokens + t]. For a lone stream, `count` is 1. */
typedef void Stream(const Matrix *matrix, const uint8_t *const panels[], int count, const void *const x[],
                    PanelSums sums[]);

#define TOKENS_OF(name, tokens, passes) type == name ? tokens :
#define PASSES_OF(name, tokens, passes) type == name ? passes :
INLINE int streamed_tokens(WeightType type) { return LONG_STREAMS(TOKENS_OF) 1; }
INLINE int most_passes(WeightType type) { return LONG_STREAMS(PASSES_OF) 1; }

/* Whether a pass reads one panel at a time. */
INLINE int is_lone(WeightType type, int tokens) { return STREAMS == 1 || STREAMS_ALONE(type, tokens); }

INLINE int bytes_ahead(WeightType type, int tokens) {
    return is_lone(type, tokens) ? LONE_BYTES_AHEAD : ABREAST_BYTES_AHEAD;
}

/* How many of a pass's tokens share one load of a slice's codes. With more, their sums would not fit the registers,
   which hold those of one tile. */
INLINE int tokens_at_once(WeightType type, int tokens) {
    return tokens > TILE_PANELS * tile_tokens(type) ? CEIL_DIV(tokens, 2) : tokens;
}

/* Whether a block's slices read it from front to back. Any other is fetched a whole block ahead, and has all its
   factors unpacked first. */
INLINE int is_read_in_order(WeightType type) {
    return BLOCK_SHAPES[type].weights == SLICE_COLUMNS || type == Q4_K || type == Q6_K;
}

/* What to prefetch for slice `s` of a block. */
INLINE Lines lines_ahead(WeightType type, int tokens, const uint8_t *block, int s) {
    const int slices = BLOCK_SHAPES[type].weights / SLICE_COLUMNS, bytes = PANEL_ROWS * BLOCK_SHAPES[type].bytes;
    const int distance = bytes_ahead(type, tokens) + (is_read_in_order(type) ? 0 : bytes);
    return (Lines){block + distance + s * (bytes / slices), CEIL_DIV(bytes / slices, LINE)};
}

/* A burst of prefetches holds up the loads that come after it. So it follows the slice's own loads, or, where the
   arithmetic takes long enough, goes among them. */
INLINE void stream_slice(WeightType type, int tokens, Source slice, const void *const x[], int64_t index,
                         PanelSums sums[]) {
    const int at_once = tokens_at_once(type, tokens);
    const Lines ahead = lines_ahead(type, tokens, slice.data, slice.s);
    const Lines among = {ahead.first, STREAMS_ALONE(type, tokens) ? ahead.count : 0};
    UNROLL for (int t = 0; t < tokens; t += at_once) {
        const int end = MIN(t + at_once, tokens);
        add_slices(type, end - t, (Sources){1, {slice}, share_of(among, t, end, tokens)}, x + t, index, sums + t);
    }
    fetch_in_order((Lines){ahead.first, ahead.count - among.count});
}

/* Where every stream is lone there is no loop, which would keep the sums out of the registers. */
#if STREAMS == 1
#define FOR_STREAMS(i, count) UNROLL for (int i = 0; i < 1; i++)
#else
#define FOR_STREAMS(i, count) ROLLED for (int i = 0; i < count; i++)
#endif

/* The blocks at byte `at` of each panel, whose first slice is number `index`. */
INLINE void stream_blocks(WeightType type, int tokens, const uint8_t *const panels[], int count, int64_t at,
                          const void *const x[], int64_t index, PanelSums sums[]) {
    const int slices = BLOCK_SHAPES[type].weights / SLICE_COLUMNS;
    const int has_factors = slices == BLOCK_SLICES && !is_read_in_order(type);
    SliceFactors factors[MAX_PASSES * STREAMS][BLOCK_SLICES];
    if (has_factors) FOR_STREAMS(i, count) unpack_block_factors(type, panels[i] + at, factors[i]);
    UNROLL for (int s = 0; s < slices; s++) FOR_STREAMS(i, count) {
        const Source slice = {1, panels[i] + at, s, .has_factors = has_factors,
                              .factors = has_factors ? &factors[i][s] : NULL};
        stream_slice(type, tokens, slice, x + i * tokens, index + s, sums + i * tokens);
    }
}

/* A slice's gathers are so long that unrolling the slices would gain nothing, and slow the build. */
INLINE void stream_codebook_block(WeightType type, const Codebook *codebook, const uint8_t *block, const void *x,
                                  int64_t index, PanelSums out) {
    Lookups lookups;
    prepare_lookups(type, codebook, block, &lookups);
    PanelSums sums;
    FOR_PANEL(v) sums[v] = out[v];
    ROLLED for (int s = 0; s < BLOCK_SLICES; s++) {
        fetch_lines(lines_ahead(type, 1, block, s));
        add_slices(type, 1, (Sources){1, {{1, block, s, &lookups}}}, &x, index + s, &sums);
    }
    FOR_PANEL(v) out[v] = sums[v];
}

INLINE void stream_floats(WeightType type, const uint8_t *panel, const float *x, int64_t first, int64_t end,
                          PanelSums out) {
    PanelSums sums;
    FOR_PANEL(v) sums[v] = out[v];
    for (int64_t column = first; column < end; column++) {
        __builtin_prefetch(panel + panel_bytes(type, column) + bytes_ahead(type, 1));
        FOR_PANEL(v)
            sums[v] = fused(load_column(type, panel, column, v * LANES), splat(x[column]), sums[v]);
    }
    FOR_PANEL(v) out[v] = sums[v];
}

INLINE void stream_abreast(WeightType type, int tokens, const Matrix *matrix, const uint8_t *const panels[], int count,
                           const void *const x[], PanelSums sums[]) {
    const int64_t columns = matrix->columns;
    const int step = is_quantized(type) ? BLOCK_SHAPES[type].weights : SLICE_COLUMNS / 4;
    FOR_STREAMS(i, count) UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v) sums[i * tokens + t][v] = splat(0);
    for (int64_t first = 0, at = 0, index = 0; first < columns;
         first += step, at += panel_bytes(type, step), index += step / SLICE_COLUMNS) {
        if (is_quantized(type) && !has_codebook(type)) stream_blocks(type, tokens, panels, count, at, x, index, sums);
        else FOR_STREAMS(i, count) {
            if (is_quantized(type)) stream_codebook_block(type, matrix->codebook, panels[i] + at, x[i], index, sums[i]);
            else stream_floats(type, panels[i], x[i], first, MIN(first + step, columns), sums[i]);
        }
    }
    if (counts_in_units(type)) FOR_STREAMS(i, count) UNROLL for (int t = 0; t < tokens; t++)
        apply_unit(x[i * tokens + t], columns, sums[i * tokens + t]);
}

INLINE void stream_panels(WeightType type, int tokens, const Matrix *matrix, const uint8_t *const panels[], int count,
                          const void *const x[], PanelSums sums[]) {
    if (!is_lone(type, tokens)) stream_abreast(type, tokens, matrix, panels, count, x, sums);
    else { /* on copies, which can stay in registers */
        const uint8_t *const panel = *panels;
        const void *rows[STREAM_TOKENS];
        PanelSums own[STREAM_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) rows[t] = x[t];
        stream_abreast(type, tokens, matrix, &panel, 1, rows, own);
        UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v) sums[t][v] = own[t][v];
    }
}

#define UP_TO_3(name) STREAM(name, 2) STREAM(name, 3)
#define UP_TO_4(name) UP_TO_3(name) STREAM(name, 4)
#define UP_TO_5(name) UP_TO_4(name) STREAM(name, 5)
#define UP_TO_8(name) UP_TO_5(name) STREAM(name, 6) STREAM(name, 7) STREAM(name, 8)
#define ONE_TOKEN(name, ...) STREAM(name, 1)
#define MORE_TOKENS(name, tokens, passes) UP_TO_##tokens(name)
#define EACH_STREAM WEIGHT_TYPES(ONE_TOKEN) LONG_STREAMS(MORE_TOKENS)

#define STREAM(name, tokens)                                                                             \
    static void stream_##name##_##tokens(const Matrix *matrix, const uint8_t *const panels[], int count, \
                                         const void *const x[], PanelSums sums[]) {                      \
        stream_panels(name, tokens, matrix, panels, count, x, sums);                                     \
    }
EACH_STREAM
#undef STREAM

#define STREAM(name, tokens) [name][tokens - 1] = stream_##name##_##tokens,
static Stream *const STREAM_KERNELS[][STREAM_TOKENS] = {EACH_STREAM};
#undef STREAM
