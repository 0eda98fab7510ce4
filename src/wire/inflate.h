// From a flat graph to ggml's tensors, trusting nothing: every type, op, shape, stride, offset and reference
// is checked, and every tensor lies wholly inside one of the device's buffers.
#pragma once

#include "base/ggml_abi.h"
#include "wire/graph.h"

struct buffer_table {
    ggml_backend_buffer_t *buffers; // by handle; an unused handle holds NULL
    size_t count;
    ggml_backend_buffer_t empty; // of size 0, for tensors that have no memory
};

// Starts zeroed. The tensors keep their addresses until it is freed.
struct inflated_graph {
    struct ggml_context *context;
    struct ggml_cgraph *graph;
    struct ggml_tensor *tensors; // one per record
    size_t tensor_count;
};

// With `placed` false the graph is a question: its tensors have no memory, and it must not be run.
MUST_CHECK status inflate_graph(const struct flat_graph *flat, const struct buffer_table *table, bool placed,
                                struct inflated_graph *inflated, struct error *error);

void inflated_graph_free(struct inflated_graph *inflated);

// The buffer that holds `size` bytes at `at`.
MUST_CHECK status buffer_table_find(const struct buffer_table *table, struct location at, uint64_t size,
                                    ggml_backend_buffer_t *buffer, struct error *error);
