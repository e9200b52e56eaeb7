/* One panel of weights times many tokens' activations. */
#pragma once
#include "pipeline.h"
#include "stream.h"

/* sums[t] += the chunk . x[t], for a few tokens. */
typedef void Tile(const Chunk *chunk, const void *const x[], PanelSums sums[], Lookahead *ahead);

/* Serves every type that is read as `type` is. */
INLINE void quantized_tile(WeightType type, int tokens, Chunk chunk, const void *const x[], PanelSums sums[],
                           Lookahead *lookahead) {
    const void *rows[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) rows[t] = (const Quants *)x[t] + chunk.start / SLICE_COLUMNS;
    Lookahead ahead = *lookahead;
    if (is_pipelined(type) && tokens == PIPELINE_TOKENS) pipe_chunk(type, chunk, rows, sums, &ahead);
    else for (int64_t index = 0; index < chunk.columns / SLICE_COLUMNS; index++) {
        look_ahead(&ahead);
        add_slice(type, tokens, chunk_slice(type, chunk, index), rows, index, sums);
    }
    *lookahead = ahead;
}

INLINE void float_tile(WeightType type, int tokens, Chunk chunk, const void *const x[], PanelSums out[],
                       Lookahead *lookahead) {
    PanelSums sums[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v) sums[t][v] = out[t][v];
    Lookahead ahead = *lookahead;
    for (int64_t first = 0; first < chunk.columns; first += SLICE_COLUMNS) {
        look_ahead(&ahead);
        for (int64_t column = first; column < MIN(first + SLICE_COLUMNS, chunk.columns); column++)
            UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v) {
                Floats value = splat(((const float *)x[t])[chunk.start + column]);
                sums[t][v] = fused(load_column(type, chunk.blocks, column, v * LANES), value, sums[t][v]);
            }
    }
    *lookahead = ahead;
    UNROLL for (int t = 0; t < tokens; t++) FOR_PANEL(v) out[t][v] = sums[t][v];
}

#define TILE(body, kind, tokens)                                                                    \
    static void tile_##kind##_##tokens(const Chunk *chunk, const void *const x[], PanelSums sums[], \
                                       Lookahead *ahead) {                                          \
        body(kind, tokens, *chunk, x, sums, ahead);                                                 \
    }
/* By their count of tokens. A lone token is always streamed. */
#define TILES(body, kind)                                                           \
    TILE(body, kind, 2) TILE(body, kind, 3) TILE(body, kind, 4) TILE(body, kind, 5) \
    static Tile *const kind##_TILES[TILE_TOKENS + 1] = {                            \
        [2] = tile_##kind##_2, tile_##kind##_3, tile_##kind##_4, tile_##kind##_5};
TILES(quantized_tile, Q8_0)
TILES(quantized_tile, IQ4_NL)
TILES(quantized_tile, Q4_0)
TILES(quantized_tile, Q6_K)
TILES(quantized_tile, IQ2_S)
TILES(float_tile, F32)
TILES(float_tile, F16)
TILES(float_tile, BF16)

static Tile *const *tiles_for(WeightType type) {
    if (!is_quantized(type)) return type == F32 ? F32_TILES : type == F16 ? F16_TILES : BF16_TILES;
    if (is_read_in_place(type)) return Q8_0_TILES;
    static Tile *const *const BY_FORM[] = {
        [WIDE] = IQ4_NL_TILES, [NARROW] = Q4_0_TILES, [HALVED] = Q6_K_TILES, [PAIRED] = IQ2_S_TILES};
    return BY_FORM[form_of(type)];
}

/* sums[t] = panel . x[t], where x[t] is a row of Quants or of floats, as the type needs. */
static void multiply_panel(const Matrix *matrix, const uint8_t *panel, const void *const x[], int tokens,
                           PanelSums sums[]) {
    const WeightType type = matrix->type;
    const int64_t columns = matrix->columns, most = chunk_columns(type);
    if (tokens <= streamed_tokens(type)) {
        STREAM_KERNELS[type][tokens - 1](matrix, &panel, 1, x, sums);
        return;
    }
    Slice unpacked[MAX_CHUNK_COLUMNS / SLICE_COLUMNS];
    Tile *const *tiles = tiles_for(type);
    const int tile_count = is_pipelined(type) ? tokens / PIPELINE_TOKENS : CEIL_DIV(tokens, TILE_TOKENS);
    const int passes = tile_count + !is_read_in_place(type);
    const int64_t chunk_bytes = panel_bytes(type, MIN(most, columns));
    const int lines_per_slice = CEIL_DIV(panel_bytes(type, 256), 256 / SLICE_COLUMNS * LINE * passes);
    memset(sums, 0, tokens * sizeof(PanelSums));
    for (int64_t start = 0; start < columns; start += most) {
        const Chunk chunk = {panel + panel_bytes(type, start), unpacked, start, MIN(most, columns - start)};
        const uint8_t *enough = chunk.blocks + chunk_bytes + panel_bytes(type, chunk.columns);
        Lookahead ahead = {chunk.blocks + chunk_bytes, lines_per_slice};
        prepare_chunk(matrix, chunk, &ahead);
        for (int t = 0, left = tile_count, size; left; t += size, left--) {
            size = (tokens - t) / left; /* as even as can be, since a very small tile is slow */
            if (ahead.next >= enough) ahead.lines_per_slice = 0;
            tiles[size](&chunk, x + t, sums + t, &ahead);
        }
    }
}

/* One row of a matrix, as floats. */
static void read_matrix_row(const Matrix *matrix, int64_t row, float *out) {
    const WeightType type = matrix->type;
    const uint8_t *panel = matrix->data + row / PANEL_ROWS * panel_bytes(type, matrix->columns);
    const int vector = row % PANEL_ROWS / LANES, lane = row % LANES, weights = BLOCK_SHAPES[type].weights;
    for (int64_t start = 0; start < matrix->columns; start += weights) {
        if (!is_quantized(type)) {
            out[start] = load_column(type, panel, start, vector * LANES)[lane];
            continue;
        }
        Slice unpacked[256 / SLICE_COLUMNS];
        UNPACKERS[type](matrix, panel + panel_bytes(type, start), weights / SLICE_COLUMNS, unpacked, &(Lookahead){0});
        for (int i = 0; i < weights; i++) {
            const Slice *slice = &unpacked[i / SLICE_COLUMNS];
            const int column = i % SLICE_COLUMNS, group = group_count(type) == 2 && column >= SLICE_COLUMNS / 2;
            const uint8_t code = slice->codes[column / 4][vector][lane] >> column % 4 * 8;
            const float scale = slice->factors[group][vector].scale[lane];
            out[start + i] = form_of(type) == WIDE ? scale * (int8_t)(code - WIDE_ZERO)
                                                   : scale * code + slice->factors[group][vector].offset[lane];
        }
    }
    for (int64_t column = 0; matrix->scale && column < matrix->columns; column++) out[column] *= *matrix->scale;
}
