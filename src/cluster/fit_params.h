// Asks llama.cpp about a model, through `llama-fit-params`, which builds the model's graphs without loading
// or allocating it. The answers therefore hold for every architecture that llama.cpp knows.
#pragma once

#include "cluster/members.h"
#include "cluster/words.h"

#include <limits.h>
#include <sys/types.h>

struct sizes {
    size_t device_count; // in the order of -dev; a tensor split has one row for all
    struct device_sizes {
        double weight_bytes;
        double cache_bytes;
        double compute_bytes;
    } devices[MAX_DEVICES], host;
};

// Several may be under way at once. Each must be finished.
struct question {
    pid_t process;
    FILE *output;
    FILE *log;
    status outcome;
    struct error error;
};

void question_start(struct question *question, const struct members *members, const struct words *arguments);

// STATUS_UNSUPPORTED, with llama.cpp's reason, if it refuses the model or the arguments.
MUST_CHECK status question_finish(struct question *question, struct sizes *sizes, struct error *error);

// The path of MODEL: a file, or USER/REPOSITORY[:QUANT], which llama.cpp downloads into its cache.
MUST_CHECK status model_locate(const char *model, const char *const *hub_options, char path[PATH_MAX],
                               bool *is_from_hub, struct error *error);
