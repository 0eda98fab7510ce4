// A pool of threads that help the calling thread through one range of items at a time. Each has a share, and
// takes from the others when it is done, so a helper that is asleep or has lost its core holds nobody up.
// Helpers wait for more by spinning briefly, yielding their core, and then sleep.
#pragma once

#include "base/status.h"

#include <stdint.h>

struct pool;

// Does items [first, end). `thread` is 0 for the caller, and below the thread count.
typedef void pool_task(void *context, int64_t first, int64_t end, int thread);

// `thread_count` includes the caller.
MUST_CHECK status pool_create(int thread_count, struct pool **pool, struct error *error);

// Accepts NULL.
void pool_destroy(struct pool *pool);

// Returns when all `count` items are done. `grain` is the fewest items worth handing to a thread.
void pool_run(struct pool *pool, int64_t count, int64_t grain, pool_task *task, void *context);

// Sends spinning helpers to sleep now, because other threads need the cores.
void pool_rest(struct pool *pool);
