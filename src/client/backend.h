// ggml's devices and backends, for a worker's device.
//
// Writes are copied when they are made and every stream is ordered, so the only thing that a caller can wait
// for is a read. Synchronising, and events, wait for those alone; that is what lets micro-batches overlap.
#pragma once

#include "client/cluster.h"

// A device's context is its `struct remote_device`.
extern const struct device_methods remote_device_methods;

// NULL if the backend is not one of ours.
struct remote_device *backend_device(ggml_backend_t backend);

// For a backend of ours in a tensor split. The head must last for as long as the backend computes.
struct head;
void backend_share_head(ggml_backend_t backend, struct head *head);
