#include "worker/experts/banks.h"

#include "worker/experts/buffers.h"
#include "worker/session.h"

#include <stdlib.h>
#include <string.h>

static int32_t expert_count_of(const struct stack *stack) {
    return (int32_t)stack->in_ram.ne[stack->axis];
}

// Shapes the stacks' copies for so many slots, and returns the size of them all.
static size_t shape_slots(const struct tiers *tiers, struct stack *stacks, size_t count, int32_t slot_count) {
    size_t size = 0;
    for (struct stack *stack = stacks; stack < stacks + count; stack++) {
        struct ggml_tensor *copy = &stack->on_gpu;
        *copy = stack->in_ram;
        copy->buffer = NULL;
        copy->ne[stack->axis] = slot_count;
        for (int i = stack->axis + 1; i < GGML_MAX_DIMS; i++) copy->nb[i] = copy->nb[i - 1] * copy->ne[i - 1];
        size += tiered_tensor_room(tiers->device, copy);
    }
    return size;
}

static uint64_t cost_of_slots(const struct tiers *tiers, const struct bank *bank, int32_t slot_count) {
    size_t size = 0;
    for (size_t i = 0; slot_count && i < bank->stack_count; i++) {
        struct stack trial = bank->stacks[i];
        size += shape_slots(tiers, &trial, 1, slot_count);
    }
    return vram_cost(size);
}

static void load(struct tiers *tiers, struct bank *bank, int32_t expert) {
    struct writer *staging = &tiers->device->staging;
    for (struct stack *stack = bank->stacks; stack < bank->stacks + bank->stack_count; stack++) {
        size_t size = stack->in_ram.nb[stack->axis];
        staging->size = 0;
        uint8_t *bytes = write_span(staging, size);
        engine_read(tiers->engine, (const uint8_t *)stack->in_ram.data + expert * size, size, bytes);
        ggml_backend_tensor_set(&stack->on_gpu, bytes, bank->ranking.slots[expert] * size, size);
    }
    tiers->vram.counts.loads++;
}

static void close_slots(struct tiers *tiers, struct bank *bank) {
    vram_release(&tiers->vram, VRAM_EXPERTS, bank->memory, bank->size);
    bank->memory = NULL;
    ranking_resize(&bank->ranking, 0);
    tiers->generation++;
}

static bool open_slots(struct tiers *tiers, struct bank *bank, int32_t slot_count) {
    bank->size = shape_slots(tiers, bank->stacks, bank->stack_count, slot_count);
    bank->memory = vram_allocate(&tiers->vram, VRAM_EXPERTS, bank->size);
    if (!bank->memory) return false;
    ggml_backend_buffer_set_usage(bank->memory, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    uint8_t *address = ggml_backend_buffer_get_base(bank->memory);
    for (struct stack *stack = bank->stacks; stack < bank->stacks + bank->stack_count; stack++) {
        stack->on_gpu.data = NULL;
        if (ggml_backend_tensor_alloc(bank->memory, &stack->on_gpu, address) != GGML_STATUS_SUCCESS) {
            close_slots(tiers, bank);
            return false;
        }
        address += tiered_tensor_room(tiers->device, &stack->on_gpu);
    }
    ranking_resize(&bank->ranking, slot_count);
    while (bank_is_complete(bank) && bank->ranking.filled_count < slot_count) {
        int32_t expert = bank->ranking.filled_count++;
        bank->ranking.slots[expert] = expert;
        load(tiers, bank, expert);
    }
    tiers->generation++;
    return true;
}

// Deals slots out in rounds, so that a small change of room changes few banks.
static void plan_slots(struct tiers *tiers, uint64_t room_bytes) {
    int64_t rounds = 0;
    for (struct bank *bank = tiers->banks; bank; bank = bank->next) {
        bank->planned_slots = 0;
        rounds = MAX(rounds, bank->ranking.expert_count);
    }
    for (int64_t round = 1; round <= rounds; round++) {
        for (struct bank *bank = tiers->banks; bank; bank = bank->next) {
            int32_t slots = (int32_t)(round * bank->ranking.expert_count / rounds);
            uint64_t more =
                cost_of_slots(tiers, bank, slots) - cost_of_slots(tiers, bank, bank->planned_slots);
            if (more > room_bytes) continue;
            room_bytes -= more;
            bank->planned_slots = slots;
        }
    }
}

static void refit(struct tiers *tiers, uint64_t room_bytes) {
    plan_slots(tiers, room_bytes);
    tiers->banks_fitted_bytes = room_bytes;
    for (struct bank *bank = tiers->banks; bank; bank = bank->next) {
        if (bank->memory && bank->planned_slots != bank->ranking.slot_count) close_slots(tiers, bank);
    }
    double slot_count = 0;
    double expert_count = 0;
    for (struct bank *bank = tiers->banks; bank; bank = bank->next) {
        // Another session may have been quicker.
        if (!bank->memory && bank->planned_slots && !open_slots(tiers, bank, bank->planned_slots))
            tiers->banks_fitted_bytes = UINT64_MAX;
        slot_count += bank->ranking.slot_count;
        expert_count += bank->ranking.expert_count;
    }
    tiers->slot_fraction = slot_count / expert_count;
}

// Its share, as far as the other sessions have made room for it.
static uint64_t room_for_slots(const struct vram *vram) {
    return MIN(vram->terms.expert_bytes, vram->held_bytes[VRAM_EXPERTS] + vram_free_bytes(vram));
}

void banks_shrink(struct tiers *tiers) {
    const struct vram *vram = &tiers->vram;
    if (vram->held_bytes[VRAM_EXPERTS] > vram->terms.expert_bytes) refit(tiers, room_for_slots(vram));
}

void banks_grow(struct tiers *tiers) {
    uint64_t room_bytes = room_for_slots(&tiers->vram);
    if (tiers->banks && room_bytes != tiers->banks_fitted_bytes) refit(tiers, room_bytes);
}

static void note_change(struct tiers *tiers) {
    tiers->vram.wanted_bytes = 0;
    for (const struct bank *bank = tiers->banks; bank; bank = bank->next)
        tiers->vram.wanted_bytes += cost_of_slots(tiers, bank, bank->ranking.expert_count);
    tiers->banks_fitted_bytes = UINT64_MAX;
    tiers->generation++;
    vram_confer(&tiers->vram);
}

static void drop(struct tiers *tiers, struct bank **place) {
    struct bank *bank = *place;
    *place = bank->next;
    close_slots(tiers, bank);
    ranking_free(&bank->ranking);
    free(bank->stacks);
    free(bank);
    note_change(tiers);
}

static bool overlaps(const struct bank *bank, const uint8_t *address, size_t size) {
    for (const struct stack *stack = bank->stacks; stack < bank->stacks + bank->stack_count; stack++) {
        if (tensor_overlaps(&stack->in_ram, address, size)) return true;
    }
    return false;
}

void banks_forget(struct tiers *tiers, const uint8_t *address, size_t size) {
    for (struct bank **place = &tiers->banks; *place;) {
        if (overlaps(*place, address, size)) {
            drop(tiers, place);
        } else {
            place = &(*place)->next;
        }
    }
}

struct stack *bank_stack(const struct bank *bank, const struct ggml_tensor *tensor) {
    for (struct stack *stack = bank->stacks; stack < bank->stacks + bank->stack_count; stack++) {
        const struct ggml_tensor *known = &stack->in_ram;
        if (known->data == tensor->data && known->type == tensor->type && ggml_are_same_shape(known, tensor))
            return stack;
    }
    return NULL;
}

static void add_stacks(struct bank *bank, const struct stack *stacks, size_t count) {
    bank->stacks = alloc_resized(bank->stacks, (bank->stack_count + count) * sizeof *stacks);
    for (size_t i = 0; i < count; i++) {
        if (!bank_stack(bank, &stacks[i].in_ram)) bank->stacks[bank->stack_count++] = stacks[i];
    }
}

static size_t count_held(const struct bank *bank, const struct stack *stacks, size_t count) {
    size_t held = 0;
    for (size_t i = 0; i < count; i++) held += bank_stack(bank, &stacks[i].in_ram) != NULL;
    return held;
}

struct bank *banks_find(const struct tiers *tiers, const struct stack *stacks, size_t count) {
    struct bank *bank = tiers->banks;
    while (bank && count_held(bank, stacks, count) < count) bank = bank->next;
    return bank;
}

void banks_gather(struct tiers *tiers, const struct stack *stacks, size_t count) {
    if (banks_find(tiers, stacks, count)) return;
    struct bank *bank = alloc_zeroed(1, sizeof *bank);
    ranking_init(&bank->ranking, expert_count_of(stacks));
    add_stacks(bank, stacks, count);
    struct bank **place = &tiers->banks;
    while (*place) {
        if (count_held(*place, stacks, count)) {
            add_stacks(bank, (*place)->stacks, (*place)->stack_count);
            drop(tiers, place);
        } else {
            place = &(*place)->next;
        }
    }
    *place = bank;
    note_change(tiers);
}

void bank_adapt(struct tiers *tiers, struct bank *bank, int64_t replacements) {
    struct ranking *ranking = &bank->ranking;
    uint64_t freeze_tokens = session.config.experts.freeze_tokens;
    if (freeze_tokens && ranking->token_count > freeze_tokens) replacements = 0;
    for (;;) {
        bool is_full = ranking->filled_count == ranking->slot_count;
        int32_t expert = ranking_promote(ranking, replacements > 0);
        if (expert < 0) return;
        load(tiers, bank, expert);
        replacements -= is_full;
    }
}
