// A pool whose threads claim tasks one by one. Nobody waits for a thread that has claimed none,
// so a core lent to another process slows a kernel down but does not stall it, as a barrier would.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// A thread spins for long enough to bridge the Python between two kernels, and then sleeps.
#define SPIN_NANOSECONDS 500000

static struct {
    pthread_mutex_t caller, lock;
    pthread_cond_t wake;
    Task task;
    const void *job;
    i64 count, started;
    _Atomic i64 threads, sleepers;
    _Alignas(64) _Atomic i64 unclaimed;
    _Alignas(64) _Atomic i64 finished;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
          .started = 1, .threads = 1};

// Each worker of a host sets its byte of `flags` while it runs a step. See core_lending.py.
static struct {
    const volatile unsigned char *flags;
    i64 workers, own_threads, host_cores;
} lending;

// The threads that the next kernel may use: the host's cores are divided among its busy workers.
i64 thread_count(void) {
    if (!lending.flags) return pool.threads;
    i64 busy = 0;
    for (i64 i = 0; i < lending.workers; i++) busy += lending.flags[i];
    return MIN(pool.started, MAX(lending.own_threads, lending.host_cores / MAX(1, busy)));
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void run_unclaimed(void) {
    i64 left = pool.unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
        pool.task(pool.job, pool.count - left);
        pool.finished++;
        left = pool.unclaimed;
    }
}

static bool has_work(i64 thread) { return pool.unclaimed > 0 && thread < pool.threads; }

static void *serve(void *argument) {
    i64 thread = (intptr_t)argument;
    for (;;) {
        i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
        while (!has_work(thread) && nanoseconds() < deadline) sched_yield();
        if (!has_work(thread)) {
            pthread_mutex_lock(&pool.lock);
            pool.sleepers++;
            while (!has_work(thread)) pthread_cond_wait(&pool.wake, &pool.lock);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.lock);
        }
        run_unclaimed();
    }
    return NULL;
}

void parallel_for(i64 count, Task task, const void *job) {
    i64 threads = thread_count();
    if (count <= 1 || threads == 1) {
        for (i64 index = 0; index < count; index++) task(job, index);
        return;
    }
    pthread_mutex_lock(&pool.caller);
    pool.threads = threads;
    pool.task = task;
    pool.job = job;
    pool.count = count;
    pool.finished = 0;
    pool.unclaimed = count;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    run_unclaimed();
    while (pool.finished < count) sched_yield();
    pthread_mutex_unlock(&pool.caller);
}

typedef struct {
    _Alignas(64) _Atomic i64 next;
    i64 end;
} Run;

typedef struct {
    Task task;
    const void *job;
    Run *runs;
    i64 count;
} Runs;

static void take_runs(const void *argument, i64 own) {
    const Runs *all = argument;
    for (i64 i = 0; i < all->count; i++) {
        Run *run = &all->runs[(own + i) % all->count];
        for (i64 index; (index = run->next++) < run->end;) all->task(all->job, index);
    }
}

void parallel_in_runs(i64 count, Task task, const void *job) {
    i64 threads = MAX(1, MIN(count, thread_count()));
    Run runs[threads];
    for (i64 i = 0; i < threads; i++) {
        atomic_init(&runs[i].next, i * count / threads);
        runs[i].end = (i + 1) * count / threads;
    }
    parallel_for(threads, take_runs, &(Runs){task, job, runs, threads});
}

EXPORT void set_threads(i64 wanted) {
    pthread_mutex_lock(&pool.caller);
    for (pthread_t thread; pool.started < wanted; pool.started++) {
        if (pthread_create(&thread, NULL, serve, (void *)(intptr_t)pool.started)) break;
        pthread_detach(thread);
    }
    pool.threads = MIN(wanted, pool.started);
    lending.flags = NULL;
    pthread_mutex_unlock(&pool.caller);
}

EXPORT void share_cores(const unsigned char *flags, i64 workers, i64 own_threads, i64 host_cores) {
    set_threads(MAX(own_threads, host_cores));
    lending.workers = workers;
    lending.own_threads = own_threads;
    lending.host_cores = host_cores;
    lending.flags = flags;
}

EXPORT i64 usable_threads(void) { return thread_count(); }

static _Atomic i64 scratch_total;

EXPORT i64 scratch_bytes(void) { return scratch_total; }

void *scratch(int slot, i64 bytes) {
    static _Thread_local struct { void *memory; i64 bytes; } slots[SCRATCH_SLOTS];
    if (bytes > slots[slot].bytes) {
        free(slots[slot].memory);
        if (posix_memalign(&slots[slot].memory, 64, bytes)) {
            fprintf(stderr, "splitserve: no memory for %lld bytes of scratch space; "
                            "lower --max-num-batched-tokens\n", (long long)bytes);
            abort();
        }
        scratch_total += bytes - slots[slot].bytes;
        slots[slot].bytes = bytes;
    }
    return slots[slot].memory;
}
