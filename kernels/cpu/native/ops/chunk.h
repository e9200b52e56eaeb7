/* A run of a panel's columns, made ready once for many tokens. */
#pragma once
#include "winograd.h"

enum { MAX_CHUNK_COLUMNS = 1024 };

/* The next chunk's weights, fetched bit by bit during all the passes over this one. */
typedef struct { const uint8_t *next; int lines_per_slice; } Lookahead;

INLINE void look_ahead(Lookahead *ahead) {
    for (int i = 0; i < ahead->lines_per_slice; i++, ahead->next += LINE) __builtin_prefetch(ahead->next, 0, 2);
}

INLINE void unpack_blocks(WeightType type, const Matrix *matrix, const uint8_t *blocks, int64_t count, int folded,
                          Slice *out, Lookahead *lookahead) {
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
            if (FOLDING_PAYS && can_fold(type) && folded) fold(&out[index + s]);
        }
    }
    *lookahead = ahead;
}

#define X(name, ...)                                                                                  \
    static void unpack_##name(const Matrix *matrix, const uint8_t *blocks, int64_t count, int folded, \
                              Slice *out, Lookahead *ahead) {                                         \
        if (is_quantized(name)) unpack_blocks(name, matrix, blocks, count, folded, out, ahead);       \
    }
WEIGHT_TYPES(X)
#undef X

typedef void Unpacker(const Matrix *matrix, const uint8_t *blocks, int64_t count, int folded, Slice *out,
                      Lookahead *ahead);

#define X(name, ...) [name] = unpack_##name,
static Unpacker *const UNPACKERS[] = {WEIGHT_TYPES(X)};
#undef X

/* Whether tiles read the type's blocks as they lie, or as Slices. */
INLINE int is_read_in_place(WeightType type) { return !is_quantized(type) || (type == Q8_0 && WIDE_ZERO == Q8_0_ZERO); }

/* As many columns as stay in the first-level cache while every token passes. Unpacked Slices need room there too. */
INLINE int chunk_columns(WeightType type) {
    return is_read_in_place(type) && TILE_PANELS == 1 ? MAX_CHUNK_COLUMNS : MAX_CHUNK_COLUMNS / 2;
}

typedef struct {
    const uint8_t *blocks;
    Slice *unpacked; /* where Q8_0 is read in place, these hold only its scales, as floats */
    int64_t start, columns;
} Chunk;

INLINE Source chunk_slice(WeightType type, Chunk chunk, int64_t index) {
    if (!is_read_in_place(type)) return (Source){0, chunk.unpacked + index};
    return (Source){1, chunk.blocks + index * panel_bytes(type, SLICE_COLUMNS), .has_factors = 1,
                    .factors = &chunk.unpacked[index].factors};
}

INLINE void prepare_chunk(const Matrix *matrix, Chunk chunk, int folded, Lookahead *ahead) {
    const int64_t slices = chunk.columns / SLICE_COLUMNS;
    if (!is_read_in_place(matrix->type))
        UNPACKERS[matrix->type](matrix, chunk.blocks, slices, folded, chunk.unpacked, ahead);
    else for (int64_t index = 0; matrix->type == Q8_0 && index < slices; index++) {
        const Source slice = {1, chunk.blocks + index * panel_bytes(Q8_0, SLICE_COLUMNS)};
        FOR_PANEL(v) chunk.unpacked[index].factors[0][v].scale = factors_of(Q8_0, slice, 0, v).scale;
    }
}
