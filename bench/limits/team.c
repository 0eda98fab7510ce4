#include "team.h"

#include "base/clock.h"

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    pthread_t handle;
    team_job *job;
    const void *context;
    int thread;
} member;

static void *member_run(void *argument) {
    const member *self = argument;
    self->job(self->context, self->thread);
    return NULL;
}

double team_best_seconds(int threads, int trials, team_job *job, const void *context) {
    member members[TEAM_MAX_THREADS];
    int64_t best_ns = NEVER_NS;
    for (int trial = 0; trial < trials; trial++) {
        int64_t start_ns = clock_now_ns();
        for (int thread = 1; thread < threads; thread++) {
            members[thread] = (member){.job = job, .context = context, .thread = thread};
            int error = pthread_create(&members[thread].handle, NULL, member_run, &members[thread]);
            if (error) errx(EXIT_FAILURE, "cannot start a thread: %s", strerror(error));
        }
        job(context, 0);
        for (int thread = 1; thread < threads; thread++) pthread_join(members[thread].handle, NULL);
        int64_t elapsed_ns = clock_now_ns() - start_ns;
        if (elapsed_ns < best_ns) best_ns = elapsed_ns;
    }
    return (double)best_ns / SECOND_NS;
}
