// From an address to an authenticated link, on both ends: the preamble, TLS, and the choice of transport.
// These calls block.
#pragma once

#include "link/link.h"
#include "wire/description.h"

enum transport { TRANSPORT_AUTO, TRANSPORT_TCP, TRANSPORT_SHM, TRANSPORT_RDMA, TRANSPORT_COUNT };

// CARAVAN_TRANSPORT.
MUST_CHECK status transport_from_environment(enum transport *transport, struct error *error);

// --trusted-fabric, which reaches sessions and the plugin through the environment.
#define TRUST_VARIABLE "CARAVAN_TRUSTED_FABRIC"
MUST_CHECK status trust_from_environment(bool *trusted, struct error *error);

static inline bool transport_allows_shm(enum transport transport) {
    return transport == TRANSPORT_AUTO || transport == TRANSPORT_SHM;
}

struct not_rdma {
    struct error cause;   // empty unless the link stayed on TCP
    bool hardware_unused; // against its owner's wish
};

// The attempt in a client's preamble: it will trade heartbeats, and call again if it is cut off.
#define WATCHED_LINK 1

struct dial {
    const struct whereabouts *whereabouts;
    struct preamble preamble;
    const struct key *key;
    enum transport transport;
    int64_t deadline_ns;
    int64_t connect_ns;     // how long to wait for a TCP connection; 0 for a few seconds
    struct address reached; // set for TCP: the numeric address that answered
    bool refused;           // set on failure: the other machine said no, so trying again will not help
    struct not_rdma not_rdma;
};

// Shared memory where it is allowed and possible; otherwise the address that connects first and accepts,
// and from there RDMA if both ends can. Trying that moves the deadline by UPGRADE_SECONDS.
MUST_CHECK status handshake_dial(struct dial *dial, struct link **link, struct error *error);

// The accepting end, in three steps; the last may run in another process. None takes the socket.
MUST_CHECK status handshake_read_preamble(int socket, int64_t deadline_ns, struct preamble *preamble,
                                          struct error *error);
void handshake_send_verdict(int socket, enum verdict verdict);
MUST_CHECK status handshake_accept(int socket, enum purpose purpose, const struct key *key,
                                   int64_t deadline_ns, struct link **link, struct error *error);
