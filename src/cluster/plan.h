// Decides how a model is spread over the workers.
#pragma once

#include "cluster/fleet.h"
#include "cluster/placement.h"
#include "cluster/words.h"

// What the user asked for.
struct order {
    const char *rpc;
    bool uses_this_machine;
    const char *model;
    struct server_options options;

    // From order_locate():
    bool is_from_hub;
    struct model_shape shape;
    char draft_path[PATH_MAX]; // "" for none
    double projector_bytes;
};

// Finds and reads the model, downloading it if need be.
MUST_CHECK status order_locate(struct order *order, struct error *error);

// Starts zeroed, and may be made again.
struct plan {
    const struct order *order;
    struct fleet fleet;
    struct problem problem;
    struct candidate best_of[SPLIT_TENSOR + 1];
    struct error tensor_refusal; // "" unless llama.cpp refuses that split
    struct candidate chosen;
    uint64_t context;
};

// STATUS_NO_MEMORY if the model does not fit.
MUST_CHECK status plan_make(struct plan *plan, const struct order *order, enum absence absence,
                            struct error *error);

// Ends this machine's workers.
void plan_release(struct plan *plan);
