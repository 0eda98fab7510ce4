// What an op runs with: kernels, threads and scratch memory. The scratch has a fixed size, whatever the
// shapes, and holds nothing from one op to the next. Pages that no op touches cost nothing.
#pragma once

#include "base/alloc.h"
#include "cpu/kernels.h"
#include "cpu/pool.h"

#define SHARED_SCRATCH_BYTES (6 * MIB)
#define THREAD_STAGING_BYTES (4 * MIB)

struct thread_scratch {
    _Alignas(64) uint8_t product[PRODUCT_SCRATCH_BYTES]; // lent to the kernels
    uint8_t staging[THREAD_STAGING_BYTES];
};

struct workspace {
    const struct kernels *kernels;
    struct pool *pool;
    int thread_count;
    void *shared; // SHARED_SCRATCH_BYTES, aligned to 64
    struct thread_scratch *threads;
};
