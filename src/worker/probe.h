// Finds the devices to serve, in a short-lived process, so that the supervisor never opens a GPU.
#pragma once

#include "wire/description.h"

// Fills in the devices and ggml's version. `devices` is as in `struct worker_options`.
MUST_CHECK status probe_run(const char *devices, struct description *description, struct error *error);

// Loads ggml's backends into a probe or a session, and checks them.
MUST_CHECK status backends_load(struct error *error);

// Keeps this process's future children from starting GPU drivers, which cost time and memory.
void backends_hide_gpus(void);
