// Workers on this machine's loopback address that last no longer than the process that started them. They are
// outside the terminal's reach, because llama.cpp's chat programs survive Ctrl-C.
#pragma once

#include "cluster/members.h"
#include "worker/spawn.h"

#define MAX_LOCAL_WORKER_OPTIONS 16

// Starts zeroed.
struct local_workers {
    size_t count;
    struct child children[MAX_DEVICES];
};

// Starts `count` more, each with `options` of `caravan worker` (which end with NULL), and adds them to
// `members` once they listen. They keep no weight store.
MUST_CHECK status local_workers_start(struct local_workers *workers, size_t count, const char *const *options,
                                      struct members *members, struct error *error);

// Has them outlast an exec, until that program and its children have gone.
void local_workers_bequeath(const struct local_workers *workers);

// Ends them and waits for them.
void local_workers_stop(struct local_workers *workers);
