// How one GPU's --vram-budget is shared among sessions. What a session cannot do without comes first, and the
// rest is divided evenly among those that have experts to put in it. Arithmetic only.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline uint64_t less(uint64_t amount, uint64_t taken) {
    return amount > taken ? amount - taken : 0;
}

struct expert_options {
    uint64_t vram_budget_bytes; // for each GPU, across all sessions; 0 if GPUs hold whole models
    uint64_t freeze_tokens;     // after so many, no expert takes another's place; 0 for never
};

struct expert_counts {
    uint64_t choices; // of an expert, for a token, in a layer
    uint64_t hits;    // those that the GPU computed
    uint64_t loads;   // of an expert to the GPU
};

// A session's standing on one GPU.
struct vram_claim {
    uint64_t held_bytes;   // allocated, or about to be
    uint64_t needed_bytes; // for everything but experts, whether held yet or not
    uint64_t wanted_bytes; // for all its experts
    struct expert_counts counts;
};

struct vram_terms {
    uint64_t most_held_bytes;   // what the others do not hold
    uint64_t most_needed_bytes; // what they do not need
    uint64_t expert_bytes;      // its share of what nobody needs
};

// Replaces `own` with `request`, but raises neither its holding nor its need past the terms.
struct vram_terms ledger_settle(uint64_t budget_bytes, const struct vram_claim *others, size_t other_count,
                                struct vram_claim *own, struct vram_claim request);
