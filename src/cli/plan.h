// What `caravan plan` and `caravan serve` share.
#pragma once

#include "cli/command.h"
#include "cluster/plan.h"

#define PLAN_OPTIONS_HELP                                                                                    \
    "MODEL is a GGUF file, any part of a split one, or USER/REPOSITORY[:QUANT] on Hugging Face.\n\n"         \
    "  --rpc HOST:PORT,..   the workers to choose from; by default, all that are found\n"                    \
    "  --no-local           do not use this machine's own CPU and GPUs\n"                                    \
    "  --trusted-fabric     do not encrypt RDMA to workers that also have this option\n"

// Reads the command line, and finds the model. `json` is NULL for a command without that option.
MUST_CHECK status order_read(const struct command *command, int count, char **arguments, struct order *order,
                             bool *json, struct error *error);
