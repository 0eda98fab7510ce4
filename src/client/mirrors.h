// Matrices that lie whole on several devices. ggml's tensor split does not say which they are, but it writes
// each of them from one source to every device in turn. All calls need `order`.
#pragma once

#include "client/cluster.h"

struct mirror {
    struct mirror *next;
    uint32_t rank_mask;
    struct {
        struct location at;
        uint64_t load_bytes; // what else the device held when the matrix came: its part of the model
    } copies[MAX_DEVICES];
};

// For a write of the whole tensor.
void mirrors_note_write(const struct ggml_tensor *tensor, const void *data);
void mirrors_forget(const struct remote_device *device, uint64_t handle);

// NULL unless the tensor has a copy on exactly those ranks.
const struct mirror *mirrors_find(const struct ggml_tensor *tensor, uint32_t rank_mask);
