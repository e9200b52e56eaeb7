/* Rope, and keys and values on their way into pages. */
#pragma once
#include "vector.h"

typedef uint16_t Half;

/* One head's keys in the page that holds `position`: [head_size, PAGE_TOKENS], so that a lane is a key. */
INLINE Half *page_keys(const Batch *batch, const Cache *cache, int lane, int64_t head, int64_t position) {
    const int64_t page = batch->tables[batch->lanes[lane].pages[cache->pool] + position / PAGE_TOKENS];
    char *unit = batch->pools[cache->pool] + page * batch->unit_strides[cache->pool];
    const int64_t stored = cache->head_size + (cache->latent ? 0 : cache->value_size);
    return (Half *)(unit + cache->offset) + head * PAGE_TOKENS * stored;
}

/* The values that follow them: [PAGE_TOKENS, value_size]. */
INLINE Half *page_values(Half *keys, const Cache *cache) { return keys + PAGE_TOKENS * cache->head_size; }

/* A task reads one head from each of many rows, which lie far apart and which other cores may have written. It fetches
   them all first, so that the waits overlap. */
INLINE void fetch_head(const float *head, int64_t size) { fetch_bytes(head, size * sizeof(float)); }

/* Returns `out`, or x itself where there is no rope. */
INLINE const float *rotated(const Batch *batch, const Rope *rope, int64_t row, const float *x, float *restrict out,
                            int64_t size) {
    const int64_t pairs = rope->turns.width / 2;
    if (!pairs) return x;
    if (2 * pairs < size) memcpy(out + 2 * pairs, x + 2 * pairs, (size - 2 * pairs) * sizeof(float));
    const float *cosines = row_of(batch, rope->turns, row), *sines = cosines + pairs;
    if (rope->interleaved)
        for (int64_t i = 0; i < pairs; i++) {
            out[2 * i] = x[2 * i] * cosines[i] + x[2 * i + 1] * -sines[i];
            out[2 * i + 1] = x[2 * i + 1] * cosines[i] + x[2 * i] * sines[i];
        }
    else
        for (int64_t i = 0; i < pairs; i++) {
            out[i] = x[i] * cosines[i] - x[pairs + i] * sines[i];
            out[pairs + i] = x[pairs + i] * cosines[i] + x[i] * sines[i];
        }
    return out;
}

static void round_to_halves(const float *x, Half out[MAX_LATENT_SIZE], int64_t size) {
    for (int64_t i = 0; i < size; i += LANES)
        store_halves(out + i, clamp(load_some(x + i, size - i), -LARGEST_HALF, LARGEST_HALF));
}

typedef struct { const Batch *batch; const StoreOp *op; } StoreJob;

/* One head of a page's worth of rows, so that threads seldom write the same line of keys. */
static void store_task(const void *context, int64_t task) {
    const Batch *batch = ((const StoreJob *)context)->batch;
    const StoreOp *op = ((const StoreJob *)context)->op;
    const int64_t size = op->cache.head_size, value_size = op->cache.value_size, head = task % op->cache.heads;
    const int64_t first = task / op->cache.heads * PAGE_TOKENS, end = MIN(first + PAGE_TOKENS, row_count(batch, op->k));
    for (int64_t row = first; row < end; row++) {
        fetch_head((float *)row_of(batch, op->k, row) + head * size, size);
        if (!op->cache.latent) fetch_head((float *)row_of(batch, op->v, row) + head * value_size, value_size);
    }
    for (int64_t row = first; row < end; row++) {
        const Row *at = &batch->rows[ALL_ROWS][row];
        const int slot = at->position % PAGE_TOKENS;
        Half *keys = page_keys(batch, &op->cache, at->lane, head, at->position), halves[MAX_LATENT_SIZE];
        float space[MAX_LATENT_SIZE];
        const float *raw = (float *)row_of(batch, op->k, row) + head * size;
        round_to_halves(rotated(batch, &op->rope, row, raw, space, size), halves, size);
        for (int64_t i = 0; i < size; i++) keys[i * PAGE_TOKENS + slot] = halves[i];
        if (op->cache.latent) continue;
        round_to_halves((float *)row_of(batch, op->v, row) + head * value_size, halves, value_size);
        memcpy(page_values(keys, &op->cache) + slot * value_size, halves, value_size * sizeof(Half));
    }
}

static void run_store(const Batch *batch, const StoreOp *op) {
    const int64_t tasks = CEIL_DIV(row_count(batch, op->k), PAGE_TOKENS) * op->cache.heads;
    parallel_for(batch->threads, tasks, store_task, &(StoreJob){batch, op});
}
