// Where connections wait until they have proved a key. Each is served by a short-lived thread. When the lobby
// is full the oldest is cut off, so strangers cannot keep a real client out by holding connections open.
#pragma once

#include "base/clock.h"
#include "wire/preamble.h"

#include <pthread.h>

#define LOBBY_PLACES 32
#define HANDSHAKE_TIMEOUT_NS (10 * SECOND_NS)

struct visitor {
    struct lobby *lobby;
    int socket; // closed once `serve` returns
    struct preamble preamble;
    int64_t arrived_ns;
};

// Set `serve` and `lock`, and zero the rest.
struct lobby {
    void (*serve)(struct visitor *visitor);
    pthread_mutex_t lock;
    struct visitor *visitors[LOBBY_PLACES];
};

// Takes the socket. `preamble` is NULL if it has yet to be read.
void lobby_admit(struct lobby *lobby, int socket, const struct preamble *preamble);

// For a visitor that has proved its key: it can no longer be cut off.
void lobby_leave(struct visitor *visitor);
