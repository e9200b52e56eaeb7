/* What the two kinds of attention kernel share: a segment of the context, its queries, and its softmax. */
#pragma once
#include "cache.h"

enum { SEGMENT = 256 };

/* A softmax under way: the highest score, the sum of e^(score - peak), and the values under those weights. */
typedef struct {
    float peak, total;
    _Alignas(sizeof(Floats)) float values[];
} Partial;

typedef struct {
    float *vector;
    int32_t from, to; /* the positions that it sees */
} Query;

/* Where a task reads. */
typedef struct { const Batch *batch; const Cache *cache; int lane; int64_t head; } Pages;

INLINE Half *keys_at(const Pages *pages, int64_t position) {
    return page_keys(pages->batch, pages->cache, pages->lane, pages->head, position);
}
