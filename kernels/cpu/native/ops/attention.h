/* Attention over paged keys and values.

   The context is cut into segments at fixed positions. A query takes a softmax of each segment alone, and merges
   them in rising order. That is the same arithmetic whether one task walks all the segments, as in a prefill, or
   several threads share them, as in a decode. */
#pragma once
#include "latent.h"
#include "rowwise.h"

enum {
    TILE_QUERIES = 3,   /* times STRIP_VECTORS sums, they fill the registers */
    STRIP_VECTORS = MIN(4, PAGE_TOKENS / LANES),
    STRIP = STRIP_VECTORS * LANES,
    BLOCK_QUERIES = 48, /* they share a segment while it is in the cache */
};

/* Queries of one lane and one cache head, counted row by row from a first row, `group` to a row. */
typedef struct { int32_t row, first, count; } QueryBlock;

typedef struct {
    const Batch *batch;
    const AttendOp *op;
    const QueryBlock *blocks;
    int64_t block_count, group, partial_bytes;
    /* When threads share a block's segments, `shared` holds [cache heads, blocks, segments, queries] partials. */
    int64_t segments, queries;
    char *shared;
} AttendJob;

/* out[q][0..STRIP) (+)= the sum over i of factors[q][i] * halves[i * stride ..], in rising i. */
INLINE void weigh_strip(int queries, int resume, float *const factors[], int64_t from, int64_t count,
                        const Half *halves, int64_t stride, float *const out[], int64_t column, const Half *ahead) {
    Floats sums[TILE_QUERIES][STRIP_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
        sums[q][v] = resume ? load(out[q] + column + v * LANES) : splat(0);
    for (int64_t i = from; i < from + count; i++, halves += stride, ahead += STRIP) {
        __builtin_prefetch(ahead);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            Floats loaded = load_halves(halves + v * LANES);
            UNROLL for (int q = 0; q < queries; q++) {
                sums[q][v] = fused(loaded, splat(factors[q][i]), sums[q][v]);
                keep(sums[q][v]);
            }
        }
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
        store(out[q] + column + v * LANES, sums[q][v]);
}

/* scores[q][position - start], for the whole pages that hold positions `from` to `to`. */
INLINE void score_keys(int queries, const Pages *pages, float *const vectors[], float *const scores[], int64_t start,
                       int64_t from, int64_t to) {
    const int64_t size = pages->cache->head_size;
    for (int64_t page = from - from % PAGE_TOKENS; page < to; page += PAGE_TOKENS) {
        const Half *ahead = page + PAGE_TOKENS < to ? keys_at(pages, page + PAGE_TOKENS)
                                                    : page_values(keys_at(pages, from), pages->cache);
        for (int key = 0; key < PAGE_TOKENS; key += STRIP)
            weigh_strip(queries, 0, vectors, 0, size, keys_at(pages, page) + key, PAGE_TOKENS, scores,
                        page - start + key, ahead + key * size);
    }
}

/* sums[q] += weights[q][position - start] * values. A last strip may read past its head; those lanes go unused. */
INLINE void weigh_values(int queries, const Pages *pages, float *const weights[], float *const sums[], int64_t start,
                         int64_t from, int64_t to, const Half *afterwards) {
    const int64_t size = pages->cache->value_size;
    for (int64_t end; from < to; from = end) {
        end = MIN(to, from - from % PAGE_TOKENS + PAGE_TOKENS);
        const Half *values = page_values(keys_at(pages, from), pages->cache) + from % PAGE_TOKENS * size;
        const Half *ahead = end < to ? page_values(keys_at(pages, end), pages->cache) : afterwards;
        for (int64_t column = 0; column < size; column += STRIP)
            weigh_strip(queries, 1, weights, from - start, end - from, values + column, size, sums, column,
                        ahead + column * PAGE_TOKENS);
    }
}

/* Turns scores `from` to `to` into weights. What lies around them may be anything, and counts for nothing. */
static void soften(float *scores, int64_t from, int64_t to, Partial *partial) {
    const int64_t first = from - from % SUM_LANES, end = CEIL_DIV(to, SUM_LANES) * SUM_LANES;
    for (int64_t i = first; i < from; i++) scores[i] = -INFINITY;
    for (int64_t i = to; i < end; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-INFINITY), totals[SUM_VECTORS] = {0};
    for (int64_t i = first; i < end; i += LANES) peaks = maximum(peaks, load(scores + i));
    const float peak = max_lanes(peaks);
    for (int64_t i = first; i < end;) UNROLL for (int v = 0; v < SUM_VECTORS; v++, i += LANES) {
        Floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        totals[v] += weights;
    }
    partial->peak = peak;
    partial->total = sum_vectors(totals, SUM_VECTORS);
}

INLINE Partial *partial_at(const AttendJob *job, void *first, int64_t index) {
    return (Partial *)((char *)first + index * job->partial_bytes);
}

/* A partial for each of a few queries, over the segment at `start`. One that sees none of it has a total of 0. */
INLINE void attend_tile(int count, const AttendJob *job, const Pages *pages, const Query *queries, int64_t start,
                        void *partials) {
    _Alignas(64) float space[TILE_QUERIES][SEGMENT];
    float *vectors[TILE_QUERIES], *scores[TILE_QUERIES], *sums[TILE_QUERIES];
    int64_t from[TILE_QUERIES], to[TILE_QUERIES];
    memset(partials, 0, count * job->partial_bytes);
    for (int q = 0; q < count; q++) {
        vectors[q] = queries[q].vector, scores[q] = space[q], sums[q] = partial_at(job, partials, q)->values;
        from[q] = MAX(start, queries[q].from), to[q] = MIN(start + SEGMENT, queries[q].to);
    }
    const int last = count - 1; /* positions rise with q */
    if (from[0] >= to[last]) return;
    score_keys(count, pages, vectors, scores, start, from[0], to[last]);
    for (int q = 0; q < count; q++)
        if (from[q] < to[q]) soften(scores[q], from[q] - start, to[q] - start, partial_at(job, partials, q));

    /* Together where all of them look, and alone at the edges: a weight of 0 would not hide a NaN. */
    const Half *afterwards = keys_at(pages, MIN(start + SEGMENT, queries[last].to - 1));
    const int64_t common_from = from[last], common_to = MAX(common_from, to[0]);
    for (int q = 0; q < count; q++)
        weigh_values(1, pages, scores + q, sums + q, start, from[q], MIN(to[q], common_from), afterwards);
    weigh_values(count, pages, scores, sums, start, common_from, common_to, afterwards);
    for (int q = 0; q < count; q++) weigh_values(1, pages, scores + q, sums + q, start, common_to, to[q], afterwards);
}

static void attend_segment(const AttendJob *job, const Pages *pages, const Query *queries, int count, int64_t start,
                           void *partials) {
    if (pages->cache->latent) {
        Partial *each[LATENT_QUERIES];
        memset(partials, 0, count * job->partial_bytes);
        for (int q = 0; q < count; q++) each[q] = partial_at(job, partials, q);
        attend_latent(pages, queries, count, start, each);
        return;
    }
    for (int q = 0, tile; q < count; q += tile) {
        tile = count - q == 4 ? 2 : MIN(TILE_QUERIES, count - q); /* one query alone cannot fill the pipelines */
        if (tile == 3) attend_tile(3, job, pages, queries + q, start, partial_at(job, partials, q));
        else if (tile == 2) attend_tile(2, job, pages, queries + q, start, partial_at(job, partials, q));
        else attend_tile(1, job, pages, queries + q, start, partial_at(job, partials, q));
    }
}

static void merge(Partial *whole, const Partial *part, int64_t size) {
    if (part->total == 0) return;
    const float peak = MAX(whole->peak, part->peak);
    const Floats factors = exponential((Floats){whole->peak, part->peak} - peak);
    whole->peak = peak;
    whole->total = whole->total * factors[0] + part->total * factors[1];
    for (int64_t i = 0; i < size; i += LANES)
        store(whole->values + i,
              fused(load(whole->values + i), splat(factors[0]), load(part->values + i) * factors[1]));
}

INLINE int64_t query_row(const AttendJob *job, const QueryBlock *block, int q) {
    return block->row + (block->first + q) / job->group;
}

INLINE int64_t query_head(const AttendJob *job, const QueryBlock *block, int64_t cache_head, int q) {
    return cache_head * job->group + (block->first + q) % job->group;
}

/* What query q of the block sees. */
INLINE Query query_range(const AttendJob *job, const QueryBlock *block, int q) {
    const AttendOp *op = job->op;
    const int64_t row = query_row(job, block, q), next = job->batch->rows[op->q.set][row].position + 1;
    const int64_t later = op->lookahead ? extras_of(job->batch, op->q.set, row).later_rows : 0;
    return (Query){.from = op->cache.window ? MAX(0, next - op->cache.window) : 0,
                   .to = next + MIN(later, op->lookahead)};
}

INLINE int64_t first_segment(const AttendJob *job, const QueryBlock *block) {
    return query_range(job, block, 0).from / SEGMENT;
}

INLINE int64_t segment_count(const AttendJob *job, const QueryBlock *block) {
    return CEIL_DIV(query_range(job, block, block->count - 1).to, SEGMENT) - first_segment(job, block);
}

/* `vectors` has room for the block's queries. */
static Pages prepare_queries(const AttendJob *job, const QueryBlock *block, int64_t head, Query *queries,
                             float *vectors) {
    const AttendOp *op = job->op;
    const int64_t size = op->cache.head_size;
    for (int q = 0; q < block->count; q++, vectors += size) {
        const int64_t row = query_row(job, block, q);
        const float *raw = (float *)row_of(job->batch, op->q, row) + query_head(job, block, head, q) * size;
        rotate(job->batch, &op->rope, row, raw, vectors, size);
        scale_floats(vectors, vectors, size, op->scale);
        queries[q] = query_range(job, block, q);
        queries[q].vector = vectors;
    }
    return (Pages){job->batch, &op->cache, job->batch->rows[op->q.set][block->row].lane, head};
}

/* A unit is one block under one cache head. With `shared` partials, all that is left is to merge them. */
static void attend_unit(const void *context, int64_t unit) {
    const AttendJob *job = context;
    const AttendOp *op = job->op;
    const QueryBlock *block = &job->blocks[unit % job->block_count];
    const int64_t size = op->cache.value_size, head = unit / job->block_count;
    Floats wholes[block->count * job->partial_bytes / sizeof(Floats)], own[sizeof wholes / sizeof(Floats)];
    memset(wholes, 0, sizeof wholes);
    for (int q = 0; q < block->count; q++) {
        partial_at(job, wholes, q)->peak = op->sinks ? op->sinks[query_head(job, block, head, q)] : -INFINITY;
        partial_at(job, wholes, q)->total = op->sinks ? 1 : 0;
    }

    Query queries[BLOCK_QUERIES];
    float vectors[block->count * op->cache.head_size];
    const Pages pages = job->shared ? (Pages){0} : prepare_queries(job, block, head, queries, vectors);
    for (int64_t segment = 0, count = segment_count(job, block); segment < count; segment++) {
        void *parts = own;
        if (job->shared) parts = partial_at(job, job->shared, (unit * job->segments + segment) * job->queries);
        else attend_segment(job, &pages, queries, block->count, (first_segment(job, block) + segment) * SEGMENT, own);
        for (int q = 0; q < block->count; q++) merge(partial_at(job, wholes, q), partial_at(job, parts, q), size);
    }

    for (int q = 0; q < block->count; q++) {
        const Partial *whole = partial_at(job, wholes, q);
        float *out = row_of(job->batch, op->out, query_row(job, block, q));
        scale_floats(out + query_head(job, block, head, q) * size, whole->values, size, 1 / whole->total);
    }
}

static void attend_shared_segment(const void *context, int64_t task) {
    const AttendJob *job = context;
    const int64_t unit = task / job->segments, segment = task % job->segments;
    const QueryBlock *block = &job->blocks[unit % job->block_count];
    if (segment >= segment_count(job, block)) return;
    Query queries[BLOCK_QUERIES];
    float vectors[block->count * job->op->cache.head_size];
    const Pages pages = prepare_queries(job, block, unit / job->block_count, queries, vectors);
    attend_segment(job, &pages, queries, block->count, (first_segment(job, block) + segment) * SEGMENT,
                   partial_at(job, job->shared, task * job->queries));
}

static void run_attend(const Batch *batch, const AttendOp *op) {
    const Row *rows = batch->rows[op->q.set];
    const int64_t count = row_count(batch, op->q), size = op->cache.value_size;
    const int64_t most = op->cache.latent ? LATENT_QUERIES : BLOCK_QUERIES;
    QueryBlock *blocks = row_of(batch, op->blocks, 0);
    AttendJob job = {batch, op, blocks, .group = op->out.width / size / op->cache.heads,
                     .partial_bytes = sizeof(Partial) + CEIL_DIV(size, STRIP) * STRIP * sizeof(float)};
    for (int64_t row = 0, end; row < count; row = end) {
        for (end = row + 1; end < count && rows[end].lane == rows[row].lane;) end++;
        for (int64_t first = 0, queries = (end - row) * job.group; first < queries; first += most) {
            QueryBlock *block = &blocks[job.block_count++];
            *block = (QueryBlock){row, first, MIN(most, queries - first)};
            job.queries = MAX(job.queries, block->count);
            job.segments = MAX(job.segments, segment_count(&job, block));
        }
    }
    const int64_t units = job.block_count * op->cache.heads, threads = thread_count(batch->threads);
    const int too_few_to_balance = threads > 1 && units < TASKS_PER_THREAD * threads && job.segments > 1;
    if (too_few_to_balance && units * job.segments * job.queries * job.partial_bytes <= batch->scratch_bytes) {
        job.shared = batch->scratch;
        parallel_for(batch->threads, units * job.segments, attend_shared_segment, &job);
    }
    parallel_for(batch->threads, units, attend_unit, &job);
}
