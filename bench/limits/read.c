#include "read.h"

#include "team.h"

#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    BUFFER_BYTES = 1 << 30,
    HUGE_PAGE_BYTES = 2 << 20,
    MAX_STREAMS = 8,
    MAX_PREFETCH_BYTES = 2048,
    TRIALS = 3
};

typedef uint64_t half_line __attribute__((vector_size(32)));
typedef struct {
    half_line low, high;
} line;

typedef struct {
    line *buffer;
    size_t thread_lines;
    int streams;
    int prefetch_bytes;
} read_plan;

static void fill(const void *context, int thread) {
    const read_plan *plan = context;
    memset(plan->buffer + thread * plan->thread_lines, 1, plan->thread_lines * sizeof(line));
}

static inline __attribute__((always_inline)) void read_streams(const void *context, int thread) {
    const read_plan *plan = context;
    const line *start = plan->buffer + thread * plan->thread_lines;
    size_t stream_lines = plan->thread_lines / plan->streams;
    size_t ahead_lines = plan->prefetch_bytes / sizeof(line);
    half_line sum = {0};
    for (size_t position = 0; position < stream_lines; position++) {
        for (int stream = 0; stream < plan->streams; stream++) {
            const line *current = start + stream * stream_lines + position;
            if (ahead_lines) __builtin_prefetch(current + ahead_lines);
            sum += current->low ^ current->high;
        }
    }
    __asm__ volatile("" : : "r"(sum[0] + sum[1] + sum[2] + sum[3]));
}

static void read_portable(const void *context, int thread) {
    read_streams(context, thread);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void read_avx2(const void *context, int thread) {
    read_streams(context, thread);
}
#endif

static team_job *widest_reader(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return read_avx2;
#endif
    return read_portable;
}

read_limit read_limit_measure(int threads) {
    // Streams a power of two apart would compete for the same cache sets and memory banks.
    size_t stream_lines = BUFFER_BYTES / sizeof(line) / threads / MAX_STREAMS - 331;
    read_plan plan = {
        .buffer = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES + HUGE_PAGE_BYTES),
        .thread_lines = stream_lines * MAX_STREAMS,
    };
    if (!plan.buffer) err(EXIT_FAILURE, "cannot allocate the buffer to read");
#ifdef MADV_HUGEPAGE
    madvise(plan.buffer, BUFFER_BYTES, MADV_HUGEPAGE);
#endif
    team_best_seconds(threads, 1, fill, &plan);

    double bytes = (double)plan.thread_lines * sizeof(line) * threads;
    read_limit best = {0};
    for (plan.streams = 1; plan.streams <= MAX_STREAMS; plan.streams *= 2) {
        for (plan.prefetch_bytes = 0; plan.prefetch_bytes <= MAX_PREFETCH_BYTES; plan.prefetch_bytes += 512) {
            double rate = bytes / team_best_seconds(threads, TRIALS, widest_reader(), &plan);
            if (rate > best.bytes_per_second) best = (read_limit){rate, plan.streams, plan.prefetch_bytes};
        }
    }
    free(plan.buffer);
    return best;
}
