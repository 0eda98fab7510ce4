// The memory that llama.cpp will ask for, given the user's options.
#pragma once

#include "cluster/fit_params.h"
#include "cluster/plan.h"

// The footprint at the least and the most context that a plan may choose.
struct footprints {
    uint64_t contexts[2];
    struct footprint at[2];
};

// Also learns whether llama.cpp refuses a tensor split.
MUST_CHECK status footprints_find(struct plan *plan, struct footprints *footprints, struct error *error);

struct footprint footprints_between(const struct footprints *footprints, uint64_t context);

// Of the chosen placement, on its own devices.
MUST_CHECK status sizes_of_plan(const struct plan *plan, struct sizes *sizes, struct error *error);
