/* Attention over one segment of a cache of keys and values.

   Keys are stored transposed, so both products have one form: a tile of a few queries weighs the rows of a page, and a
   vector's lanes are the keys, or the columns of the values. A lane adds its rows in rising order, in any tile. */
#pragma once
#include "page_order.h"

enum {
    TILE_SUMS = LANES == 8 ? 12 : 24, /* vectors of running sums that fit in the registers */
    STRIP_VECTORS = 4,                /* the most that a query has of them */
    TILE_QUERIES = 6,
    BLOCK_QUERIES = 8 * TILE_QUERIES, /* they share a page's conversion to floats */
    /* The fewest tiles that repay such a copy. On Zen 2, converting a vector costs as much as two multiply-adds. On
       Zen 5, the only CPU whose AVX-512 has been timed, it costs almost nothing, and reading in place is faster. */
    COPYING_TILES = LANES == 16 ? 5 : 2,
    LINE_HALVES = 32,
};

/* Rows at a constant distance share one register for their addresses. The extra line spreads them over the cache. */
typedef float QueryVector[MAX_LATENT_SIZE + 16];
typedef float Scores[SEGMENT + 16];

/* Rows of floats, one for each query. */
typedef struct { float *first; int64_t stride; } PerRow;

INLINE PerRow moved(PerRow rows, int64_t row, int64_t column) {
    return (PerRow){rows.first + row * rows.stride + column, rows.stride};
}

/* The keys or the values of one page, in rows of `width`: as they are stored, or a copy as floats. */
typedef struct {
    int is_copy;
    const Half *halves;
    float *floats;
    int64_t width;
    const Ahead *ahead;
} Numbers;

INLINE Floats load_numbers(Numbers numbers, int64_t at) {
    return numbers.is_copy ? load(numbers.floats + at) : load_halves(numbers.halves + at);
}

INLINE void fill_copy(Numbers numbers, int64_t rows) {
    for (int64_t line = 0; line < rows * numbers.width; line += LINE_HALVES)
        UNROLL for (int at = 0; at < LINE_HALVES; at += LANES)
            store(numbers.floats + line + at, load_halves(numbers.halves + line + at));
    store(numbers.floats + rows * numbers.width, splat(0)); /* a last strip reads it, and a subnormal would be slow */
}

/* Each tile that reads a copy fetches a share of what is ahead, because a whole page at once would stall the core. */
INLINE void fetch_share(Numbers numbers, uint32_t lines, uint32_t tile, uint32_t tiles) {
    const uint32_t share = CEIL_DIV(lines, tiles);
    fetch_bytes(*numbers.ahead->places + tile * share * LINE_HALVES, share * LINE);
}

typedef Floats StripSums[TILE_QUERIES][STRIP_VECTORS];

/* For a strip of vectors from `column`: sums[q] += factors[q][i] * row i. */
INLINE void weigh_row(int queries, int vectors, PerRow factors, Numbers numbers, int64_t i, int64_t column,
                      StripSums sums) {
    const int at_once = queries > 3 ? 2 : 1; /* four spare registers: three factors and a vector, or one and two */
    UNROLL for (int first = 0; first < vectors; first += at_once) {
        const int end = MIN(first + at_once, vectors);
        Floats loaded[STRIP_VECTORS];
        UNROLL for (int v = first; v < end; v++)
            loaded[v] = load_numbers(numbers, i * numbers.width + column + v * LANES);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = first; v < end; v++)
            sums[q][v] = fused_in_order(loaded[v], splat(*moved(factors, q, i).first), sums[q][v]);
    }
}

/* out[q] (+)= the same for i from `from` up to `to`. There is at least one such row: if a loop might not run at all,
   GCC passes the sums through the stack. */
INLINE void weigh_strip(int queries, int vectors, int resume, PerRow factors, Numbers numbers, int64_t from, int64_t to,
                        int64_t column, PerRow out) {
    StripSums sums;
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        sums[q][v] = resume ? load(moved(out, q, column + v * LANES).first) : splat(0);
    int64_t i = from, fetched = column * (to - from) >> numbers.ahead->shift;
    if (LANES == 8 && numbers.is_copy && (to - from) % 2 == 0) do { /* a row is short beside the loop's own steps */
        weigh_row(queries, vectors, factors, numbers, i, column, sums);
        weigh_row(queries, vectors, factors, numbers, i + 1, column, sums);
    } while ((i += 2) < to);
    else do {
        UNROLL for (int at = 0; at < vectors * LANES; at += LINE_HALVES)
            if (!numbers.is_copy) __builtin_prefetch(numbers.ahead->places[(uint64_t)i % STREAMS] + fetched + at);
        weigh_row(queries, vectors, factors, numbers, i, column, sums);
        fetched += vectors * LANES >> numbers.ahead->shift;
    } while (++i < to);
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        store(moved(out, q, column + v * LANES).first, sums[q][v]);
}

/* The same for all columns, in the widest strips that fit. The last may read past them, into lanes that go unused. */
INLINE void weigh_rows(int queries, int resume, PerRow factors, Numbers numbers, int64_t from, int64_t to, PerRow out) {
    int64_t column = 0;
    for (; 4 * queries <= TILE_SUMS && column + 3 * LANES < numbers.width; column += 4 * LANES)
        weigh_strip(queries, 4, resume, factors, numbers, from, to, column, out);
    for (; column + LANES < numbers.width; column += 2 * LANES)
        weigh_strip(queries, 2, resume, factors, numbers, from, to, column, out);
    if (column < numbers.width) weigh_strip(queries, 1, resume, factors, numbers, from, to, column, out);
}

/* The positions that a query sees, counted from the segment's start. */
typedef struct { int32_t from, to; } Seen;

/* Of the SUM_LANES scores at `first`, those that are not seen may be anything, and must count for nothing. */
INLINE void mask_scores(float *scores, int32_t first, Seen seen) {
    Ints lanes;
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i;
    UNROLL for (int v = 0; v < SUM_VECTORS; v++) {
        const int32_t at = first + v * LANES;
        const Ints counts = (lanes + at >= seen.from) & (lanes + at < seen.to);
        store(scores + at, (Floats)(((Ints)load(scores + at) & counts) | ((Ints)splat(-INFINITY) & ~counts)));
    }
}

/* Pads the scores out to whole groups of SUM_LANES, and returns the highest. */
INLINE float highest_score(float *scores, Seen seen) {
    const int32_t first = seen.from & -SUM_LANES, end = (seen.to + SUM_LANES - 1) & -SUM_LANES;
    if (first < seen.from) mask_scores(scores, first, seen);
    if (seen.to < end) mask_scores(scores, end - SUM_LANES, seen);
    Floats peaks = splat(-INFINITY);
    for (int64_t i = first; i < end;)
        UNROLL for (int v = 0; v < SUM_VECTORS; v++, i += LANES) peaks = maximum(peaks, load(scores + i));
    return max_lanes(peaks);
}

INLINE void weigh_scores(float *scores, int vectors, float peak, Floats totals[SUM_VECTORS]) {
    Floats weights[MAX_ABREAST];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = load(scores + v * LANES) - peak;
    exponentials(weights, vectors);
    UNROLL for (int v = 0; v < vectors; v++) {
        store(scores + v * LANES, weights[v]);
        totals[v % SUM_VECTORS] += weights[v];
    }
}

/* Turns scores into weights. In two passes, so that one query's long chain of steps overlaps the next one's. */
static void soften(Scores *scores, const Seen *seen, int count, Partial *const partials[]) {
    for (int q = 0; q < count; q++)
        if (seen[q].from < seen[q].to) partials[q]->peak = highest_score(scores[q], seen[q]);
    for (int q = 0; q < count; q++) {
        if (seen[q].from >= seen[q].to) continue;
        const float peak = partials[q]->peak;
        Floats totals[SUM_VECTORS] = {0};
        int64_t i = seen[q].from & -SUM_LANES;
        for (; i + MAX_ABREAST * LANES <= seen[q].to; i += MAX_ABREAST * LANES)
            weigh_scores(scores[q] + i, MAX_ABREAST, peak, totals);
        for (; i < seen[q].to; i += SUM_LANES) weigh_scores(scores[q] + i, SUM_VECTORS, peak, totals);
        partials[q]->total = sum_vectors(totals, SUM_VECTORS);
    }
}

INLINE Half *values_at(const Pages *pages, int64_t position) {
    return page_values(keys_at(pages, position), pages->cache);
}

static void weigh_values_alone(const Pages *pages, int64_t start, Seen seen, float *weights, Partial *partial) {
    for (int32_t page = seen.from & -PAGE_TOKENS; page < seen.to; page += PAGE_TOKENS) {
        const Half *halves = values_at(pages, start + page);
        const Ahead ahead = one_stream(halves);
        const Numbers values = {.halves = halves, .width = pages->cache->value_size, .ahead = &ahead};
        weigh_rows(1, 1, (PerRow){weights + page}, values, MAX(seen.from - page, 0), MIN(seen.to - page, PAGE_TOKENS),
                   (PerRow){partial->values});
    }
}

/* What all the queries of the tile that begins with query `first` see. */
INLINE Seen seen_by_all(const Seen *seen, int first, int tile) {
    return (Seen){seen[first + tile - 1].from, MAX(seen[first + tile - 1].from, seen[first].to)};
}

/* `tiles` tiles of `tile` queries each, which take turns with a page or with one copy of it. */
INLINE void attend_tiles(int tile, int tiles, int is_copy, const Pages *pages, const Query *queries, int64_t start,
                         Partial *const partials[]) {
    const int count = tile * tiles;
    const int64_t size = pages->cache->head_size, value_size = pages->cache->value_size;
    if (count < 1) __builtin_unreachable(); /* or GCC warns that `seen` may be unset */
    Seen seen[BLOCK_QUERIES];
    for (int q = 0; q < count; q++)
        seen[q] = (Seen){MAX(0, queries[q].from - start), MIN(SEGMENT, queries[q].to - start)};
    const int32_t first_page = seen[0].from & -PAGE_TOKENS, end = seen[count - 1].to;
    if (seen[0].from >= end) return;

    const Half *order[MAX_READS];
    Reader reader = list_reads(order, pages, start, first_page, end, queries[count - 1].to, !is_copy);
    _Alignas(64) Scores scores[tile == TILE_QUERIES ? BLOCK_QUERIES : TILE_QUERIES];
    _Alignas(64) float copy[is_copy ? PAGE_TOKENS * MAX(size, value_size) + LANES : 1];
    const PerRow vectors = {queries->vector, sizeof(QueryVector) / sizeof(float)};
    const PerRow weights = {*scores, sizeof(Scores) / sizeof(float)};
    const PerRow sums = {partials[0]->values, count > 1 ? partials[1]->values - partials[0]->values : 0};

    for (int32_t page = first_page; page < end; page += PAGE_TOKENS, reader.page++) {
        const int32_t next = page + PAGE_TOKENS;
        const Ahead ahead = ahead_of(reader, size);
        const Numbers keys = {is_copy, *reader.page, copy, PAGE_TOKENS, &ahead};
        if (is_copy) fill_copy(keys, size);
        for (int t = 0, q = 0; t < tiles; t++, q += tile) {
            if (is_copy) fetch_share(keys, size * PAGE_TOKENS / LINE_HALVES, t, tiles);
            if (seen[q].from < next && page < seen[q + tile - 1].to)
                weigh_rows(tile, 0, moved(vectors, q, 0), keys, 0, size, moved(weights, q, page));
        }
    }
    soften(scores, seen, count, partials);

    /* A tile goes together where all of it looks, and alone at the edges: a weight of 0 would not hide a NaN. */
    for (int q = 0; q < count; q++) {
        const Seen edge = {seen[q].from, MIN(seen[q].to, seen_by_all(seen, q - q % tile, tile).from)};
        if (edge.from < edge.to) weigh_values_alone(pages, start, edge, scores[q], partials[q]);
    }
    for (int32_t page = first_page; page < end; page += PAGE_TOKENS, reader.page++) {
        const Ahead ahead = ahead_of(reader, value_size);
        const Numbers values = {is_copy, *reader.page, copy, value_size, &ahead};
        if (is_copy) fill_copy(values, MIN(end - page, PAGE_TOKENS));
        for (int t = 0, q = 0; t < tiles; t++, q += tile) {
            const Seen common = seen_by_all(seen, q, tile);
            const int32_t from = MAX(common.from - page, 0), to = MIN(common.to - page, PAGE_TOKENS);
            if (is_copy) fetch_share(values, value_size * PAGE_TOKENS / LINE_HALVES, t, tiles);
            if (from < to) weigh_rows(tile, 1, moved(weights, q, page), values, from, to, moved(sums, q, 0));
        }
    }
    for (int q = 0; q < count; q++) {
        const Seen edge = {seen_by_all(seen, q - q % tile, tile).to, seen[q].to};
        if (edge.from < edge.to) weigh_values_alone(pages, start, edge, scores[q], partials[q]);
    }
}

/* Adds to a zeroed partial for each of up to BLOCK_QUERIES queries, whose positions rise, the segment at `start`. The
   queries' vectors are consecutive QueryVectors, and the partials too lie at a constant distance. */
static void attend_tiled(const Pages *pages, const Query *queries, int count, int64_t start,
                         Partial *const partials[]) {
    const int tiles = count / TILE_QUERIES;
    int q = tiles * TILE_QUERIES;
    if (tiles >= COPYING_TILES) attend_tiles(TILE_QUERIES, tiles, 1, pages, queries, start, partials);
    else if (tiles > 0 && LANES == 16) attend_tiles(TILE_QUERIES, tiles, 0, pages, queries, start, partials);
    else q = 0; /* in place, the narrower sets take smaller tiles */
    for (int tile; q < count; q += tile) {
        const int left = count - q;
        if (left == 1) attend_tiles(tile = 1, 1, 0, pages, queries + q, start, partials + q);
        else if (left == 2) attend_tiles(tile = 2, 1, 0, pages, queries + q, start, partials + q);
        else if (left % 4) attend_tiles(tile = 3, 1, 0, pages, queries + q, start, partials + q);
        else attend_tiles(tile = 4, 1, 0, pages, queries + q, start, partials + q);
    }
}
