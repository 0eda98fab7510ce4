// Which of a layer's experts deserve its slots on the GPU. Arithmetic only.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NO_SLOT (-1)

struct ranking {
    int32_t expert_count;
    int32_t slot_count;
    int32_t filled_count; // slots fill in order
    uint64_t token_count;
    float *shares;  // by expert: the fraction of recent tokens that chose it
    int32_t *slots; // by expert
};

void ranking_init(struct ranking *ranking, int32_t expert_count);
void ranking_free(struct ranking *ranking);

// All slots are empty afterwards; what is known of the experts stays.
void ranking_resize(struct ranking *ranking, int32_t slot_count);

// `counts` says how many of a batch's tokens chose each expert.
void ranking_note(struct ranking *ranking, const int32_t *counts, int64_t token_count);

// Gives a slot to the most used expert that has none, and returns that expert: an empty slot if it was used
// at all, or else, if `may_replace`, that of an expert that is used clearly less. Otherwise returns -1.
int32_t ranking_promote(struct ranking *ranking, bool may_replace);
