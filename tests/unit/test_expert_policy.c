// The arithmetic of --vram-budget: how sessions share it, and which experts get its slots.
#include "base/alloc.h"
#include "check.h"
#include "worker/experts/ledger.h"
#include "worker/experts/ranking.h"

#include <string.h>

enum { BUDGET = 1000, SESSIONS = 5 };

static struct vram_terms settle(struct vram_claim *claims, size_t own, struct vram_claim request) {
    struct vram_claim others[SESSIONS];
    memcpy(others, claims, sizeof others);
    others[own] = others[SESSIONS - 1];
    return ledger_settle(BUDGET, others, SESSIONS - 1, &claims[own], request);
}

static void test_no_requests_exceed_the_budget(void) {
    uint64_t seed = 1;
    struct vram_claim claims[SESSIONS] = {0};
    for (int round = 0; round < 20000; round++) {
        struct vram_claim request = {.held_bytes = random_next(&seed) % 500,
                                     .needed_bytes = random_next(&seed) % 300,
                                     .wanted_bytes = random_next(&seed) % 500};
        size_t own = random_next(&seed) % SESSIONS;
        struct vram_terms terms = settle(claims, own, request);
        CHECK((claims[own].held_bytes == request.held_bytes) >=
              (request.held_bytes <= terms.most_held_bytes));
        uint64_t held = 0;
        uint64_t promised = 0;
        for (size_t i = 0; i < SESSIONS; i++) {
            held += claims[i].held_bytes;
            promised += claims[i].needed_bytes + settle(claims, i, claims[i]).expert_bytes;
        }
        CHECK(held <= BUDGET && promised <= BUDGET);
    }
}

static void test_what_one_session_does_not_want_goes_to_the_others(void) {
    struct vram_claim claims[SESSIONS] = {{.needed_bytes = 100, .wanted_bytes = 2000},
                                          {.needed_bytes = 50, .wanted_bytes = 50},
                                          {.needed_bytes = 200, .wanted_bytes = 900}};
    CHECK(settle(claims, 0, claims[0]).expert_bytes == 300);
    CHECK(settle(claims, 1, claims[1]).expert_bytes == 50);
    CHECK(settle(claims, 2, claims[2]).expert_bytes == 300);
}

enum { EXPERTS = 16, SLOTS = 4 };

// Each token chooses one of so many experts. Returns the number of loads.
static int feed(struct ranking *ranking, uint64_t *seed, int first, int count, int tokens) {
    int loads = 0;
    while (tokens--) {
        int32_t counts[EXPERTS] = {0};
        counts[first + random_between(seed, 0, count - 1)] = 1;
        ranking_note(ranking, counts, 1);
        loads += ranking_promote(ranking, true) >= 0;
    }
    return loads;
}

static void test_slots_follow_use_but_not_chance(void) {
    uint64_t seed = 2;
    struct ranking ranking;
    ranking_init(&ranking, EXPERTS);
    ranking_resize(&ranking, SLOTS);
    CHECK(ranking_promote(&ranking, true) < 0);
    for (int first = 0; first < EXPERTS; first += SLOTS) {
        CHECK(feed(&ranking, &seed, first, SLOTS, 200) == SLOTS);
        unsigned taken = 0;
        for (int i = 0; i < EXPERTS; i++) {
            CHECK((ranking.slots[i] != NO_SLOT) == (i >= first && i < first + SLOTS));
            if (ranking.slots[i] != NO_SLOT) taken |= 1u << ranking.slots[i];
        }
        CHECK(taken == (1u << SLOTS) - 1);
    }
    CHECK(feed(&ranking, &seed, 0, EXPERTS, 10000) < 200);
    ranking_free(&ranking);
}

int main(void) {
    test_no_requests_exceed_the_budget();
    test_what_one_session_does_not_want_goes_to_the_others();
    test_slots_follow_use_but_not_chance();
    return 0;
}
