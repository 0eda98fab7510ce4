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

// A thread's share of the items, which others take from when they have finished their own.
struct member {
    _Alignas(128) _Atomic int64_t unclaimed;
    int64_t end;
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    // A thread that lowers a share's `unclaimed` owns those items of the current round, which cannot end
    // before it lowers `unfinished`. Only between the two may it read the round's plain fields.
    atomic_uint round;
    atomic_bool resting;
    _Atomic int64_t grain;
    pool_task *task;
    void *context;
    int thread_count;
    _Alignas(128) _Atomic int64_t unfinished;

    _Alignas(128) atomic_bool has_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    bool stopping; // under the mutex
    int started_count;
    struct member members[];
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

// A thread's own ranges follow each other, which keeps its streams through memory going. They get shorter, so
// that the threads end together.
static void work(struct pool *pool, int thread) {
    int64_t done = 0;
    for (int i = 0; i < pool->thread_count; i++) {
        struct member *share = &pool->members[(thread + i) % pool->thread_count];
        for (int64_t left = atomic_load(&share->unclaimed); left > 0;) {
            int64_t grain = atomic_load_explicit(&pool->grain, memory_order_relaxed);
            int64_t taken = MIN(MAX(left / 3, grain), left);
            if (!atomic_compare_exchange_weak(&share->unclaimed, &left, left - taken)) continue;
            pool->task(pool->context, share->end - left, share->end - left + taken, thread);
            done += taken;
            left = atomic_load(&share->unclaimed);
        }
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static bool spin_past(struct pool *pool, unsigned round) {
    int64_t deadline_ns = 0;
    for (unsigned spins = 0; atomic_load(&pool->round) == round;) {
        if (atomic_load(&pool->resting)) return false;
        if (!spin(&spins)) continue;
        int64_t now_ns = clock_now_ns();
        if (!deadline_ns) deadline_ns = now_ns + SPIN_NS;
        if (now_ns > deadline_ns) return false;
    }
    return true;
}

// Returns false when the pool is being destroyed.
static bool sleep_past(struct pool *pool, unsigned round) {
    pthread_mutex_lock(&pool->mutex);
    for (;;) {
        atomic_store(&pool->has_sleepers, true);
        if (pool->stopping || atomic_load(&pool->round) != round) break;
        pthread_cond_wait(&pool->wake, &pool->mutex);
    }
    bool stopping = pool->stopping;
    pthread_mutex_unlock(&pool->mutex);
    return !stopping;
}

static void wake_sleepers(struct pool *pool, bool stopping) {
    pthread_mutex_lock(&pool->mutex);
    pool->stopping = stopping;
    atomic_store(&pool->has_sleepers, false);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
}

static void *helper_main(void *argument) {
    struct member *member = argument;
    struct pool *pool = member->pool;
    for (unsigned round = 0; spin_past(pool, round) || sleep_past(pool, round);) {
        round = atomic_load(&pool->round);
        work(pool, (int)(member - pool->members));
    }
    return NULL;
}

status pool_create(int thread_count, struct pool **created, struct error *error) {
    size_t size = sizeof(struct pool) + thread_count * sizeof(struct member);
    struct pool *pool = aligned_alloc(_Alignof(struct pool), size);
    if (!pool) return FAIL(error, STATUS_NO_MEMORY, "no memory for a pool of %d threads", thread_count);
    memset(pool, 0, size);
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
        struct member *helper = &pool->members[pool->started_count + 1];
        helper->pool = pool;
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
    for (int i = 1; i <= pool->started_count; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}

void pool_run(struct pool *pool, int64_t count, int64_t grain, pool_task *task, void *context) {
    if (count <= grain || pool->thread_count == 1) {
        if (count > 0) task(context, 0, count, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
    int64_t shares = MIN(pool->thread_count, (count + grain - 1) / grain);
    for (int64_t i = 0; i < shares; i++) {
        struct member *share = &pool->members[i];
        share->end = count * (i + 1) / shares;
        atomic_store_explicit(&share->unclaimed, share->end - count * i / shares, memory_order_release);
    }
    atomic_fetch_add(&pool->round, 1);
    if (atomic_load(&pool->has_sleepers)) wake_sleepers(pool, false);
    work(pool, 0);
    for (unsigned spins = 0; atomic_load(&pool->unfinished) > 0;) spin(&spins);
}

void pool_rest(struct pool *pool) {
    atomic_store(&pool->resting, true);
}
