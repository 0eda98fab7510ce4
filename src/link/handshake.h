// From an address to an authenticated link, on both ends: the preamble, TLS, and the choice of transport.
// These calls block.
#pragma once

#include "link/link.h"
#include "wire/description.h"

enum transport { TRANSPORT_AUTO, TRANSPORT_TCP, TRANSPORT_SHM, TRANSPORT_COUNT };

// CARAVAN_TRANSPORT.
MUST_CHECK status transport_from_environment(enum transport *transport, struct error *error);

struct dial {
    const struct whereabouts *whereabouts;
    struct preamble preamble;
    const struct key *key;
    enum transport transport;
    int64_t deadline_ns;
    struct address reached; // set for TCP: the numeric address that answered
};

// Shared memory where it is allowed and possible; otherwise the address that connects first and accepts.
MUST_CHECK status handshake_dial(struct dial *dial, struct link **link, struct error *error);

// The accepting end, in three steps; the last may run in another process. None takes the socket.
MUST_CHECK status handshake_read_preamble(int socket, int64_t deadline_ns, struct preamble *preamble,
                                          struct error *error);
void handshake_send_verdict(int socket, enum verdict verdict);
MUST_CHECK status handshake_accept(int socket, const struct key *key, int64_t deadline_ns, struct link **link,
                                   struct error *error);
