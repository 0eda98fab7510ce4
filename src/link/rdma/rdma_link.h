// A link through a ring on one queue pair.
#pragma once

#include "link/link.h"
#include "link/rdma/ports.h"

// `own` is what the other end needs to connect.
MUST_CHECK status rdma_link_open(const struct port *port, struct fabric_queues *own, struct link **link,
                                 struct error *error);

// Connects and posts the receives. Neither end may write until both have done so.
MUST_CHECK status rdma_link_connect(struct link *link, const struct fabric_port *peer,
                                    const struct fabric_queues *queues, struct error *error);

// Takes the connection over which the link was set up, and keeps a tally there. Until then, the link notices
// neither the other end's death nor the loss of a last frame.
void rdma_link_adopt(struct link *link, struct link *connection);
