// Finds the devices to serve, in a short-lived process, so that the supervisor never opens a GPU.
#pragma once

#include "worker/worker.h"

// Fills in the devices and ggml's version. `devices` is as in `struct worker_options`.
MUST_CHECK status probe_run(const char *devices, struct description *description, struct error *error);

// Loads ggml's backends into a probe or a session, and checks them.
MUST_CHECK status backends_load(struct error *error);

// Keeps this process's future children from starting GPU drivers, which cost time and memory.
void backends_hide_gpus(void);

// Whether --vram-budget suits the devices that were found.
MUST_CHECK status probe_check_budget(const struct worker_options *options,
                                     const struct description *description, struct error *error);
