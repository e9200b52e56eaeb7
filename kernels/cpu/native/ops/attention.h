/* Attention over paged keys and values.

   The context is cut into segments at fixed positions. A query takes a softmax of each segment alone, and merges
   them in rising order. That is the same arithmetic whether one task walks all the segments, as in a prefill, or
   several threads share them, as in a decode. */
#pragma once
#include "latent.h"
#include "rowwise.h"
#include "tiled.h"

/* Queries of one lane and one cache head, counted row by row from a first row, `group` to a row. */
typedef struct { int32_t row, first, count; } QueryBlock;

typedef struct {
    const Batch *batch;
    const AttendOp *op;
    const QueryBlock *blocks;
    int64_t block_count, partial_bytes;
    int32_t group;
    /* When threads share a block's segments, `shared` holds [cache heads, blocks, segments, queries] partials. */
    int64_t segments, queries;
    char *shared;
} AttendJob;

INLINE Partial *partial_at(const AttendJob *job, void *first, int64_t index) {
    return (Partial *)((char *)first + index * job->partial_bytes);
}

/* A partial for each query, over the segment at `start`. One that sees none of it has a total of 0. */
static void attend_segment(const AttendJob *job, const Pages *pages, const Query *queries, int count, int64_t start,
                           void *partials) {
    Partial *each[count];
    memset(partials, 0, count * job->partial_bytes);
    for (int q = 0; q < count; q++) each[q] = partial_at(job, partials, q);
    (pages->cache->latent ? attend_latent : attend_tiled)(pages, queries, count, start, each);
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

/* Query q's own part of its row of `value`, which has heads of `size`. */
INLINE float *query_floats(const AttendJob *job, const QueryBlock *block, int64_t cache_head, int q, Value value,
                           int64_t size) {
    return (float *)row_of(job->batch, value, query_row(job, block, q)) + query_head(job, block, cache_head, q) * size;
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
                             QueryVector *vectors) {
    const AttendOp *op = job->op;
    const int64_t size = op->cache.head_size;
    const float *raw[BLOCK_QUERIES];
    for (int q = 0; q < block->count; q++) fetch_head(raw[q] = query_floats(job, block, head, q, op->q, size), size);
    for (int q = 0; q < block->count; q++) {
        const int64_t row = query_row(job, block, q);
        scale_floats(vectors[q], rotated(job->batch, &op->rope, row, raw[q], vectors[q], size), size, op->scale);
        queries[q] = query_range(job, block, q);
        queries[q].vector = vectors[q];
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
        claim_bytes(query_floats(job, block, head, q, op->out, size), size * sizeof(float));
    }

    Query queries[BLOCK_QUERIES];
    _Alignas(LINE) QueryVector vectors[block->count];
    const Pages pages = job->shared ? (Pages){0} : prepare_queries(job, block, head, queries, vectors);
    for (int64_t segment = 0, count = segment_count(job, block); segment < count; segment++) {
        void *parts = own;
        if (job->shared) parts = partial_at(job, job->shared, (unit * job->segments + segment) * job->queries);
        else attend_segment(job, &pages, queries, block->count, (first_segment(job, block) + segment) * SEGMENT, own);
        for (int q = 0; q < block->count; q++) merge(partial_at(job, wholes, q), partial_at(job, parts, q), size);
    }

    for (int q = 0; q < block->count; q++) {
        const Partial *whole = partial_at(job, wholes, q);
        scale_floats(query_floats(job, block, head, q, op->out, size), whole->values, size, 1 / whole->total);
    }
}

static void attend_shared_segment(const void *context, int64_t task) {
    const AttendJob *job = context;
    const int64_t unit = task / job->segments, segment = task % job->segments;
    const QueryBlock *block = &job->blocks[unit % job->block_count];
    if (segment >= segment_count(job, block)) return;
    Query queries[BLOCK_QUERIES];
    _Alignas(LINE) QueryVector vectors[block->count];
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
                     .partial_bytes = sizeof(Partial) + CEIL_DIV(size, LANES) * sizeof(Floats)};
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
