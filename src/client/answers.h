// What a device has said about ops and tensor sizes, remembered so that building a graph costs no trips once
// warm.
//
// A yes covers the whole kind of node: its op, types and parameters, whatever its shape. If the device later
// refuses some shape of it, the worker runs that node on its CPU. A no covers only the shape that was asked
// about.
#pragma once

#include "base/bytes.h"

#include <ggml.h>

#define ANSWER_BUCKETS 1024

struct remote_device;

struct answer {
    bool supported;
    uint64_t alloc_size;
};

// Starts zeroed.
struct answers {
    struct remembered *buckets[ANSWER_BUCKETS];
    size_t count;
    struct writer key;
};

// These take `order` themselves, and end the program if the worker cannot be asked.
bool answers_supports_op(struct remote_device *device, const struct ggml_tensor *node);
size_t answers_alloc_size(struct remote_device *device, const struct ggml_tensor *tensor);
