/* Each thread has a run of neighbouring tasks, so that it streams through memory, and takes from the others' runs
   when its own is empty. A job waits for its tasks, never for a thread, so one that the system has put aside holds
   nobody up, and daemons that share cores slow each other only in proportion. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    SPINS_BEFORE_YIELDING = 400,
    NANOSECONDS_BEFORE_SLEEPING = 3000000, /* outlasts Python's work between two steps */
    STACK_BYTES = 1 << 20,
    OWN_LINE = 128,
    FETCHED_LINE = 64,
    LINES_PER_LOOK = 16,      /* that an idle worker prefetches, before it looks for a job again */
    MOST_FETCHED = 512 << 10, /* bytes, which must stay in the second-level cache */
    SHARES = 3, /* a claim takes at most one of so many parts of a queue, so that the threads end together */
};

typedef struct {
    _Alignas(OWN_LINE) _Atomic uint64_t tasks; /* end << 32 | next */
    /* For the worker to prefetch. A race may pair one span's address with another's length: a prefetch cannot fault. */
    _Atomic uintptr_t upcoming;
    _Atomic int64_t upcoming_bytes;
    ThreadPool *pool;
} Queue;

struct ThreadPool {
    int count;
    pthread_mutex_t callers, sleep;
    pthread_cond_t wake;
    _Alignas(OWN_LINE) atomic_uint job;
    atomic_int sleepers;
    _Atomic uint64_t most; /* tasks in a claim. It is read before the claim, and a stale value does no harm */
    TaskRange *range;
    const void *context;
    _Alignas(OWN_LINE) _Atomic int64_t unfinished;
    Queue queues[];
};

static void wait_a_little(int spins) {
    if (spins >= SPINS_BEFORE_YIELDING) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

typedef struct { int64_t first, count; } Claim;

/* The owner takes from the front and others from the back, which leaves the owner's stream unbroken. */
static Claim claim(ThreadPool *pool, Queue *queue, int owner) {
    uint64_t tasks = atomic_load_explicit(&queue->tasks, memory_order_relaxed);
    for (uint64_t left; (left = (tasks >> 32) - (uint32_t)tasks);) {
        const uint64_t share = (left + SHARES - 1) / SHARES, most = atomic_load(&pool->most);
        const uint64_t count = share < most ? share : most, rest = owner ? tasks + count : tasks - (count << 32);
        if (atomic_compare_exchange_weak(&queue->tasks, &tasks, rest))
            return (Claim){owner ? (uint32_t)tasks : rest >> 32, count};
    }
    return (Claim){0};
}

/* The job is read after a claim: it cannot be replaced until those tasks are counted as finished. */
static void work(ThreadPool *pool, int self) {
    int64_t finished = 0;
    for (int i = 0; i < pool->count; i++) {
        Queue *queue = &pool->queues[(self + i) % pool->count];
        for (Claim own; (own = claim(pool, queue, i == 0)).count; finished += own.count)
            pool->range(pool->context, own.first, own.first + own.count);
    }
    if (finished) atomic_fetch_sub(&pool->unfinished, finished);
}

typedef struct { uintptr_t next; int64_t left; } Prefetch;

static void prefetch_until_job(ThreadPool *pool, unsigned seen, Queue *queue, Prefetch *ahead) {
    const uintptr_t upcoming = atomic_exchange(&queue->upcoming, 0);
    if (upcoming) *ahead = (Prefetch){upcoming, atomic_load(&queue->upcoming_bytes)};
    while (ahead->left > 0 && atomic_load(&pool->job) == seen)
        for (int i = 0; i < LINES_PER_LOOK; i++, ahead->next += FETCHED_LINE, ahead->left -= FETCHED_LINE)
            __builtin_prefetch((const void *)ahead->next);
}

static void await_job(ThreadPool *pool, unsigned seen) {
    int64_t deadline = 0;
    for (int spins = 0; atomic_load(&pool->job) == seen; spins++) {
        wait_a_little(spins);
        if (spins == SPINS_BEFORE_YIELDING) deadline = nanoseconds() + NANOSECONDS_BEFORE_SLEEPING;
        if (deadline && nanoseconds() > deadline) {
            pthread_mutex_lock(&pool->sleep);
            atomic_fetch_add(&pool->sleepers, 1);
            while (atomic_load(&pool->job) == seen) pthread_cond_wait(&pool->wake, &pool->sleep);
            atomic_fetch_sub(&pool->sleepers, 1);
            pthread_mutex_unlock(&pool->sleep);
        }
    }
}

static void *worker(void *argument) {
    Queue *queue = argument;
    ThreadPool *pool = queue->pool;
    Prefetch ahead = {0};
    for (unsigned seen = 0;;) {
        prefetch_until_job(pool, seen, queue, &ahead);
        await_job(pool, seen);
        seen = atomic_load(&pool->job);
        work(pool, (int)(queue - pool->queues));
    }
    return NULL;
}

ThreadPool *tk_threads_start(int count) {
    size_t bytes = sizeof(ThreadPool) + count * sizeof(Queue);
    ThreadPool *pool = aligned_alloc(OWN_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->count = count;
    pthread_mutex_init(&pool->callers, NULL);
    pthread_mutex_init(&pool->sleep, NULL);
    pthread_cond_init(&pool->wake, NULL);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    int failed = 0;
    for (int i = 1; i < count && !failed; i++) {
        pthread_t thread;
        pool->queues[i].pool = pool;
        failed = pthread_create(&thread, &attributes, worker, &pool->queues[i]);
    }
    pthread_attr_destroy(&attributes);
    return failed ? NULL : pool; /* not freed: the threads that did start sleep on it */
}

int thread_count(const ThreadPool *pool) { return pool->count; }

static uint64_t first_task(const ThreadPool *pool, int64_t count, int thread) { return count * thread / pool->count; }

void prefetch_when_idle(ThreadPool *pool, int64_t count, FirstReads *reads, const void *context) {
    for (int i = 1; i < pool->count; i++) {
        const Span span = reads(context, first_task(pool, count, i), first_task(pool, count, i + 1));
        const int64_t bytes = span.bytes < MOST_FETCHED ? span.bytes : MOST_FETCHED;
        atomic_store_explicit(&pool->queues[i].upcoming_bytes, bytes, memory_order_relaxed);
        atomic_store_explicit(&pool->queues[i].upcoming, (uintptr_t)span.first, memory_order_release);
    }
}

void parallel_ranges(ThreadPool *pool, int64_t count, int64_t most, TaskRange *range, const void *context) {
    if (count <= 1 || pool->count == 1) {
        range(context, 0, count);
        return;
    }
    pthread_mutex_lock(&pool->callers);
    atomic_store_explicit(&pool->most, most, memory_order_relaxed);
    pool->range = range;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int i = 0; i < pool->count; i++) {
        const uint64_t first = first_task(pool, count, i), end = first_task(pool, count, i + 1);
        atomic_store_explicit(&pool->queues[i].tasks, end << 32 | first, memory_order_release);
    }
    atomic_fetch_add(&pool->job, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->sleep);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->sleep);
    }
    work(pool, 0);
    for (int spins = 0; atomic_load(&pool->unfinished); spins += spins < SPINS_BEFORE_YIELDING) wait_a_little(spins);
    pthread_mutex_unlock(&pool->callers);
}

typedef struct { Task *task; const void *context; } Tasks;

static void each_task(const void *context, int64_t first, int64_t end) {
    const Tasks *tasks = context;
    for (int64_t index = first; index < end; index++) tasks->task(tasks->context, index);
}

void parallel_for(ThreadPool *pool, int64_t count, Task *task, const void *context) {
    parallel_ranges(pool, count, 1, each_task, &(Tasks){task, context});
}
