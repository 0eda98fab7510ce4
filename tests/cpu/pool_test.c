// The pool does each item once, shares the work out, and sleeps when there is none.
#include "base/alloc.h"
#include "base/clock.h"
#include "check.h"
#include "cpu/pool.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#define THREADS 4
#define MAX_ITEMS 500

static void count_items(void *context, int64_t first, int64_t end, int thread) {
    CHECK(first < end && thread >= 0 && thread < THREADS);
    for (int64_t item = first; item < end; item++) ((int *)context)[item]++;
}

static void test_each_item_once(struct pool *pool) {
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        int visits[MAX_ITEMS] = {0};
        int64_t count = random_between(&seed, 0, MAX_ITEMS);
        pool_run(pool, count, random_between(&seed, 1, 9), count_items, visits);
        for (int item = 0; item < MAX_ITEMS; item++) CHECK(visits[item] == (item < count));
        if (round % 7 == 0) pool_rest(pool);
    }
}

// Ends only when every thread holds an item at once.
static void meet(void *context, int64_t first, int64_t end, int thread) {
    atomic_uint *arrived = context;
    CHECK(end == first + 1);
    CHECK(!(atomic_fetch_or(arrived, 1u << thread) & 1u << thread));
    while (atomic_load(arrived) != (1u << THREADS) - 1) sched_yield();
}

static bool stays_idle(void) {
    struct timespec before, after;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &before);
    nanosleep(&(struct timespec){.tv_nsec = 20 * MILLISECOND_NS}, NULL);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &after);
    return (after.tv_sec - before.tv_sec) * SECOND_NS + after.tv_nsec - before.tv_nsec < MILLISECOND_NS;
}

static void test_sleeps_and_wakes(struct pool *pool) {
    for (int round = 0; round < 3; round++) {
        atomic_uint arrived = 0;
        pool_run(pool, THREADS, 1, meet, &arrived);
        for (int tries = 0; !stays_idle(); tries++) CHECK_THAT(tries < 500, "the helpers never sleep");
    }
}

int main(void) {
    struct error error;
    struct pool *pool;
    CHECK_OK(pool_create(THREADS, &pool, &error));
    test_each_item_once(pool);
    test_sleeps_and_wakes(pool);
    pool_destroy(pool);
    pool_destroy(NULL);
    return 0;
}
