// Runs, on the worker's own CPU, a node that its GPU turns down. The client asks once about each kind of
// node, not about each shape, and so never waits mid-run; this covers the shapes that a GPU refuses after
// all.
#pragma once

#include "worker/device.h"

// Whether the device itself can run the node in the memory that the client set aside for it.
bool detour_is_needless(const struct device *device, const struct ggml_tensor *node);

MUST_CHECK status detour_check(const struct device *device, const struct ggml_tensor *node,
                               struct error *error);

// `cpu` is opened on first use. The device must be idle.
MUST_CHECK status detour_run(struct device *device, ggml_backend_t *cpu, const struct ggml_tensor *node,
                             struct error *error);
