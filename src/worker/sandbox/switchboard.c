#include "worker/sandbox/switchboard.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/thread.h"
#include "link/local.h"
#include "worker/roster.h"
#include "worker/spawn.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

// It comes with a socket, which gets one byte and the connection, if there is one.
struct call {
    char name[sizeof((struct whereabouts *)0)->local_name];
};

static void *serve(void *argument) {
    int *line = argument;
    struct call call;
    int caller = -1;
    while (descriptor_wait(*line, POLLIN, NEVER_NS) &&
           descriptor_receive(*line, &call, sizeof call, &caller)) {
        call.name[sizeof call.name - 1] = '\0';
        int socket = local_dial(call.name);
        descriptor_set_nonblocking(caller);
        descriptor_send(caller, "", 1, socket);
        descriptor_close(&socket);
        descriptor_close(&caller);
    }
    descriptor_close(line);
    free(line);
    return NULL;
}

void switchboard_serve(int socket) {
    int copy = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return; // the session's calls go unanswered, and it falls back on TCP
    int *line = alloc_zeroed(1, sizeof *line);
    *line = copy;
    thread_start(serve, line);
}

static int dial_through_supervisor(const char *name) {
    struct call call = {0};
    snprintf(call.name, sizeof call.name, "%s", name);
    int pair[2];
    struct error ignored;
    if (descriptor_pair(pair, &ignored) != STATUS_OK) return -1;
    bool sent = descriptor_send(FIRST_PASSED_SOCKET + SOCKET_CONNECTIONS, &call, sizeof call, pair[1]);
    descriptor_close(&pair[1]);
    int socket = -1;
    char byte = 0;
    if (sent && descriptor_wait(pair[0], POLLIN, clock_now_ns() + PEER_DIAL_SECONDS * SECOND_NS))
        descriptor_receive(pair[0], &byte, 1, &socket);
    descriptor_close(&pair[0]);
    return socket;
}

void switchboard_take_over(void) {
    local_dialer = dial_through_supervisor;
}
