// The verbs objects of one end of a connection: a device, a protection domain, a completion queue, queue
// pairs and regions. No two connections share any, so a region is exposed to one peer only.
#pragma once

#include "link/rdma/ports.h"
#include "link/rdma/verbs.h"

#include <pthread.h>

#define MAX_REGIONS 64

struct endpoint_plan {
    size_t queue_count;
    uint32_t depth; // of each queue; less may be granted
    bool serves_reads;
};

struct endpoint {
    struct endpoint *next; // see teardown.h
    pthread_mutex_t lock;
    bool released;
    struct port port;
    struct endpoint_plan plan;
    struct fabric_queues own;

    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_comp_channel *events; // NULL if the device has none
    bool armed;
    struct ibv_cq *completions;
    struct ibv_qp *queues[MAX_QUEUE_PAIRS];
    struct ibv_mr *regions[MAX_REGIONS];
    uint8_t *memory; // in the first region
    size_t memory_bytes;
};

MUST_CHECK status endpoint_open(const struct port *port, struct endpoint_plan plan,
                                struct endpoint **endpoint, struct error *error);
void endpoint_close(struct endpoint *endpoint); // accepts NULL

// Takes the lock, unless it fails: the process may be ending, and have released the endpoint. Everything
// below needs the lock.
MUST_CHECK status endpoint_enter(struct endpoint *endpoint, struct error *error);
void endpoint_leave(struct endpoint *endpoint);

// Brings the queue pairs to RTS.
MUST_CHECK status endpoint_connect(struct endpoint *endpoint, const struct fabric_port *peer,
                                   const struct fabric_queues *queues, struct error *error);

// Sets `memory`, and registers it.
MUST_CHECK status endpoint_map(struct endpoint *endpoint, size_t size, struct error *error);

// Makes `events` readable at the next completion. Poll once more before sleeping on it.
void endpoint_arm(struct endpoint *endpoint);

// Up to `capacity` completions, which may be none. One that reports an error is the failure, after `count`.
MUST_CHECK status endpoint_poll(struct endpoint *endpoint, struct ibv_wc *done, int capacity, int *count,
                                struct error *error);

// Destroys every verbs object, for good.
void endpoint_release(struct endpoint *endpoint);
