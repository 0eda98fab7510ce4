// This machine's usable RDMA ports.
#pragma once

#include "link/rdma/rules.h"
#include "wire/fabric.h"

struct ibv_context;

// Where a `struct fabric_port` is to be found here.
struct port {
    struct fabric_port public;
    char device[64];
    uint8_t number;
    int gid_index;
};

// Honours GGML_RDMA_DEV and GGML_RDMA_GID. Fills the offer's state and ports, or else its obstacle; `ports`
// gets the same ones. `socket` is the TCP connection.
void ports_list(int socket, struct fabric_offer *offer, struct port ports[MAX_FABRIC_PORTS]);

MUST_CHECK status port_open_device(const struct port *port, struct ibv_context **context,
                                   struct error *error);

const struct fabric_rules *port_rules(const struct port *port);
