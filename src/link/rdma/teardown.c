#include "link/rdma/teardown.h"

#include "base/alloc.h"
#include "base/descriptor.h"
#include "base/thread.h"
#include "link/rdma/endpoint.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#define LOCK_TRIES 500

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct endpoint *endpoints;
static _Atomic pid_t owner; // a forked child must leave its parent's endpoints alone
static int signal_sockets[2] = {-1, -1};

// Bounded, because the process may be ending from a signal handler, on a thread that holds the mutex.
static bool try_lock(pthread_mutex_t *mutex) {
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        if (pthread_mutex_trylock(mutex) == 0) return true;
        usleep(1000);
    }
    return false;
}

static void release_all(bool keep_locks) {
    if (owner != getpid() || !try_lock(&lock)) return;
    for (struct endpoint *endpoint = endpoints; endpoint; endpoint = endpoint->next) {
        if (!try_lock(&endpoint->lock)) continue;
        endpoint_release(endpoint);
        if (!keep_locks) endpoint_leave(endpoint);
    }
    if (!keep_locks) pthread_mutex_unlock(&lock);
}

void teardown_before_exit(void) {
    release_all(true);
}

// Another library's destructor may still use a link, and must get an error rather than hang.
// The priority puts this after our own atexit() handlers, which say goodbye over the links: in a library that
// was loaded before main(), those run as a destructor too.
__attribute__((destructor(101))) static void teardown_at_exit(void) {
    release_all(false);
}

static void end_by_signal(int signal_number) {
    signal(signal_number, SIG_DFL);
    kill(getpid(), signal_number);
}

static void *await_signal(void *unused) {
    (void)unused;
    int signal_number = 0;
    if (!descriptor_receive(signal_sockets[0], &signal_number, sizeof signal_number, NULL)) return NULL;
    teardown_before_exit();
    end_by_signal(signal_number);
    return NULL;
}

// Verbs cannot be called from a handler.
static void pass_signal_on(int signal_number) {
    if (owner != getpid() || write(signal_sockets[1], &signal_number, sizeof signal_number) < 0)
        end_by_signal(signal_number);
}

static void catch_signals(void) {
    struct error ignored;
    if (descriptor_pair(signal_sockets, &ignored) != STATUS_OK) return;
    thread_start(await_signal, NULL);
    static const int endings[] = {SIGHUP, SIGINT, SIGTERM};
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        struct sigaction action;
        if (sigaction(endings[i], NULL, &action) || action.sa_handler != SIG_DFL) continue;
        sigaction(endings[i], &(struct sigaction){.sa_handler = pass_signal_on, .sa_flags = SA_RESTART},
                  NULL);
    }
}

void teardown_enrol(struct endpoint *endpoint) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    owner = getpid();
    if (port_rules(&endpoint->port)->outlives_process) pthread_once(&once, catch_signals);
    pthread_mutex_lock(&lock);
    endpoint->next = endpoints;
    endpoints = endpoint;
    pthread_mutex_unlock(&lock);
}

void teardown_forget(struct endpoint *endpoint) {
    pthread_mutex_lock(&lock);
    struct endpoint **place = &endpoints;
    while (*place != endpoint) place = &(*place)->next;
    *place = endpoint->next;
    pthread_mutex_unlock(&lock);
}
