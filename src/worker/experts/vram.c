#include "worker/experts/vram.h"

#include "worker/session.h"

#define LARGE_PAGE_BYTES (2 * MIB)
#define SMALL_PAGE_BYTES (4 * KIB)

uint64_t vram_cost(uint64_t size) {
    return GGML_PAD(size, size > LARGE_PAGE_BYTES / 2 ? LARGE_PAGE_BYTES : SMALL_PAGE_BYTES);
}

static uint64_t held(const struct vram *vram) {
    uint64_t reserved = vram->has_reserved ? vram->awaited_bytes : 0;
    return vram->held_bytes[VRAM_NEEDED] + vram->held_bytes[VRAM_EXPERTS] + reserved;
}

// Whether the supervisor accepts what we hold.
static bool claim(struct vram *vram) {
    uint64_t needed = vram->held_bytes[VRAM_NEEDED] + vram->awaited_bytes;
    struct lease_request request = {.device = vram->device->index,
                                    .about_vram = true,
                                    .vram = {held(vram), needed, vram->wanted_bytes, vram->counts}};
    struct lease_answer answer = session_ask(request);
    if (!answer.granted) return false; // the session is ending
    struct vram_terms terms = answer.vram;
    if (!vram->has_looked) {
        size_t free_bytes = 0;
        size_t total_bytes = 0;
        ggml_backend_dev_memory(vram->device->handle, &free_bytes, &total_bytes);
        vram->missing_bytes = less(terms.most_held_bytes, free_bytes);
        vram->has_looked = true;
    }
    uint64_t most_needed = less(terms.most_needed_bytes, vram->missing_bytes);
    vram->terms = (struct vram_terms){less(terms.most_held_bytes, vram->missing_bytes), most_needed,
                                      MIN(terms.expert_bytes, less(most_needed, needed))};
    return held(vram) <= vram->terms.most_held_bytes;
}

void vram_confer(struct vram *vram) {
    claim(vram);
}

uint64_t vram_free_bytes(const struct vram *vram) {
    return less(vram->terms.most_held_bytes, held(vram));
}

bool vram_reserve(struct vram *vram, uint64_t bytes) {
    vram->awaited_bytes = bytes;
    vram->has_reserved = true;
    vram->has_reserved = claim(vram);
    if (!vram->has_reserved) vram_confer(vram);
    return vram->has_reserved;
}

static void give_back(struct vram *vram, enum vram_purpose purpose, uint64_t bytes) {
    vram->held_bytes[purpose] -= bytes;
    vram_confer(vram);
}

bool vram_lease(struct vram *vram, enum vram_purpose purpose, uint64_t bytes) {
    uint64_t awaited = vram->awaited_bytes;
    vram->held_bytes[purpose] += bytes;
    if (purpose == VRAM_NEEDED) vram->awaited_bytes = less(awaited, bytes);
    if (claim(vram)) return true;
    vram->awaited_bytes = awaited;
    give_back(vram, purpose, bytes);
    return false;
}

ggml_backend_buffer_t vram_allocate(struct vram *vram, enum vram_purpose purpose, size_t size) {
    uint64_t cost = vram_cost(size);
    if (!vram_lease(vram, purpose, cost)) return NULL;
    ggml_backend_buffer_t buffer = device_new_gpu_buffer(vram->device, size);
    if (buffer) return buffer;
    // The GPU is fuller than it said, so what we hold now is all that there is.
    vram->has_reserved = false;
    vram->missing_bytes += vram_free_bytes(vram) + cost;
    give_back(vram, purpose, cost);
    return NULL;
}

void vram_release(struct vram *vram, enum vram_purpose purpose, ggml_backend_buffer_t buffer, size_t size) {
    if (!buffer) return;
    ggml_backend_buffer_free(buffer);
    give_back(vram, purpose, vram_cost(size));
}
