// Moves an authenticated TCP link to RDMA, if both ends can. Both ends call it, and it blocks.
#pragma once

#include "link/handshake.h"
#include "link/tls.h"

struct upgrade {
    int socket; // the link's
    enum tls_role role;
    enum purpose purpose;
    const struct key *key;
    enum transport transport; // CARAVAN_TRANSPORT applies too
    int64_t deadline_ns; // for the other end to answer; UPGRADE_SECONDS are added if there are ports to try
    struct not_rdma not_rdma; // set
};

// Replaces `*link` or leaves it, and logs which and why; control and local links are left unasked. It fails,
// closing the link, if the connection does or if either end insists on RDMA and cannot have it.
MUST_CHECK status upgrade_link(struct upgrade *upgrade, struct link **link, struct error *error);
