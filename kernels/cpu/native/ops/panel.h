/* One panel of weights times many tokens' activations. */
#pragma once
#include "stream.h"

enum { CHUNK_COLUMNS = 1024 }; /* unpacked, they stay in the first-level cache while every token passes */

/* The next chunk's weights, fetched bit by bit during all the passes over this one. */
typedef struct { const uint8_t *next; int lines_per_slice; } Lookahead;

INLINE void look_ahead(Lookahead *ahead) {
    for (int i = 0; i < ahead->lines_per_slice; i++, ahead->next += LINE) __builtin_prefetch(ahead->next, 0, 2);
}

INLINE void unpack_blocks(WeightType type, const Matrix *matrix, const uint8_t *blocks, int64_t count, Slice *out,
                          Lookahead *lookahead) {
    const int slices = BLOCK_SHAPES[type].weights / SLICE_COLUMNS;
    Lookahead ahead = *lookahead;
    for (int64_t index = 0; index < count; index += slices, blocks += PANEL_ROWS * BLOCK_SHAPES[type].bytes) {
        if (has_codebook(type)) {
            Lookups lookups;
            prepare_lookups(type, matrix->codebook, blocks, &lookups);
            ROLLED for (int s = 0; s < slices; s++) {
                look_ahead(&ahead);
                unpack(type, (Source){1, blocks, s, &lookups}, &out[index + s]);
            }
        } else UNROLL for (int s = 0; s < slices; s++) {
            look_ahead(&ahead);
            unpack(type, (Source){1, blocks, s}, &out[index + s]);
        }
    }
    *lookahead = ahead;
}

#define X(name, ...)                                                                                  \
    static void unpack_##name(const Matrix *matrix, const uint8_t *blocks, int64_t count, Slice *out, \
                              Lookahead *ahead) {                                                     \
        if (is_quantized(name)) unpack_blocks(name, matrix, blocks, count, out, ahead);               \
    }
WEIGHT_TYPES(X)
#undef X

typedef void Unpacker(const Matrix *matrix, const uint8_t *blocks, int64_t count, Slice *out, Lookahead *ahead);

#define X(name, ...) [name] = unpack_##name,
static Unpacker *const UNPACKERS[] = {WEIGHT_TYPES(X)};
#undef X

/* `weights` holds `count` columns, from column `start` of the activations. */
typedef void Tile(const void *weights, int64_t start, int64_t count, const void *const x[], PanelSums sums[],
                  Lookahead *ahead);

/* Whether tiles read the type's blocks as they lie, or as Slices. */
INLINE int is_read_in_place(WeightType type) { return !is_quantized(type) || (type == Q8_0 && WIDE_ZERO == Q8_0_ZERO); }

/* Serves every type that is read as `type` is. */
INLINE void quantized_tile(WeightType type, int tokens, const void *weights, int64_t start, int64_t count,
                           const void *const x[], PanelSums sums[], Lookahead *lookahead) {
    const void *rows[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) rows[t] = (const Quants *)x[t] + start / SLICE_COLUMNS;
    Lookahead ahead = *lookahead;
    for (int64_t index = 0; index < count / SLICE_COLUMNS; index++) {
        look_ahead(&ahead);
        const int64_t stride = is_read_in_place(type) ? panel_bytes(type, SLICE_COLUMNS) : (int64_t)sizeof(Slice);
        const Source slice = {is_read_in_place(type), (const char *)weights + index * stride, 0};
        add_slice(type, tokens, slice, rows, index, sums);
    }
    *lookahead = ahead;
}

INLINE void float_tile(WeightType type, int tokens, const void *weights, int64_t start, int64_t count,
                       const void *const x[], PanelSums out[], Lookahead *lookahead) {
    PanelSums sums[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = out[t][v];
    Lookahead ahead = *lookahead;
    for (int64_t first = 0; first < count; first += SLICE_COLUMNS) {
        look_ahead(&ahead);
        for (int64_t column = first; column < MIN(first + SLICE_COLUMNS, count); column++)
            UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                Floats value = splat(((const float *)x[t])[start + column]);
                sums[t][v] = fused(load_column(type, weights, column, v * LANES), value, sums[t][v]);
            }
    }
    *lookahead = ahead;
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) out[t][v] = sums[t][v];
}

#define TILE(body, kind, tokens)                                                                              \
    static void tile_##kind##_##tokens(const void *weights, int64_t start, int64_t count, const void *const x[], \
                                       PanelSums sums[], Lookahead *ahead) {                                  \
        body(kind, tokens, weights, start, count, x, sums, ahead);                                            \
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
    const int64_t columns = matrix->columns;
    if (tokens <= streamed_tokens(type)) {
        STREAM_KERNELS[type][tokens - 1](matrix, &panel, 1, x, sums);
        return;
    }
    Slice unpacked[CHUNK_COLUMNS / SLICE_COLUMNS];
    Tile *const *tiles = tiles_for(type);
    const int passes = CEIL_DIV(tokens, TILE_TOKENS) + !is_read_in_place(type);
    const int64_t chunk_bytes = panel_bytes(type, MIN(CHUNK_COLUMNS, columns));
    const int lines_per_slice = CEIL_DIV(panel_bytes(type, 256), 256 / SLICE_COLUMNS * LINE * passes);
    memset(sums, 0, tokens * sizeof(PanelSums));
    for (int64_t start = 0; start < columns; start += CHUNK_COLUMNS) {
        const int64_t count = MIN(CHUNK_COLUMNS, columns - start);
        const uint8_t *blocks = panel + panel_bytes(type, start);
        const uint8_t *enough = blocks + chunk_bytes + panel_bytes(type, count);
        Lookahead ahead = {blocks + chunk_bytes, lines_per_slice};
        if (!is_read_in_place(type)) UNPACKERS[type](matrix, blocks, count / SLICE_COLUMNS, unpacked, &ahead);
        const void *weights = is_read_in_place(type) ? (const void *)blocks : unpacked;
        for (int t = 0, left = CEIL_DIV(tokens, TILE_TOKENS), size; left; t += size, left--) {
            size = left > TILE_TOKENS ? TILE_TOKENS : CEIL_DIV(tokens - t, left); /* a very small tile is slow */
            if (ahead.next >= enough) ahead.lines_per_slice = 0;
            tiles[size](weights, start, count, x + t, sums + t, &ahead);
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
