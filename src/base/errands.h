// Calls that mostly wait, made side by side, each on a thread of its own. One thread starts and awaits them.
#pragma once

#include <pthread.h>
#include <stddef.h>

struct errands {
    pthread_mutex_t lock;
    pthread_cond_t finished;
    size_t running;
};

#define ERRANDS_INITIALIZER {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}

// Waits its turn while many are running, since each may hold several descriptors.
void errands_start(struct errands *errands, void (*run)(void *argument), void *argument);
void errands_await(struct errands *errands);
