#include "base/errands.h"

static void *run_errand(void *argument) {
    const struct errand *errand = argument;
    errand->run(errand->argument);
    return NULL;
}

static void await_oldest(struct errands *errands) {
    pthread_join(errands->ring[errands->ended++ % MAX_ERRANDS].thread, NULL);
}

void errands_start(struct errands *errands, void (*run)(void *argument), void *argument) {
    if (errands->started - errands->ended == MAX_ERRANDS) await_oldest(errands);
    struct errand *errand = &errands->ring[errands->started % MAX_ERRANDS];
    errand->run = run;
    errand->argument = argument;
    if (pthread_create(&errand->thread, NULL, run_errand, errand) == 0) {
        errands->started++;
    } else {
        run(argument);
    }
}

void errands_await(struct errands *errands) {
    while (errands->ended < errands->started) await_oldest(errands);
}
