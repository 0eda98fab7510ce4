#include "base/errands.h"

#include "base/alloc.h"
#include "base/thread.h"

#include <stdlib.h>

#define MAX_RUNNING 48

struct errand {
    struct errands *errands;
    void (*run)(void *argument);
    void *argument;
};

static void *run_errand(void *argument) {
    struct errand errand = *(struct errand *)argument;
    free(argument);
    errand.run(errand.argument);
    pthread_mutex_lock(&errand.errands->lock);
    errand.errands->running--;
    pthread_cond_signal(&errand.errands->finished);
    pthread_mutex_unlock(&errand.errands->lock);
    return NULL;
}

void errands_start(struct errands *errands, void (*run)(void *argument), void *argument) {
    struct errand *errand = alloc_resized(NULL, sizeof *errand);
    *errand = (struct errand){errands, run, argument};
    pthread_mutex_lock(&errands->lock);
    while (errands->running == MAX_RUNNING) pthread_cond_wait(&errands->finished, &errands->lock);
    errands->running++;
    pthread_mutex_unlock(&errands->lock);
    thread_start(run_errand, errand);
}

void errands_await(struct errands *errands) {
    pthread_mutex_lock(&errands->lock);
    while (errands->running) pthread_cond_wait(&errands->finished, &errands->lock);
    pthread_mutex_unlock(&errands->lock);
}
