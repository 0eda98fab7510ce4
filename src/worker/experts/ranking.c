#include "worker/experts/ranking.h"

#include "base/alloc.h"

#include <math.h>
#include <stdlib.h>

// The weight of the newest token in a share: use is remembered for about its inverse, in tokens.
#define TOKEN_WEIGHT (1.0f / 64)

// A copy to the GPU costs about as much as this many misses, which the newcomer must be expected to save.
#define MISSES_PER_LOAD 3

void ranking_init(struct ranking *ranking, int32_t expert_count) {
    *ranking = (struct ranking){.expert_count = expert_count,
                                .shares = alloc_zeroed(expert_count, sizeof *ranking->shares),
                                .slots = alloc_zeroed(expert_count, sizeof *ranking->slots)};
    ranking_resize(ranking, 0);
}

void ranking_free(struct ranking *ranking) {
    free(ranking->shares);
    free(ranking->slots);
}

void ranking_resize(struct ranking *ranking, int32_t slot_count) {
    ranking->slot_count = slot_count;
    ranking->filled_count = 0;
    for (int32_t expert = 0; expert < ranking->expert_count; expert++) ranking->slots[expert] = NO_SLOT;
}

void ranking_note(struct ranking *ranking, const int32_t *counts, int64_t token_count) {
    float kept = powf(1 - TOKEN_WEIGHT, (float)token_count);
    for (int32_t expert = 0; expert < ranking->expert_count; expert++) {
        float share =
            kept * ranking->shares[expert] + (1 - kept) * (float)counts[expert] / (float)token_count;
        ranking->shares[expert] = share < 1e-12f ? 0 : share; // denormal numbers are slow
    }
    ranking->token_count += (uint64_t)token_count;
}

// Two experts that are used equally differ by this much through chance alone, as a standard deviation.
static float noise(float share, float other_share) {
    return sqrtf((share + other_share) * TOKEN_WEIGHT / 2);
}

int32_t ranking_promote(struct ranking *ranking, bool may_replace) {
    const float *shares = ranking->shares;
    int32_t best = -1;
    int32_t worst = -1;
    for (int32_t expert = 0; expert < ranking->expert_count; expert++) {
        if (ranking->slots[expert] == NO_SLOT) {
            if (best < 0 || shares[expert] > shares[best]) best = expert;
        } else if (worst < 0 || shares[expert] < shares[worst]) {
            worst = expert;
        }
    }
    if (best < 0 || shares[best] == 0) return -1;
    if (ranking->filled_count < ranking->slot_count) {
        ranking->slots[best] = ranking->filled_count++;
        return best;
    }
    if (!may_replace || worst < 0 ||
        shares[best] - shares[worst] < MISSES_PER_LOAD * TOKEN_WEIGHT + noise(shares[best], shares[worst]))
        return -1;
    ranking->slots[best] = ranking->slots[worst];
    ranking->slots[worst] = NO_SLOT;
    return best;
}
