/* Attention over a latent cache, whose values are the last elements of its keys.

   A page holds them once, so its layout cannot suit vectors in both products. But many heads share it, so here a
   vector's lanes are queries, and the cache's numbers are broadcast. A lane's sums are the same in any company. */
#pragma once
#include "segment.h"

enum {
    QUERY_VECTORS = 3, /* times LATENT_ROWS sums, they fill the registers */
    LATENT_ROWS = 4,
    LATENT_QUERIES = QUERY_VECTORS * LANES,
    LATENT_CHUNK = 64, /* elements of a page's keys that are held as floats at a time */
};

typedef Floats PerQuery[QUERY_VECTORS];
typedef float LatentChunk[LATENT_CHUNK][PAGE_TOKENS];

/* sums[r] += the sum over i of numbers[r * row_stride + i * stride] * factors[i], in rising i, for LATENT_ROWS r. */
INLINE void weigh_numbers(int vectors, const float *numbers, int64_t row_stride, int64_t stride,
                          const PerQuery *factors, int64_t count, PerQuery *out) {
    PerQuery sums[LATENT_ROWS];
    UNROLL for (int r = 0; r < LATENT_ROWS; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = out[r][v];
    for (int64_t i = 0; i < count; i++, numbers += stride) {
        PerQuery factor;
        UNROLL for (int v = 0; v < vectors; v++) factor[v] = factors[i][v];
        UNROLL for (int r = 0; r < LATENT_ROWS; r++) {
            const Floats number = splat(numbers[r * row_stride]);
            UNROLL for (int v = 0; v < vectors; v++) {
                sums[r][v] = fused(factor[v], number, sums[r][v]);
                keep(sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < LATENT_ROWS; r++) UNROLL for (int v = 0; v < vectors; v++) out[r][v] = sums[r][v];
}

/* Values that are not finite become 0, or they would reach queries that give them a weight of 0. A query that does
   see one has already met it in the key. */
INLINE void read_chunk(int as_values, const Half *halves, int64_t elements, LatentChunk chunk) {
    for (int64_t i = 0; i < elements * PAGE_TOKENS; i += LANES) {
        const Floats x = load_halves(halves + i);
        store((float *)chunk + i, as_values ? (Floats)((Ints)x & (absolute(x) <= LARGEST_HALF)) : x);
    }
}

/* scores[position - start], for at least the positions `from` to `to`. */
INLINE void score_latents(int vectors, const Pages *pages, const PerQuery *queries, int64_t start, int64_t from,
                          int64_t to, PerQuery *scores) {
    const int64_t size = pages->cache->head_size;
    _Alignas(64) LatentChunk chunk;
    for (int64_t page = from - from % PAGE_TOKENS; page < to; page += PAGE_TOKENS) {
        const Half *keys = keys_at(pages, page), *next = keys_at(pages, MIN(page + PAGE_TOKENS, to - 1));
        memset(scores + (page - start), 0, PAGE_TOKENS * sizeof *scores);
        for (int64_t first = 0; first < size; first += LATENT_CHUNK) {
            const int64_t count = MIN(LATENT_CHUNK, size - first);
            const Half *ahead = first + count < size ? keys + (first + count) * PAGE_TOKENS : next;
            read_chunk(0, keys + first * PAGE_TOKENS, count, chunk);
            for (int64_t key = 0; key < MIN(PAGE_TOKENS, to - page); key += LATENT_ROWS) {
                for (int line = 0; line < LATENT_CHUNK * LATENT_ROWS; line += 32)
                    __builtin_prefetch(ahead + key * LATENT_CHUNK + line);
                weigh_numbers(vectors, &chunk[0][key], 1, PAGE_TOKENS, queries + first, count,
                              scores + (page - start) + key);
            }
        }
    }
}

/* Turns one vector of each score into weights, which are 0 outside the positions that each query sees. */
static void soften_lanes(PerQuery *scores, int v, int32_t from, int32_t to, Ints firsts, Ints ends, Floats *peaks,
                         Floats *totals) {
    Floats peak = splat(-INFINITY), total = {0};
    for (int32_t i = from; i < to; i++) {
        const Ints seen = (firsts <= i) & (ends > i);
        peak = maximum(peak, (Floats)(((Ints)scores[i][v] & seen) | ((Ints)splat(-INFINITY) & ~seen)));
    }
    for (int32_t i = from; i < to; i++)
        total += scores[i][v] = (Floats)((Ints)exponential(scores[i][v] - peak) & (firsts <= i) & (ends > i));
    *peaks = peak, *totals = total;
}

INLINE void attend_latent_vectors(int vectors, const Pages *pages, const Query *queries, int count, int64_t start,
                                  Partial *const partials[]) {
    const int64_t size = pages->cache->head_size, value_size = pages->cache->value_size;
    const int64_t from = MAX(start, queries[0].from), to = MIN(start + SEGMENT, queries[count - 1].to);
    PerQuery elements[size], weights[SEGMENT], peaks, totals;
    Ints firsts[QUERY_VECTORS] = {0}, ends[QUERY_VECTORS] = {0};
    for (int q = 0; q < vectors * LANES; q++) {
        const Query *query = &queries[MIN(q, count - 1)];
        firsts[q / LANES][q % LANES] = query->from - start, ends[q / LANES][q % LANES] = query->to - start;
        for (int64_t i = 0; i < size; i++) ((float *)elements[i])[q] = query->vector[i];
    }
    score_latents(vectors, pages, elements, start, from, to, weights);
    for (int v = 0; v < vectors; v++)
        soften_lanes(weights, v, from - start, to - start, firsts[v], ends[v], &peaks[v], &totals[v]);
    for (int q = 0; q < count; q++)
        partials[q]->peak = peaks[q / LANES][q % LANES], partials[q]->total = totals[q / LANES][q % LANES];

    _Alignas(64) LatentChunk chunk = {0};
    for (int64_t first = 0; first < value_size; first += LATENT_CHUNK) {
        const int64_t columns = MIN(LATENT_CHUNK, value_size - first);
        PerQuery sums[LATENT_CHUNK] = {0};
        for (int64_t at = from, end; at < to; at = end) {
            end = MIN(to, at - at % PAGE_TOKENS + PAGE_TOKENS);
            read_chunk(1, keys_at(pages, at) + (size - value_size + first) * PAGE_TOKENS, columns, chunk);
            for (int64_t i = 0; i < columns; i += LATENT_ROWS)
                weigh_numbers(vectors, &chunk[i][at % PAGE_TOKENS], PAGE_TOKENS, 1, weights + (at - start), end - at,
                              sums + i);
        }
        for (int q = 0; q < count; q++)
            for (int64_t i = 0; i < columns; i++) partials[q]->values[first + i] = ((float *)sums[i])[q];
    }
}

/* A partial for each of up to LATENT_QUERIES queries, whose positions rise, over the segment at `start`. */
static void attend_latent(const Pages *pages, const Query *queries, int count, int64_t start,
                          Partial *const partials[]) {
    if (count > 2 * LANES) attend_latent_vectors(3, pages, queries, count, start, partials);
    else if (count > LANES) attend_latent_vectors(2, pages, queries, count, start, partials);
    else attend_latent_vectors(1, pages, queries, count, start, partials);
}
