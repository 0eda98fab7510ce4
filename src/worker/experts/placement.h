// Moves what a graph needs to the GPU, in the order in which it earns its room there: the buffers that take
// results, then weights that are not experts, then caches. Each displaces what comes after it, and experts.
// Whatever finds no room stays in RAM, and the nodes that touch it run on the CPU.
#pragma once

#include "worker/experts/block.h"

// Returns false if the graph must run on the CPU altogether.
bool placement_admit(struct tiers *tiers, const struct ggml_cgraph *graph);

// Makes the benches at least so large. Returns false if it cannot.
bool placement_fit_benches(struct tiers *tiers, size_t gpu_bytes, size_t host_bytes);

// For all the graph's tensors but the stacks of its blocks, which are in the graph's order.
void placement_lift_leaves(struct tiers *tiers, const struct inflated_graph *inflated,
                           const struct block *blocks, size_t block_count);

// Outdates the plans if something that found no room might find it now.
void placement_reconsider(struct tiers *tiers);
