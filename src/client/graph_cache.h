// The client's record of the graphs that a device keeps. A repeat crosses as a slot number, a near repeat as
// a patch, and the least recently run make room.
#pragma once

#include "wire/flatten.h"

struct remote_device;

struct cached_graph {
    struct flat_graph flat; // empty in a free slot
    uint64_t hash;
    uint64_t uid; // ggml's, when the graph was last run
    uint64_t last_run;
};

// Starts zeroed.
struct graph_cache {
    struct cached_graph slots[MAX_KEPT_GRAPHS];
    size_t slots_in_use; // none beyond this many has ever been filled
    size_t tensor_count;
    size_t largest_count;
    uint64_t runs;
};

// All with `order`.
MUST_CHECK status graph_cache_run(struct remote_device *device, const struct ggml_cgraph *graph,
                                  struct error *error);

// The worker does the same by itself when the buffer is released.
void graph_cache_drop_users(struct graph_cache *cache, uint64_t buffer);
