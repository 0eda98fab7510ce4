// Listening and connecting over IPv4 and IPv6. All sockets are non-blocking.
#pragma once

#include "link/address.h"

#include <poll.h>

#define MAX_LISTENERS 4
#define MAX_ATTEMPTS 32

struct listeners {
    int sockets[MAX_LISTENERS];
    size_t count;
};

// Listens on every address of the host. A port of 0 is replaced by the one chosen.
MUST_CHECK status tcp_listen(struct address *address, struct listeners *listeners, struct error *error);

// The numeric addresses at which others may reach these listeners.
void tcp_announce(const struct listeners *listeners, struct whereabouts *whereabouts);

// For a socket from accept(): low latency, and notice of a machine that vanished.
void tcp_configure(int socket);

// While an answer is awaited that may be slow, and no heartbeats flow: learns within seconds that the other
// machine has dropped the connection. tcp_configure() undoes it.
void tcp_probe_often(int socket);

// Connects to several addresses at once and yields the connections in the order they complete.
struct tcp_race {
    struct pollfd attempts[MAX_ATTEMPTS];
    size_t count;
    struct error last_failure;
    bool refused; // a machine answered that nothing listens there
};

void tcp_race_start(struct tcp_race *race, const struct address *addresses, size_t count);

// The caller owns the socket.
MUST_CHECK status tcp_race_next(struct tcp_race *race, int64_t deadline_ns, int *socket, struct error *error);
void tcp_race_end(struct tcp_race *race);

// The numeric address of the other end; an empty host if there is none.
struct address tcp_peer(int socket);
