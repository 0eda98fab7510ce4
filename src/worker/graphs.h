// The graphs that a device keeps for its client, validated and prepared. The client chooses the slots and
// what to drop; both ends drop the graphs that use a buffer when it is released.
#pragma once

#include "worker/device.h"

// Set `device` and zero the rest.
struct graphs {
    struct device *device;
    struct kept_graph *slots[MAX_KEPT_GRAPHS];
    size_t tensor_count;
    ggml_backend_t detour_cpu;
};

MUST_CHECK status graphs_keep(struct graphs *graphs, const struct message *message, struct error *error);
MUST_CHECK status graphs_run(struct graphs *graphs, uint64_t slot, struct error *error);
MUST_CHECK status graphs_drop(struct graphs *graphs, uint64_t slot, struct error *error);
void graphs_drop_users(struct graphs *graphs, uint64_t buffer);
