// Where connections wait until they have proved a key. Each is served by a short-lived thread. When the lobby
// is full, one from the biggest crowd is cut off, so strangers displace each other and not a real client. A
// visitor's crowd is those from its address and, while it is silent, the other silent ones.
#pragma once

#include "base/clock.h"
#include "wire/description.h"

#include <pthread.h>
#include <stdatomic.h>

#define LOBBY_PLACES 32
#define HANDSHAKE_TIMEOUT_NS (10 * SECOND_NS)

struct visitor {
    struct lobby *lobby;
    int socket;            // closed once `serve` returns
    struct address caller; // its host is empty on a local socket
    struct preamble preamble;
    int64_t arrived_ns;
    atomic_bool has_spoken; // for `serve` to set, once it has read a proper opening
    bool has_left;
};

struct lobby {
    void (*serve)(struct visitor *visitor);
    pthread_mutex_t lock;
    pthread_cond_t emptier;
    struct visitor *visitors[LOBBY_PLACES];
    size_t thread_count; // also of those that were cut off and have yet to notice
    _Atomic uint64_t cut_count;
};

#define LOBBY_INITIALIZER(function)                                                                          \
    {.serve = (function), .lock = PTHREAD_MUTEX_INITIALIZER, .emptier = PTHREAD_COND_INITIALIZER}

// Takes the socket. `preamble` is NULL if it has yet to be read.
void lobby_admit(struct lobby *lobby, int socket, const struct preamble *preamble);

// For a visitor that has proved its key: it can no longer be cut off.
void lobby_leave(struct visitor *visitor);
