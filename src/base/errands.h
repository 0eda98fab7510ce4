// Calls that mostly wait, made side by side, each on a thread of its own. One thread starts and awaits them.
#pragma once

#include <pthread.h>
#include <stddef.h>

// Each may hold several descriptors, so further ones wait their turn.
#define MAX_ERRANDS 48

struct errand {
    pthread_t thread;
    void (*run)(void *argument);
    void *argument;
};

// Starts zeroed.
struct errands {
    size_t started;
    size_t ended;
    struct errand ring[MAX_ERRANDS];
};

void errands_start(struct errands *errands, void (*run)(void *argument), void *argument);

// Their threads have gone when this returns, so none is inside a library that an exit then cleans up.
void errands_await(struct errands *errands);
