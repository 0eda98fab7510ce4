#include "cpu/pool.h"

#include "base/alloc.h"
#include "base/clock.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

// Long enough to bridge the gaps between the graphs of one token.
#define SPIN_NS (300 * MICROSECOND_NS)
#define SPINS_PER_YIELD 128

struct helper {
    struct pool *pool;
    pthread_t thread;
    int index;
};

struct pool {
    // A thread that lowers `unclaimed` owns those items of the current range, which cannot end before it
    // lowers `unfinished`. Only between the two may it read the plain fields below.
    _Atomic int64_t unclaimed;
    _Atomic int64_t unfinished;
    _Atomic int64_t grain;
    int64_t count;
    pool_task *task;
    void *context;

    atomic_bool resting;
    atomic_int sleeper_count;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    uint64_t wake_count; // under the mutex
    bool stopping;       // likewise

    int thread_count;
    int started_count;
    struct helper helpers[];
};

// Returns true when it has yielded the core.
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (++*spins % SPINS_PER_YIELD) return false;
    sched_yield();
    return true;
}

// Long ranges first, for long streams through memory; short ones last, so that the threads end together.
static void work(struct pool *pool, int thread) {
    int64_t left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        int64_t grain = atomic_load(&pool->grain);
        int64_t share = left / (2 * grain * pool->thread_count);
        int64_t taken = MIN(MAX(share, 1) * grain, left);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - taken)) continue;
        int64_t first = pool->count - left;
        pool->task(pool->context, first, first + taken, thread);
        atomic_fetch_sub(&pool->unfinished, taken);
        left = atomic_load(&pool->unclaimed);
    }
}

static bool spin_for_work(struct pool *pool) {
    int64_t deadline_ns = 0;
    for (unsigned spins = 0; atomic_load(&pool->unclaimed) == 0;) {
        if (atomic_load(&pool->resting)) return false;
        if (!spin(&spins)) continue;
        int64_t now_ns = clock_now_ns();
        if (!deadline_ns) deadline_ns = now_ns + SPIN_NS;
        if (now_ns > deadline_ns) return false;
    }
    return true;
}

// Returns false when the pool is being destroyed.
static bool sleep_for_work(struct pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    uint64_t wake_count = pool->wake_count;
    atomic_fetch_add(&pool->sleeper_count, 1);
    while (!pool->stopping && pool->wake_count == wake_count && atomic_load(&pool->unclaimed) == 0) {
        pthread_cond_wait(&pool->wake, &pool->mutex);
    }
    if (pool->wake_count == wake_count) atomic_fetch_sub(&pool->sleeper_count, 1);
    bool stopping = pool->stopping;
    pthread_mutex_unlock(&pool->mutex);
    return !stopping;
}

static void wake_sleepers(struct pool *pool, bool stopping) {
    pthread_mutex_lock(&pool->mutex);
    pool->stopping = stopping;
    pool->wake_count++;
    atomic_store(&pool->sleeper_count, 0);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
}

static void *helper_main(void *argument) {
    struct helper *helper = argument;
    while (spin_for_work(helper->pool) || sleep_for_work(helper->pool)) work(helper->pool, helper->index);
    return NULL;
}

status pool_create(int thread_count, struct pool **created, struct error *error) {
    struct pool *pool = alloc_zeroed(1, sizeof *pool + (thread_count - 1) * sizeof *pool->helpers);
    pool->thread_count = thread_count;
    atomic_init(&pool->resting, true);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);

    // Signals are for the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    while (!failure && pool->started_count < thread_count - 1) {
        struct helper *helper = &pool->helpers[pool->started_count];
        *helper = (struct helper){.pool = pool, .index = pool->started_count + 1};
        failure = pthread_create(&helper->thread, NULL, helper_main, helper);
        if (!failure) pool->started_count++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        pool_destroy(pool);
        return FAIL(error, STATUS_SYSTEM, "cannot start %d threads: %s", thread_count, strerror(failure));
    }
    *created = pool;
    return STATUS_OK;
}

void pool_destroy(struct pool *pool) {
    if (!pool) return;
    pool_rest(pool);
    wake_sleepers(pool, true);
    for (int i = 0; i < pool->started_count; i++) pthread_join(pool->helpers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

void pool_run(struct pool *pool, int64_t count, int64_t grain, pool_task *task, void *context) {
    if (count <= grain || pool->thread_count == 1) {
        if (count > 0) task(context, 0, count, 0);
        return;
    }
    pool->count = count;
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleeper_count) > 0) wake_sleepers(pool, false);
    work(pool, 0);
    for (unsigned spins = 0; atomic_load(&pool->unfinished) > 0;) spin(&spins);
}

void pool_rest(struct pool *pool) {
    atomic_store(&pool->resting, true);
}
