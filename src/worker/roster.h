// The supervisor's sessions: starting them, passing them connections, leasing them memory and reaping them.
// Safe from any thread.
#pragma once

#include "base/clock.h"
#include "worker/budget.h"
#include "worker/worker.h"

#define MAX_SESSIONS 64

// How long a session that is cut off still waits for its client, once that machine has asked for a new one.
#define SUCCESSION_NS (1500 * MILLISECOND_NS)

// The session's two sockets to its supervisor.
enum { SOCKET_CONNECTIONS, SOCKET_LEASES };

// The first thing that a session reads from SOCKET_CONNECTIONS. Each later piece is a preamble with its
// socket.
struct session_config {
    struct key key;
    struct address client;
    int thread_count;
    bool use_engine;
    struct storage storage;
    struct expert_options experts;
    size_t device_count;
    struct device_description devices[MAX_DEVICES];
};

struct roster {
    pthread_mutex_t lock;
    const struct worker_options *options;
    const struct description *description;
    struct budget budget;
    struct member *members[MAX_SESSIONS];
    _Atomic uint64_t started_count;
    _Atomic uint64_t crashed_count;
};

void roster_init(struct roster *roster, const struct worker_options *options,
                 const struct description *description);

// Starts a session, and fills in the ticket's id and key.
MUST_CHECK status roster_start_session(struct roster *roster, const struct address *client,
                                       struct ticket *ticket, struct error *error);

// The session gets a copy of `line` with its configuration, and serves the stock clients that are sent over
// it.
MUST_CHECK status roster_start_stock_session(struct roster *roster, const struct address *client, int line,
                                             struct error *error);

// Answers the preamble, and gives a copy of the socket to the session that it names.
void roster_pass_connection(struct roster *roster, const struct preamble *preamble, int socket);

struct session_summary {
    struct address client;
    pid_t process;
    int64_t started_ns;
    uint64_t leased_bytes;
};

// Returns how many there are.
size_t roster_list(struct roster *roster, struct session_summary summaries[MAX_SESSIONS]);
