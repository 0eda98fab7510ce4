// The monotonic clock. Deadlines throughout are absolute times on it.
#pragma once

#include <stdint.h>
#include <time.h>

#define MICROSECOND_NS ((int64_t)1000)
#define MILLISECOND_NS ((int64_t)1000000)
#define SECOND_NS ((int64_t)1000000000)
#define NEVER_NS INT64_MAX

static inline int64_t timespec_ns(struct timespec time) {
    return time.tv_sec * SECOND_NS + time.tv_nsec;
}

static inline int64_t clock_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return timespec_ns(now);
}

// The calendar's clock, for comparing with the times of files.
static inline int64_t clock_wall_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return timespec_ns(now);
}

// The timeout to give poll(), rounded up.
static inline int clock_timeout_ms(int64_t deadline_ns) {
    if (deadline_ns == NEVER_NS) return -1;
    int64_t left_ns = deadline_ns - clock_now_ns();
    return left_ns <= 0 ? 0 : (int)((left_ns + MILLISECOND_NS - 1) / MILLISECOND_NS);
}
