// From ggml's tensors to a flat graph, in the worker's numbering. Only the given nodes and what they read
// directly are recorded; nothing is walked further back.
#pragma once

#include "base/ggml_abi.h"
#include "wire/graph.h"
#include "wire/vocabulary.h"

// Says where a tensor lies on the device in question; false if it lies elsewhere or nowhere.
typedef bool tensor_locator(const struct ggml_tensor *tensor, const void *context, struct location *location);

// Set the first three members and zero the rest. `graph` is reused by each call.
struct flattener {
    const struct vocabulary *vocabulary;
    tensor_locator *locate;
    const void *context;
    struct flat_graph graph;
    size_t capacity;
    struct seen_tensor *seen;
    size_t seen_capacity;
    uint32_t generation;
};

// The nodes that have something to compute or describe memory on this device. The result may be empty.
MUST_CHECK status flatten_graph(struct flattener *flattener, const struct ggml_cgraph *graph,
                                struct error *error);

// One tensor as the last record, after its sources, with no locations: the subject of a question.
MUST_CHECK status flatten_question(struct flattener *flattener, const struct ggml_tensor *tensor,
                                   struct error *error);

// One placed tensor as a leaf.
MUST_CHECK status flatten_leaf(struct flattener *flattener, const struct ggml_tensor *tensor,
                               struct error *error);

void flattener_free(struct flattener *flattener);
