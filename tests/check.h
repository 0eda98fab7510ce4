// Assertions and seeded random numbers for the C tests. A failed check ends the test program.
#pragma once

#include "base/status.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK_THAT(condition, ...)                                                                           \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                                                  \
            fprintf(stderr, __VA_ARGS__);                                                                    \
            fputc('\n', stderr);                                                                             \
            _Exit(1);                                                                                        \
        }                                                                                                    \
    } while (0)

#define CHECK(condition) CHECK_THAT(condition, "failed: %s", #condition)

// For calls that explain themselves in a `struct error` named `error`.
#define CHECK_OK(call) CHECK_THAT((call) == STATUS_OK, "%s: %s", #call, error.text)

// SplitMix64.
static inline uint64_t random_next(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

// Both ends included.
static inline int64_t random_between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_next(state) % (uint64_t)(high - low + 1));
}

// In [-1, 1).
static inline float random_float(uint64_t *state) {
    return (float)(random_next(state) >> 40) * 0x1p-23f - 1.0f;
}
