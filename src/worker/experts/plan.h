// A kept graph on a GPU under --vram-budget, cut into stages by where its tensors are at present: nodes for
// the GPU, nodes for the CPU, and blocks of experts for both. It is cut anew whenever anything has moved.
#pragma once

#include "worker/experts/tiers.h"

// The graph must outlive the plan.
struct tiered_plan *tiered_plan_new(struct tiers *tiers, const struct inflated_graph *inflated);

// Accepts NULL.
void tiered_plan_free(struct tiered_plan *plan);

MUST_CHECK status tiered_plan_run(struct tiered_plan *plan, struct error *error);

// Frees the stages of plans that have not run for a while.
void tiered_plans_expire(struct tiers *tiers, int64_t now_ns);
