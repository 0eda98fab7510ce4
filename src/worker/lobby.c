#include "worker/lobby.h"

#include "base/alloc.h"
#include "base/descriptor.h"
#include "base/thread.h"

#include <stdlib.h>
#include <sys/socket.h>

void lobby_leave(struct visitor *visitor) {
    struct lobby *lobby = visitor->lobby;
    pthread_mutex_lock(&lobby->lock);
    for (size_t i = 0; i < LOBBY_PLACES; i++) {
        if (lobby->visitors[i] == visitor) lobby->visitors[i] = NULL;
    }
    pthread_mutex_unlock(&lobby->lock);
}

static void *visit(void *argument) {
    struct visitor *visitor = argument;
    visitor->lobby->serve(visitor);
    lobby_leave(visitor);
    descriptor_close(&visitor->socket);
    free(visitor);
    return NULL;
}

void lobby_admit(struct lobby *lobby, int socket, const struct preamble *preamble) {
    struct visitor *visitor = alloc_zeroed(1, sizeof *visitor);
    *visitor = (struct visitor){.lobby = lobby, .socket = socket, .arrived_ns = clock_now_ns()};
    if (preamble) visitor->preamble = *preamble;
    pthread_mutex_lock(&lobby->lock);
    struct visitor **place = &lobby->visitors[0];
    for (size_t i = 1; i < LOBBY_PLACES && *place; i++) {
        if (!lobby->visitors[i] || lobby->visitors[i]->arrived_ns < (*place)->arrived_ns)
            place = &lobby->visitors[i];
    }
    if (*place) shutdown((*place)->socket, SHUT_RDWR);
    *place = visitor;
    pthread_mutex_unlock(&lobby->lock);
    thread_start(visit, visitor);
}
