#include "worker/experts/ledger.h"

#include "base/alloc.h"

// The even share, where those that want less than it leave the difference to the rest.
static uint64_t even_share(uint64_t spare_bytes, const struct vram_claim *others, size_t other_count) {
    for (uint64_t share = 0;;) {
        uint64_t left = spare_bytes;
        size_t takers = 1;
        for (size_t i = 0; i < other_count; i++) {
            if (others[i].wanted_bytes > share) {
                takers++;
            } else {
                left -= others[i].wanted_bytes;
            }
        }
        if (left / takers <= share) return share;
        share = left / takers;
    }
}

struct vram_terms ledger_settle(uint64_t budget_bytes, const struct vram_claim *others, size_t other_count,
                                struct vram_claim *own, struct vram_claim request) {
    struct vram_terms terms = {.most_held_bytes = budget_bytes, .most_needed_bytes = budget_bytes};
    for (size_t i = 0; i < other_count; i++) {
        terms.most_held_bytes -= others[i].held_bytes;
        terms.most_needed_bytes -= others[i].needed_bytes;
    }
    if (request.held_bytes > terms.most_held_bytes) request.held_bytes = own->held_bytes;
    request.needed_bytes = MIN(request.needed_bytes, terms.most_needed_bytes);
    *own = request;
    uint64_t spare_bytes = terms.most_needed_bytes - own->needed_bytes;
    terms.expert_bytes = MIN(own->wanted_bytes, even_share(spare_bytes, others, other_count));
    return terms;
}
