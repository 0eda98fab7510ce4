#include "base/thread.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void thread_start(void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    // ggml's backends expect a main thread's stack; some systems give other threads far less.
    pthread_attr_setstacksize(&attributes, 8 * MIB);
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    for (size_t i = 0; i < COUNT_OF(faults); i++) sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    int failure = pthread_create(&thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (failure) {
        log_line("cannot start a thread: %s", strerror(failure));
        _Exit(1);
    }
}

void thread_sleep_forever(void) {
    for (;;) pause();
}

void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns) {
    if (deadline_ns == NEVER_NS) {
        pthread_cond_wait(condition, mutex);
        return;
    }
    int64_t left_ns = MAX(deadline_ns - clock_now_ns(), 0);
#ifdef __APPLE__
    struct timespec left = {left_ns / SECOND_NS, left_ns % SECOND_NS};
    pthread_cond_timedwait_relative_np(condition, mutex, &left);
#else
    if (left_ns == 0) return;
    struct timespec until = {deadline_ns / SECOND_NS, deadline_ns % SECOND_NS};
    pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until);
#endif
}
