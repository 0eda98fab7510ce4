// What the parts of the supervisor share. There is one for each worker; it is set up before any thread
// starts.
#pragma once

#include "link/handshake.h"
#include "link/tcp.h"
#include "worker/lobby.h"
#include "worker/roster.h"

#include <stdatomic.h>

struct supervisor {
    const struct worker_options *options;
    struct description description;
    struct listeners listeners;
    struct address address; // as the user gave it, with the port that was chosen
    enum transport transport;
    struct roster roster;
    struct lobby lobby;
    int64_t started_ns;
    atomic_bool is_announced;
    _Atomic uint64_t keys_refused;
};

extern struct supervisor supervisor;
