// What two ends tell each other while they move a link to RDMA, and which of their ports they try.
#pragma once

#include "base/bytes.h"
#include "base/status.h"

#define GID_BYTES 16
#define MAX_FABRIC_PORTS 16
#define MAX_FABRIC_PAIRS ((size_t)MAX_FABRIC_PORTS * MAX_FABRIC_PORTS)
#define MAX_QUEUE_PAIRS 4
#define QUEUE_NUMBER_MASK 0xffffffu // numbers of queue pairs and of packets have 24 bits

enum fabric_kind { FABRIC_INFINIBAND, FABRIC_ROCE_V1, FABRIC_ROCE_V2, FABRIC_THUNDERBOLT, FABRIC_KIND_COUNT };

// One address of one port.
struct fabric_port {
    enum fabric_kind kind;
    uint8_t gid[GID_BYTES];
    uint8_t prefix_bits; // how much of the GID names its subnet
    uint16_t lid;
    uint8_t mtu;             // an `enum ibv_mtu`
    bool carries_connection; // the TCP connection uses this address
};

// Whether an end has RDMA devices, usable or not.
enum fabric_state { FABRIC_SWITCHED_OFF, FABRIC_ABSENT, FABRIC_PRESENT };

// The payload of FABRIC_OFFER.
struct fabric_offer {
    enum fabric_state state;
    bool required; // it will not stay on TCP
    bool trusted;
    size_t port_count;
    struct fabric_port ports[MAX_FABRIC_PORTS];
    struct error obstacle; // why it has no ports
};

struct fabric_queues {
    size_t count;
    uint32_t numbers[MAX_QUEUE_PAIRS];
    uint32_t first_packet;
    uint32_t depth;
    uint8_t read_depth; // how many READs it serves at once on each
};

// The payload of FABRIC_STEP: how one step of an attempt went.
struct fabric_step {
    bool failed;
    bool out_of_time; // for another attempt
    struct error cause;
    struct fabric_queues ring;
    struct fabric_queues lanes; // for one-sided READs; it may have none
};

void fabric_offer_encode(const struct fabric_offer *offer, struct writer *writer);
MUST_CHECK status fabric_offer_decode(const uint8_t *bytes, size_t size, struct fabric_offer *offer,
                                      struct error *error);
void fabric_step_encode(const struct fabric_step *step, struct writer *writer);
MUST_CHECK status fabric_step_decode(const uint8_t *bytes, size_t size, struct fabric_step *step,
                                     struct error *error);

bool gid_is_ipv4(const uint8_t gid[GID_BYTES]);

// Indices into the two offers.
struct fabric_pair {
    uint8_t caller;
    uint8_t callee;
};

// The pairs of ports that could work, the likeliest first. Returns their count.
size_t fabric_pairs(const struct fabric_offer *caller, const struct fabric_offer *callee,
                    struct fabric_pair pairs[MAX_FABRIC_PAIRS]);
