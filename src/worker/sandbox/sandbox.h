// A session gives up whatever it does not need, so that a bug in a parser, a kernel or a driver gains a
// client little. docs/security.md lists what is left. Only Linux has the means.
#pragma once

#include "worker/roster.h"

// --no-sandbox, which reaches sessions through the environment.
#define SANDBOX_VARIABLE "CARAVAN_SANDBOX"

// In the supervisor, before any session. Refuses to let strangers into sessions that this system cannot
// confine.
MUST_CHECK status sandbox_prepare(const struct worker_options *options, struct error *error);

// What sessions here are not kept from, and why; NULL if they are confined in full.
const char *sandbox_shortfall(void);

// In a session, before it starts a thread. It cannot be undone.
MUST_CHECK status sandbox_enter(const struct session_config *config, bool is_stock, struct error *error);

// For sandbox.c, from each system's own file.
struct needs {
    const struct storage *storage;
    bool is_stock; // it has no use for the store, models or the network
    bool has_gpu;
};

const char *confinement_shortfall(void);
MUST_CHECK status confinement_enter(const struct needs *needs, struct error *error);
