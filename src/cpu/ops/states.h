// llama.cpp gathers a recurrent layer's states from its cache, updates them, and copies them back. The two
// copies cost more than the update, so where nothing else can tell, the update works in the cache itself.
#pragma once

#include "cpu/ops/op.h"

// The update reads contiguous states from this source, and leaves the new ones at the end of its node.
#define STATES_SOURCE 5

// Gives the update the GET_ROWS before it and the CPY after it, if it can do their work. The plan's steps are
// [first, end).
void states_merge_copies(const struct ggml_cgraph *graph, const struct step *first, struct step *update,
                         const struct step *end);

struct states {
    const float *before;
    float *after; // may be `before`
};

// For one run of the update. If the states cannot be read where they are, this gathers them.
MUST_CHECK status states_find(const struct workspace *workspace, const struct step *update,
                              struct states *states, struct error *error);
