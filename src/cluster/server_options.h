// What a plan must know of the user's arguments for llama-server, and of the variables that stand for them.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_RELAYED_ARGUMENTS 64

enum split { SPLIT_ANY, SPLIT_NONE, SPLIT_LAYER, SPLIT_TENSOR };

extern const char *const split_names[];

// Ends with NULL.
struct relayed {
    size_t count;
    const char *arguments[MAX_RELAYED_ARGUMENTS + 1];
};

// It borrows the arguments' texts.
struct server_options {
    const char *const *arguments; // all of them, ending with NULL
    struct relayed sizing;        // those that change a buffer's size and are not listed below
    struct relayed fetching;      // those for the model hub
    enum split split;
    bool has_context;
    uint64_t context; // 0 is the model's own
    uint64_t slots;
    bool is_cache_unified;
    uint64_t batch;
    uint64_t micro_batch;
    uint64_t offloaded_layers;
    const char *draft;
    const char *projector;
};

// Refuses the options that would overrule a plan.
MUST_CHECK status server_options_read(const char *const *arguments, struct server_options *options,
                                      struct error *error);
