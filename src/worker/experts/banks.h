// A bank is the experts of one layer. All of them stay in RAM, and it has slots on the GPU for copies of
// some. Every bank gets slots for about the same fraction of its experts.
#pragma once

#include "worker/experts/ranking.h"
#include "worker/experts/tiers.h"

// One matrix, or one bias, of every expert.
struct stack {
    struct ggml_tensor in_ram;
    struct ggml_tensor on_gpu; // one for each slot
    int axis;                  // that counts the experts
};

struct bank {
    struct bank *next;
    struct ranking ranking;
    struct stack *stacks;
    size_t stack_count;
    ggml_backend_buffer_t memory;
    size_t size;
    int32_t planned_slots;
    bool has_run;
};

// The bank that has all these stacks, or NULL.
struct bank *banks_find(const struct tiers *tiers, const struct stack *stacks, size_t count);

// Unless there is such a bank, makes one of the stacks and of the banks that have some of them.
void banks_gather(struct tiers *tiers, const struct stack *stacks, size_t count);

// The bank's stack for a tensor in RAM, or NULL.
struct stack *bank_stack(const struct bank *bank, const struct ggml_tensor *tensor);

// Drops the banks that overlap bytes which are about to change.
void banks_forget(struct tiers *tiers, const uint8_t *address, size_t size);

// Each refits the slots to the session's share by the last terms, if it calls for fewer or for more.
void banks_shrink(struct tiers *tiers);
void banks_grow(struct tiers *tiers);

// Whether every expert is on the GPU, in the slot of its own number.
static inline bool bank_is_complete(const struct bank *bank) {
    return bank->ranking.slot_count == bank->ranking.expert_count;
}

// Fills empty slots, and replaces at most so many experts. The GPU must have no work queued on this bank.
void bank_adapt(struct tiers *tiers, struct bank *bank, int64_t replacements);
