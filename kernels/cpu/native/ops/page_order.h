/* The order in which attention reads a segment's pages, and what it prefetches meanwhile. */
#pragma once
#include "segment.h"

enum { MAX_READS = 2 * SEGMENT / PAGE_TOKENS + STREAMS };

/* A place in a list of pages' keys or values, in the order of reading. If `spread`, several are fetched at once. */
typedef struct { const Half *const *page; int spread; } Reader;

/* Lists the segment's keys, then its values, and then the next segment's first keys. `first_page` and `end` are
   positions counted from the segment's `start`, and the context has `length` tokens. The pages lie far apart, and their
   addresses are translated sooner together than one by one. */
INLINE Reader list_reads(const Half *order[MAX_READS], const Pages *pages, int64_t start, int32_t first_page,
                         int32_t end, int64_t length, int may_spread) {
    const int count = CEIL_DIV(end - first_page, PAGE_TOKENS);
    for (int i = 0; i < count; i++) {
        Half *keys = keys_at(pages, start + first_page + i * PAGE_TOKENS);
        __builtin_prefetch(order[i] = keys);
        __builtin_prefetch(order[count + i] = page_values(keys, pages->cache));
    }
    const int spread = may_spread && count > STREAMS; /* a short run would end before the streams were under way */
    for (int i = 0; i < (spread ? STREAMS : 1); i++)
        order[2 * count + i] = keys_at(pages, MIN(start + SEGMENT + i * PAGE_TOKENS, length - 1));
    return (Reader){order, spread};
}

/* What to fetch while a page is read: from each place in turn, a line for every 1 << `shift` lines that are read. */
typedef struct { const Half *places[STREAMS]; int shift; } Ahead;

INLINE Ahead one_stream(const Half *next) {
    Ahead ahead = {.shift = 0};
    UNROLL for (int i = 0; i < STREAMS; i++) ahead.places[i] = next;
    return ahead;
}

/* The next page, or a part of each of the next STREAMS: the first of the farthest, and so on to the last of the
   nearest. So each page arrives from front to back while those before it are read. `size` is that of a head. */
INLINE Ahead ahead_of(Reader reader, int64_t size) {
    if (!reader.spread) return one_stream(reader.page[1]);
    Ahead ahead = {.shift = __builtin_ctz(STREAMS)};
    UNROLL for (int i = 0; i < STREAMS; i++)
        ahead.places[i] = reader.page[STREAMS - i] + i * (size * PAGE_TOKENS / STREAMS);
    return ahead;
}
