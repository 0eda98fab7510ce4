// Queue pairs beside a link on a trusted fabric, over which the accepting end pulls bytes out of the dialling
// end's memory with one-sided READs. Safe from any thread.
#pragma once

#include "link/rdma/ports.h"

struct lanes;

// Exposed memory. The handle is all that the other end needs, and holds no address.
struct window {
    uint64_t handle;
    size_t place;
};

// `own` is what the other end needs to connect. The caller holds one reference.
MUST_CHECK status lanes_open(const struct port *port, bool exposes, struct fabric_queues *own,
                             struct lanes **lanes, struct error *error);
MUST_CHECK status lanes_connect(struct lanes *lanes, const struct fabric_port *peer,
                                const struct fabric_queues *queues, struct error *error);

// References, so that lanes can be used without the lock that guards their link. All three accept NULL.
struct lanes *lanes_retain(struct lanes *lanes);
void lanes_release(struct lanes *lanes);

// As the link closes: withdraws every window, fails later calls, and drops a reference.
void lanes_close(struct lanes *lanes);

// Lets the other end read exactly these bytes, until they are withdrawn.
MUST_CHECK status lanes_expose(struct lanes *lanes, const void *bytes, size_t size, struct window *window,
                               struct error *error);
void lanes_withdraw(struct lanes *lanes, struct window window);

// For an end that exposes nothing. Blocks until the first `size` bytes of the window are in `bytes`. A
// failure is permanent.
MUST_CHECK status lanes_pull(struct lanes *lanes, uint64_t handle, void *bytes, size_t size,
                             struct error *error);
