// The life of the client's session on each worker: opened on first need, and closed once it has held nothing
// for a short while, so that the worker gets every byte back while the program runs on.
#pragma once

#include "client/cluster.h"

// Authenticates with the worker's supervisor and fills in `remote->description`. No session starts.
MUST_CHECK status sessions_describe(struct remote *remote, struct error *error);

void sessions_start_reaper(void);

// With `order`. False once the cluster has failed.
bool sessions_ensure(struct remote *remote);

// With `order`, when a worker's last buffer has been released.
void sessions_note_idle(void);
