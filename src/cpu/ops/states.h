// Where a recurrent update finds its states and leaves them. llama.cpp takes them from a cache and copies the
// new ones back, which costs more than the update. So where nothing else can tell, it works in the cache
// itself.
#pragma once

#include "cpu/ops/op.h"

// The sources of the two updates. Values are [rows, heads, tokens, sequences]. A node holds its outputs in
// that shape, and then each head's last state, which has as many rows, each as long as a key.
enum {
    DELTA_QUERIES,
    DELTA_KEYS,
    DELTA_VALUES,
    DELTA_LOG_DECAYS,
    DELTA_RATES,
    DELTA_STATES,
    DELTA_SOURCE_COUNT
};
enum { SCAN_CACHE, SCAN_VALUES, SCAN_STEPS, SCAN_LOG_DECAYS, SCAN_KEYS, SCAN_QUERIES, SCAN_INDICES };

static inline const struct ggml_tensor *update_values(const struct ggml_tensor *node) {
    return node->src[node->op == GGML_OP_SSM_SCAN ? SCAN_VALUES : DELTA_VALUES];
}

// If the step is an update, gives it the copies around it where it can. The plan's steps are [first, end). A
// scan gathers its own states.
void states_merge_copies(const struct ggml_cgraph *graph, const struct step *first, struct step *step,
                         const struct step *end);

struct states {
    const float *before;
    const int32_t *places; // of each sequence's states in `before`, all in range; NULL if they are in order
    float *after;          // may be `before`
};

typedef void update_function(const struct workspace *workspace, const struct ggml_tensor *node,
                             struct states states);

// Runs the update, and whichever of its merged copies this run needs.
MUST_CHECK status states_update(const struct workspace *workspace, const struct step *step,
                                update_function *update, struct error *error);
