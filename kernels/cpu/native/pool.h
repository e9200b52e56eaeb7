/* Persistent worker threads. */
#pragma once
#include <stdint.h>

enum { TASKS_PER_THREAD = 8 }; /* with fewer, threads end a job at visibly different times */

typedef struct ThreadPool ThreadPool;
typedef void Task(const void *context, int64_t index);
typedef void TaskRange(const void *context, int64_t first, int64_t end);

/* `count` includes the caller's thread. NULL if the system refuses them. */
ThreadPool *tk_threads_start(int count);

int thread_count(const ThreadPool *pool);

/* Runs task(context, 0) to task(context, count - 1), on any threads, and returns when all have ended. */
void parallel_for(ThreadPool *pool, int64_t count, Task *task, const void *context);

/* The same for tasks that are quicker in a row. Threads that share a job take about `most` of them at a time, and fewer
   towards its end. A call may get any number. */
void parallel_ranges(ThreadPool *pool, int64_t count, int64_t most, TaskRange *range, const void *context);

typedef struct { const uint8_t *first; int64_t bytes; } Span;

/* The memory that a thread reads first, if it is given the tasks from `first` up to `end`. */
typedef Span FirstReads(const void *context, int64_t first, int64_t end);

/* Announces the `count` tasks of some later job. When a worker next runs out of tasks, it prefetches its first
   reads in that job, for as long as it would otherwise wait. `reads` is called at once, on this thread. */
void prefetch_when_idle(ThreadPool *pool, int64_t count, FirstReads *reads, const void *context);
