// Turns a placement into llama.cpp's flags.
#pragma once

#include "cluster/plan.h"

// Only the workers that take part are listed, so devices are numbered afresh.
struct seating {
    struct members members;
    bool needs_local_worker;     // after the members
    char names[MAX_DEVICES][64]; // by stage
};

// `for_user` seats this machine's devices as `caravan run` can, rather than on the plan's own workers.
struct seating seating_of(const struct fleet *fleet, const struct placement *placement, bool for_user);

// -dev, -sm, -ts and -ngl.
void seating_add_flags(const struct seating *seating, const struct placement *placement, unsigned layer_count,
                       struct words *words);

// The device for a named projector; llama.cpp has no option for it.
#define PROJECTOR_VARIABLE "MTMD_BACKEND_DEVICE"

// llama-server and its arguments, the user's last.
void plan_add_server(const struct plan *plan, const struct seating *seating, struct words *words);

// The whole command that does what `caravan serve` would.
void plan_add_equivalent(const struct plan *plan, struct words *words);
