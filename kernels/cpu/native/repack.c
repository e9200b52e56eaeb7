/* From the file's rows to the panels that weight_types.h describes. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "regroup.h"

/* Some whole panels of one matrix; the last may lack rows. */
typedef struct {
    const uint8_t *source;
    uint8_t *target; /* zeroed */
    int64_t type, rows, columns;
    int64_t mapped; /* the source is a read-only file mapping */
} Repack;

INLINE void interleave_row(WeightType type, const uint8_t *source, uint8_t *restrict block, int row) {
    uint8_t regrouped[256];
    source = regroup(type, source, regrouped);
    const BlockShape shape = BLOCK_SHAPES[type];
    const int short_end = shape.short_at + shape.short_count * shape.short_size;
    for (int at = 0; at < shape.short_at; at += 4) memcpy(block + PANEL_ROWS * at + row * 4, source + at, 4);
    for (int at = shape.short_at; at < short_end; at += shape.short_size)
        memcpy(block + PANEL_ROWS * at + row * shape.short_size, source + at, shape.short_size);
#pragma GCC unroll 8
    for (int at = short_end; at < shape.bytes; at += 4) {
        uint32_t word;
        memcpy(&word, source + at, 4);
        if ((type == Q5_0 || type == Q5_1) && at == short_end) word = spread_bits(word); /* the fifth bits */
        if (type == Q8_0) word ^= Q8_0_ZERO * 0x01010101u;
        memcpy(block + PANEL_ROWS * at + row * 4, &word, 4);
    }
}

INLINE void interleave(WeightType type, const Repack *job) {
    const int64_t bytes = BLOCK_SHAPES[type].bytes, row_bytes = panel_bytes(type, job->columns) / PANEL_ROWS;
    for (int64_t first = 0; first < job->rows; first += PANEL_ROWS) {
        const uint8_t *source = job->source + first * row_bytes;
        uint8_t *target = job->target + first * row_bytes;
        const int rows = MIN(PANEL_ROWS, job->rows - first);
        for (int64_t at = 0; at < row_bytes; at += bytes) {
            /* The rows are read side by side, in too many streams for the hardware to foresee. */
            for (int line = 0; line < PANEL_ROWS * bytes; line += 64)
                __builtin_prefetch(source + PANEL_ROWS * (row_bytes + at) + line);
            for (int row = 0; row < rows; row++)
                interleave_row(type, source + row * row_bytes + at, target + PANEL_ROWS * at, row);
        }
    }
}

static void advise_source(const Repack *job, int advice) {
    uintptr_t start = (uintptr_t)job->source, page = start & -(uintptr_t)getpagesize();
    size_t bytes = job->rows * (panel_bytes(job->type, job->columns) / PANEL_ROWS);
    if (job->mapped) madvise((void *)page, start - page + bytes, advice);
}

static void repack_task(const void *jobs, int64_t index) {
    const Repack *job = (const Repack *)jobs + index;
#ifdef MADV_POPULATE_READ
    advise_source(job, MADV_POPULATE_READ); /* one call in place of many page faults */
#endif
    switch ((WeightType)job->type) {
#define X(name, ...) case name: interleave(name, job); break;
        WEIGHT_TYPES(X)
#undef X
    }
    advise_source(job, MADV_DONTNEED); /* so that the process never holds the weights twice */
}

void tk_repack(ThreadPool *threads, const Repack *jobs, int64_t count) {
    parallel_for(threads, count, repack_task, jobs);
    /* A fault maps its neighbours too, which brings back the edges of parts that were already released. */
    for (int64_t index = 0; index < count; index++) advise_source(&jobs[index], MADV_DONTNEED);
}
