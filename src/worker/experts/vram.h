// A session's memory on one GPU. Every allocation is leased from the supervisor's ledger first.
#pragma once

#include "worker/device.h"

enum vram_purpose { VRAM_NEEDED, VRAM_EXPERTS, VRAM_PURPOSES };

// Set `device` and zero the rest.
struct vram {
    struct device *device;
    uint64_t held_bytes[VRAM_PURPOSES];
    uint64_t awaited_bytes; // needed, and not leased yet
    bool has_reserved;      // those bytes, which then count as held
    uint64_t wanted_bytes;  // for all experts
    struct expert_counts counts;
    struct vram_terms terms; // as last heard
    uint64_t missing_bytes;  // of the budget, because other programs have them
    bool has_looked;
};

// What an allocation takes from the budget: drivers hand out whole pages.
uint64_t vram_cost(uint64_t size);

// Tells the supervisor where we stand, and hears its terms.
void vram_confer(struct vram *vram);

// What could be leased at once, by the last terms.
uint64_t vram_free_bytes(const struct vram *vram);

// Declares a need, for which other sessions give up experts. Once there is room it returns true, and nobody
// can take that room before it is leased.
bool vram_reserve(struct vram *vram, uint64_t bytes);

// Takes from the budget without allocating.
bool vram_lease(struct vram *vram, enum vram_purpose purpose, uint64_t bytes);

// Zeroed memory; NULL if the budget or the GPU has no room.
ggml_backend_buffer_t vram_allocate(struct vram *vram, enum vram_purpose purpose, size_t size);

// Accepts NULL. `size` is what was asked for.
void vram_release(struct vram *vram, enum vram_purpose purpose, ggml_backend_buffer_t buffer, size_t size);
