// Searches for the placement that `cost` predicts to be best.
#pragma once

#include "cluster/cost.h"

struct candidate {
    struct placement placement; // of no stages if there is none
    struct estimate estimate;
};

static inline bool candidate_fits(const struct candidate *candidate) {
    return candidate->placement.count && candidate->estimate.missing_bytes == 0;
}

// Lower is better: the time for a generated token and for half a prompt token, with a surcharge for each
// device, since one that gains next to nothing is one more that can fail.
double candidate_score(const struct candidate *candidate);

// One that fits beats any that does not, and of those the nearest to fitting wins.
bool candidate_beats(const struct candidate *candidate, const struct candidate *rival);

// The best of one kind of split. SPLIT_NONE has one device, and the others at least two.
struct candidate placement_search(const struct problem *problem, enum split split);
