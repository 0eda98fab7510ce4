#include "worker/lobby.h"

#include "base/alloc.h"
#include "base/descriptor.h"
#include "base/thread.h"
#include "link/tcp.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

// Beyond this, callers wait in the kernel's queue.
#define MAX_THREADS (2 * (size_t)LOBBY_PLACES)

void lobby_leave(struct visitor *visitor) {
    struct lobby *lobby = visitor->lobby;
    pthread_mutex_lock(&lobby->lock);
    for (size_t i = 0; i < LOBBY_PLACES; i++) {
        if (lobby->visitors[i] == visitor) lobby->visitors[i] = NULL;
    }
    lobby->thread_count -= !visitor->has_left;
    visitor->has_left = true;
    pthread_cond_signal(&lobby->emptier);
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

static size_t crowd_of(const struct lobby *lobby, const struct visitor *visitor) {
    size_t crowd = 0;
    for (size_t i = 0; i < LOBBY_PLACES; i++) {
        crowd += strcmp(lobby->visitors[i]->caller.host, visitor->caller.host) == 0;
        crowd += !visitor->has_spoken && !lobby->visitors[i]->has_spoken;
    }
    return crowd;
}

// An empty place, or else that of the oldest in the biggest crowd.
static struct visitor **choose_place(struct lobby *lobby) {
    for (size_t i = 0; i < LOBBY_PLACES; i++) {
        if (!lobby->visitors[i]) return &lobby->visitors[i];
    }
    struct visitor **place = lobby->visitors;
    size_t biggest = 0;
    for (struct visitor **at = lobby->visitors; at < lobby->visitors + LOBBY_PLACES; at++) {
        size_t crowd = crowd_of(lobby, *at);
        if (crowd > biggest || (crowd == biggest && (*at)->arrived_ns < (*place)->arrived_ns)) place = at;
        biggest = MAX(biggest, crowd);
    }
    return place;
}

void lobby_admit(struct lobby *lobby, int socket, const struct preamble *preamble) {
    struct visitor *visitor = alloc_zeroed(1, sizeof *visitor);
    visitor->lobby = lobby;
    visitor->socket = socket;
    visitor->caller = tcp_peer(socket);
    visitor->arrived_ns = clock_now_ns();
    visitor->has_spoken = preamble != NULL;
    if (preamble) visitor->preamble = *preamble;
    pthread_mutex_lock(&lobby->lock);
    while (lobby->thread_count == MAX_THREADS) pthread_cond_wait(&lobby->emptier, &lobby->lock);
    lobby->thread_count++;
    struct visitor **place = choose_place(lobby);
    if (*place) {
        shutdown((*place)->socket, SHUT_RDWR);
        lobby->cut_count++;
    }
    *place = visitor;
    pthread_mutex_unlock(&lobby->lock);
    thread_start(visit, visitor);
}
