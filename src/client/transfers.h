// Moves tensor data: to a device, from one, and between two. Each call takes `order` itself. Writes and
// copies take effect at their place in the streams and are never waited for.
#pragma once

#include "client/cluster.h"

// `count` pieces of `size` bytes, starting `offset` bytes into the tensor.
struct rows {
    size_t offset;
    size_t size;
    size_t count;
    size_t tensor_stride;
    size_t host_stride;
};

// The data is copied before this returns.
void transfer_write(const struct ggml_tensor *tensor, const void *data, struct rows rows);

// Returns the ticket for transfer_await(). See `struct destination` for `claimant`.
uint64_t transfer_read(const struct ggml_tensor *tensor, void *data, struct rows rows, uint64_t claimant);

// Ends the program if the data can never come: the caller would go on with stale bytes.
void transfer_await(struct remote_device *device, uint64_t ticket);

// False unless both tensors are on our devices.
bool transfer_copy(const struct ggml_tensor *from, const struct ggml_tensor *to);
