/* A panel of weights, or two at once, times many tokens' activations. */
#pragma once
#include "pipeline.h"
#include "stream.h"

/* The most panels in a task: one set of streams, or one tile of a gate and one of its `up`. */
enum { MAX_PARTS = MAX(STREAMS, 2 * TILE_PANELS) };

_Static_assert(TILE_PANELS <= 2, "the unpacked Slices have room for two half chunks");
_Static_assert(TILE_PANELS == 1 || PARTIAL_BITS == 32, "pipeline.h takes one panel");

#define FOR_TILE(p) UNROLL for (int p = 0; p < TILE_PANELS; p++)

/* sums[p * distance + t] += chunks[p] . x[t], for a few tokens. */
typedef void Tile(const Chunk chunks[TILE_PANELS], const void *const x[], PanelSums sums[], int distance,
                  Lookahead ahead[TILE_PANELS]);

/* The sums of a tile, token by token. */
typedef PanelSums TileSums[TILE_TOKENS * TILE_PANELS];

/* Serves every type that is read as `type` is. */
INLINE void quantized_tile(WeightType type, int folded, int tokens, const Chunk chunks[], const void *const x[],
                           TileSums sums, Lookahead ahead[]) {
    const void *rows[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) rows[t] = (const Quants *)x[t] + chunks->start / SLICE_COLUMNS;
    /* A tile that happens to be a pair takes the pipeline on any CPU. */
    if (HAS_PIPELINE && is_wide(type) && tokens == PIPELINE_TOKENS) pipe_chunk(type, *chunks, rows, sums, ahead);
    else for (int64_t index = 0; index < chunks->columns / SLICE_COLUMNS; index++) {
        Sources slices = {TILE_PANELS};
        FOR_TILE(p) look_ahead(&ahead[p]), slices.of[p] = chunk_slice(type, chunks[p], index);
        if (folded) add_folded_slices(type, tokens, slices, rows, index, sums);
        else add_slices(type, tokens, slices, rows, index, sums);
    }
}

INLINE void float_tile(WeightType type, int tokens, const Chunk chunks[], const void *const x[], TileSums sums,
                       Lookahead ahead[]) {
    for (int64_t first = 0; first < chunks->columns; first += SLICE_COLUMNS) {
        FOR_TILE(p) look_ahead(&ahead[p]);
        for (int64_t column = first; column < MIN(first + SLICE_COLUMNS, chunks->columns); column++)
            UNROLL for (int t = 0; t < tokens; t++) FOR_TILE(p) FOR_PANEL(v) {
                const Floats value = splat(((const float *)x[t])[chunks->start + column]);
                Floats *sum = &sums[t * TILE_PANELS + p][v];
                *sum = fused(load_column(type, chunks[p].blocks, column, v * LANES), value, *sum);
            }
    }
}

/* Works on copies, which can stay in registers. Only AVX-512 has enough of them for a quantized tile's sums. */
INLINE void run_tile(WeightType type, int folded, int tokens, const Chunk from[], const void *const x[],
                     PanelSums out[], int distance, Lookahead lookahead[]) {
    const int copies_sums = !is_quantized(type) || TILE_PANELS > 1;
    Chunk chunks[TILE_PANELS];
    Lookahead ahead[TILE_PANELS];
    TileSums sums;
    FOR_TILE(p) chunks[p] = from[p], ahead[p] = lookahead[p];
    UNROLL for (int t = 0; t < tokens; t++) FOR_TILE(p) FOR_PANEL(v)
        if (copies_sums) sums[t * TILE_PANELS + p][v] = out[p * distance + t][v];
    if (is_quantized(type)) quantized_tile(type, folded, tokens, chunks, x, copies_sums ? sums : out, ahead);
    else float_tile(type, tokens, chunks, x, sums, ahead);
    UNROLL for (int t = 0; t < tokens; t++) FOR_TILE(p) FOR_PANEL(v)
        if (copies_sums) out[p * distance + t][v] = sums[t * TILE_PANELS + p][v];
    FOR_TILE(p) lookahead[p] = ahead[p];
}

#define TILE(name, kind, folded, tokens)                                                                            \
    static void tile_##name##_##tokens(const Chunk chunks[], const void *const x[], PanelSums sums[], int distance, \
                                       Lookahead ahead[]) {                                                         \
        run_tile(kind, folded, tokens, chunks, x, sums, distance, ahead);                                           \
    }
/* By their count of tokens. A lone token is always streamed. */
#define NAMED_TILES(name, ...)                                                                                  \
    TILE(name, __VA_ARGS__, 2) TILE(name, __VA_ARGS__, 3) TILE(name, __VA_ARGS__, 4) TILE(name, __VA_ARGS__, 5) \
    static Tile *const name##_TILES[TILE_TOKENS + 1] = {                                                        \
        [2] = tile_##name##_2, tile_##name##_3, tile_##name##_4, tile_##name##_5};
#define TILES(kind) NAMED_TILES(kind, kind, 0)
TILES(Q8_0) TILES(IQ4_NL) TILES(Q4_0) TILES(Q5_0) TILES(Q4_K) TILES(Q6_K) TILES(IQ2_S) TILES(F32) TILES(F16) TILES(BF16)
NAMED_TILES(FOLDED_Q4_0, Q4_0, 1) NAMED_TILES(FOLDED_Q4_K, Q4_K, 1)

static Tile *const *tiles_for(WeightType type, int folded) {
    if (!is_quantized(type)) return type == F32 ? F32_TILES : type == F16 ? F16_TILES : BF16_TILES;
    if (is_read_in_place(type)) return Q8_0_TILES;
    if (FOLDING_PAYS && folded) return type == Q4_0 ? FOLDED_Q4_0_TILES : FOLDED_Q4_K_TILES;
    if (form_of(type) == NARROW && is_centered(type)) return type == Q4_0 ? Q4_0_TILES : Q5_0_TILES;
    static Tile *const *const BY_FORM[] = {
        [WIDE] = IQ4_NL_TILES, [NARROW] = Q4_K_TILES, [HALVED] = Q6_K_TILES, [PAIRED] = IQ2_S_TILES};
    return BY_FORM[form_of(type)];
}

/* Rows at a fixed distance. */
typedef struct { char *first; int64_t stride; } Strided;

INLINE void *row_at(Strided rows, int64_t row) { return rows.first + row * rows.stride; }

/* Where each token's results will go, and what is added to them. Those lines lie too far apart for the hardware to
   foresee them, and another core may have had them last. */
typedef struct { int count; Strided lines[2 * MAX_PARTS]; } Results;

INLINE void fetch_results(const Results *results, int first, int tokens) {
    for (int i = 0; i < results->count; i++)
        for (int t = first; t < first + tokens; t++) __builtin_prefetch(row_at(results->lines[i], t));
}

/* sums[p * distance + t] = panels[p] . x[t], where x[t] is a row of Quants or of floats, as the type needs.
   `tokens` must exceed `streamed_tokens`. The results' lines are fetched during the last chunk. */
static void multiply_panels(const Matrix *matrix, const uint8_t *const panels[TILE_PANELS], const void *const x[],
                            int tokens, PanelSums sums[], int distance, const Results *results) {
    const WeightType type = matrix->type;
    const int64_t columns = matrix->columns, most = chunk_columns(type);
    Slice unpacked[MAX_CHUNK_COLUMNS / SLICE_COLUMNS];
    const int folded = FOLDING_PAYS && can_fold(type) && tokens > STREAM_TOKENS; /* fewer would not repay it */
    Tile *const *tiles = tiles_for(type, folded);
    const int pipelined = PIPELINE_PAYS && is_wide(type);
    const int tile_count = pipelined ? tokens / PIPELINE_TOKENS : CEIL_DIV(tokens, tile_tokens(type));
    const int passes = tile_count + !is_read_in_place(type);
    const int64_t chunk_bytes = panel_bytes(type, MIN(most, columns));
    const int lines_per_slice = CEIL_DIV(panel_bytes(type, 256), 256 / SLICE_COLUMNS * LINE * passes);
    FOR_TILE(p) memset(sums + p * distance, 0, tokens * sizeof(PanelSums));
    for (int64_t start = 0; start < columns; start += most) {
        const int64_t end = MIN(start + most, columns);
        Chunk chunks[TILE_PANELS];
        Lookahead ahead[TILE_PANELS];
        FOR_TILE(p) {
            Slice *own = unpacked + p * most / SLICE_COLUMNS;
            chunks[p] = (Chunk){panels[p] + panel_bytes(type, start), own, start, end - start};
            ahead[p] = (Lookahead){panels[p] + panel_bytes(type, end), lines_per_slice};
            prepare_chunk(matrix, chunks[p], folded, &ahead[p]);
        }
        const uint8_t *enough = *panels + panel_bytes(type, end) + chunk_bytes;
        for (int t = 0, left = tile_count, size; left; t += size, left--) {
            size = (tokens - t) / left; /* as even as can be, since a very small tile is slow */
            if (ahead->next >= enough) FOR_TILE(p) ahead[p].lines_per_slice = 0;
            if (end == columns) fetch_results(results, t, size);
            tiles[size](chunks, x + t, sums + t, distance, ahead);
            for (int i = t; end == columns && counts_in_units(type) && i < t + size; i++)
                FOR_TILE(p) apply_unit(x[i], columns, sums[p * distance + i]);
        }
    }
}

INLINE const uint8_t *panel_at(const Matrix *matrix, int64_t index) {
    return matrix->data + index * panel_bytes(matrix->type, matrix->columns);
}

/* One row of a matrix, as floats. */
static void read_matrix_row(const Matrix *matrix, int64_t row, float *out) {
    const WeightType type = matrix->type;
    const uint8_t *panel = panel_at(matrix, row / PANEL_ROWS);
    const int vector = row % PANEL_ROWS / LANES, lane = row % LANES, weights = BLOCK_SHAPES[type].weights;
    for (int64_t start = 0; start < matrix->columns; start += weights) {
        if (!is_quantized(type)) {
            out[start] = load_column(type, panel, start, vector * LANES)[lane];
            continue;
        }
        Slice unpacked[BLOCK_SLICES];
        const uint8_t *block = panel + panel_bytes(type, start);
        UNPACKERS[type](matrix, block, weights / SLICE_COLUMNS, 0, unpacked, &(Lookahead){0});
        for (int i = 0; i < weights; i++) {
            const Terms terms = terms_of(type, &unpacked[i / SLICE_COLUMNS], i % SLICE_COLUMNS, vector);
            out[start + i] = (terms.scaled + terms.offset)[lane];
        }
    }
    for (int64_t column = 0; matrix->scale && column < matrix->columns; column++) out[column] *= *matrix->scale;
}
