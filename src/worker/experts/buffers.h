// The client's buffers under --vram-budget. Each is a mapping in RAM, whose addresses its tensors have, and
// of which stretches have moved to the GPU. ggml's reads and writes find every byte wherever it is.
#pragma once

#include "worker/experts/tiers.h"

// What leaves the GPU first when it is full comes last.
enum slab_rank { SLAB_RESULTS, SLAB_WEIGHTS, SLAB_CACHE };

// One allocation on the GPU, for stretches of one buffer.
struct slab {
    struct slab *next;
    ggml_backend_buffer_t owner;
    ggml_backend_buffer_t memory;
    size_t size;
    enum slab_rank rank;
};

static inline bool tensor_overlaps(const struct ggml_tensor *tensor, const void *address, size_t size) {
    uintptr_t start = (uintptr_t)tensor->data;
    return start < (uintptr_t)address + size && (uintptr_t)address < start + ggml_nbytes(tensor);
}

// ggml frees it. The pages, from host_pages_map_huge(), remain the caller's.
ggml_backend_buffer_t tiered_buffer_new(struct tiers *tiers, uint8_t *pages, size_t size);

// Each returns false if the GPU has no room. Tensors must be disjoint, in RAM and of one buffer.
bool tiered_buffer_lift(ggml_backend_buffer_t buffer);
bool tiered_tensors_lift(const struct ggml_tensor *const *tensors, size_t count, enum slab_rank rank);

// What tiered_tensors_lift() allocates for a tensor.
size_t tiered_tensor_room(const struct device *device, const struct ggml_tensor *tensor);

// Brings its stretches back to RAM, and frees it.
void slab_evict(struct slab *slab);

bool tiered_buffer_is_lifted(ggml_backend_buffer_t buffer);
bool tiered_tensor_is_in_ram(const struct ggml_tensor *tensor);

// If the tensor lies on the GPU in one piece, with any padding that it needs, points `twin` there.
bool tiered_tensor_locate(const struct ggml_tensor *tensor, struct ggml_tensor *twin);

// For a node that runs on the CPU. The first makes a tensor's address hold its bytes, wherever they live; the
// second makes what was written there count.
void tiered_tensor_fetch(const struct ggml_tensor *tensor);
void tiered_tensor_commit(const struct ggml_tensor *tensor);
