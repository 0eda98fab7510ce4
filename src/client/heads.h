// Shares a tied output head among the ranks of a tensor split. ggml would have every rank multiply by the
// whole matrix, and read the first one's result. Here each multiplies by some of its rows, and a read of the
// result collects the parts.
#pragma once

#include "client/transfers.h"

// There is one for each group of ranks. Both calls take `order`.
struct head;
struct head *head_open(uint32_t rank_mask);
void head_close(struct head *head);

// With `order`. Queues one rank's graph, cut down to that rank's rows if it ends in such a product.
MUST_CHECK status head_run(struct head *head, struct remote_device *device, const struct ggml_cgraph *graph,
                           struct error *error);

// With `order`.
void heads_forget(const struct remote_device *device, uint64_t handle);

// As transfer_read(), for any tensor. Sets the ticket of each rank that is asked.
void heads_read(const struct ggml_tensor *tensor, void *data, struct rows rows, uint64_t claimant,
                uint64_t tickets[MAX_DEVICES]);
