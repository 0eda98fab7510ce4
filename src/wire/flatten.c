#include "wire/flatten.h"

#include <stdlib.h>
#include <string.h>

// A node adds itself, its sources, and the tensor that each of those views.
#define MAX_RECORDS_PER_NODE (2 * (GGML_MAX_SRC + 1))

// An entry of an open-addressed table, live only in the generation that wrote it.
struct seen_tensor {
    const struct ggml_tensor *tensor;
    uint32_t index;
    uint32_t generation;
};

static void begin(struct flattener *flattener, size_t node_count) {
    size_t needed = 2 * MAX_RECORDS_PER_NODE * MAX(node_count, 1);
    if (needed > flattener->seen_capacity || ++flattener->generation == 0) {
        free(flattener->seen);
        flattener->seen_capacity = 64;
        while (flattener->seen_capacity < needed) flattener->seen_capacity *= 2;
        flattener->seen = alloc_zeroed(flattener->seen_capacity, sizeof *flattener->seen);
        flattener->generation = 1;
    }
    flattener->graph.count = 0;
}

static struct seen_tensor *seen_entry(struct flattener *flattener, const struct ggml_tensor *tensor) {
    for (size_t slot = (uintptr_t)tensor / sizeof *tensor;; slot++) {
        struct seen_tensor *entry = &flattener->seen[slot & (flattener->seen_capacity - 1)];
        if (entry->generation != flattener->generation || entry->tensor == tensor) return entry;
    }
}

static bool is_seen(struct flattener *flattener, const struct ggml_tensor *tensor) {
    return seen_entry(flattener, tensor)->generation == flattener->generation;
}

// As seen from the newest record.
static uint64_t reference_to(struct flattener *flattener, const struct ggml_tensor *tensor) {
    return flattener->graph.count - seen_entry(flattener, tensor)->index;
}

static struct tensor_record *newest(struct flattener *flattener) {
    return &flattener->graph.records[flattener->graph.count - 1];
}

// Appends the tensor as a leaf.
static status append(struct flattener *flattener, const struct ggml_tensor *tensor, bool placed,
                     struct error *error) {
    int type = vocabulary_type(flattener->vocabulary, tensor->type);
    if (type == WORD_UNKNOWN) {
        return FAIL(error, STATUS_UNSUPPORTED, "its ggml lacks the type %s", ggml_type_name(tensor->type));
    }
    struct tensor_record record = {.type = (uint64_t)type,
                                   .flags = (uint64_t)(tensor->flags & ~GGML_TENSOR_FLAG_COMPUTE)};
    if (placed && !flattener->locate(tensor, flattener->context, &record.at) && !ggml_is_empty(tensor)) {
        return FAIL(error, STATUS_INVALID, "tensor '%s' is not in this device's memory", tensor->name);
    }
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        record.counts[i] = (uint64_t)tensor->ne[i];
        record.strides[i] = tensor->nb[i];
    }
    struct flat_graph *graph = &flattener->graph;
    if (graph->count == MAX_GRAPH_TENSORS) {
        return FAIL(error, STATUS_TOO_LARGE, "a graph has more than %zu tensors", MAX_GRAPH_TENSORS);
    }
    if (graph->count == flattener->capacity) {
        flattener->capacity = 2 * flattener->capacity + 64;
        graph->records = alloc_resized(graph->records, flattener->capacity * sizeof record);
    }
    *seen_entry(flattener, tensor) =
        (struct seen_tensor){tensor, (uint32_t)graph->count, flattener->generation};
    graph->records[graph->count++] = record;
    return STATUS_OK;
}

static status append_with_origin(struct flattener *flattener, const struct ggml_tensor *tensor, bool placed,
                                 struct error *error) {
    const struct ggml_tensor *origin = placed && !ggml_is_empty(tensor) ? tensor->view_src : NULL;
    if (origin && !is_seen(flattener, origin)) TRY(append(flattener, origin, placed, error));
    TRY(append(flattener, tensor, placed, error));
    if (origin) newest(flattener)->view_of = reference_to(flattener, origin);
    return STATUS_OK;
}

static status append_node(struct flattener *flattener, const struct ggml_tensor *node, bool placed,
                          struct error *error) {
    int32_t parameters[GGML_MAX_OP_PARAMS / sizeof(int32_t)];
    int op = vocabulary_op(flattener->vocabulary, node, parameters);
    if (op == WORD_UNKNOWN) {
        return FAIL(error, STATUS_UNSUPPORTED, "its ggml lacks the op %s", ggml_op_desc(node));
    }
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const struct ggml_tensor *source = node->src[i];
        if (!source || source == node || is_seen(flattener, source)) continue;
        TRY(append_with_origin(flattener, source, placed, error));
    }
    TRY(append_with_origin(flattener, node, placed, error));
    struct tensor_record *record = newest(flattener);
    record->op = (uint64_t)op;
    record->flags = (uint64_t)node->flags;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node->src[i]) record->sources[i] = reference_to(flattener, node->src[i]);
    }
    for (size_t i = 0; i < COUNT_OF(record->parameters); i++) {
        record->parameters[i] = (uint32_t)parameters[2 * i] | (uint64_t)(uint32_t)parameters[2 * i + 1] << 32;
    }
    return STATUS_OK;
}

status flatten_graph(struct flattener *flattener, const struct ggml_cgraph *graph, struct error *error) {
    begin(flattener, (size_t)graph->node_count);
    bool computes = false;
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (node->op == GGML_OP_NONE || !(node->flags & GGML_TENSOR_FLAG_COMPUTE) || ggml_is_empty(node))
            continue;
        if (op_is_layout_only(node->op)) {
            // The scheduler leaves views of other devices' tensors in our slices. Our own stay in the graph
            // because GPU backends match them when they fuse.
            struct location location;
            if (!flattener->locate(node, flattener->context, &location)) continue;
        } else {
            computes = true;
        }
        TRY(append_node(flattener, node, true, error));
        newest(flattener)->use_count = (uint64_t)graph_use_count(graph, node);
    }
    if (!computes) flattener->graph.count = 0;
    return STATUS_OK;
}

status flatten_question(struct flattener *flattener, const struct ggml_tensor *tensor, struct error *error) {
    begin(flattener, 1);
    if (op_is_layout_only(tensor->op)) return append(flattener, tensor, false, error);
    return append_node(flattener, tensor, false, error);
}

status flatten_leaf(struct flattener *flattener, const struct ggml_tensor *tensor, struct error *error) {
    begin(flattener, 1);
    return append(flattener, tensor, true, error);
}

void flattener_free(struct flattener *flattener) {
    flat_graph_free(&flattener->graph);
    free(flattener->seen);
}
