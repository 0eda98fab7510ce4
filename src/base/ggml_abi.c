#include "base/ggml_abi.h"

#include <string.h>

static bool slot_occupied(const struct ggml_cgraph *graph, size_t slot) {
    return graph->visited.occupied[slot / 32] >> slot % 32 & 1;
}

// The slot that holds `tensor` or would take it, probed in ggml's order; the table's size if it is full.
static size_t slot_of(const struct ggml_cgraph *graph, const struct ggml_tensor *tensor) {
    size_t size = graph->visited.size;
    for (size_t step = 0; step < size; step++) {
        size_t slot = (((uintptr_t)tensor >> 4) + step) % size;
        if (!slot_occupied(graph, slot) || graph->visited.keys[slot] == tensor) return slot;
    }
    return size;
}

int32_t graph_use_count(const struct ggml_cgraph *graph, const struct ggml_tensor *tensor) {
    size_t slot = slot_of(graph, tensor);
    return slot < graph->visited.size && slot_occupied(graph, slot) ? graph->use_counts[slot] : 0;
}

void graph_set_use_count(struct ggml_cgraph *graph, struct ggml_tensor *tensor, int32_t count) {
    size_t slot = slot_of(graph, tensor);
    if (slot == graph->visited.size) return;
    graph->visited.occupied[slot / 32] |= 1u << slot % 32;
    graph->visited.keys[slot] = tensor;
    graph->use_counts[slot] = count;
}

struct ggml_cgraph graph_slice(const struct ggml_cgraph *graph, int first, int count) {
    return (struct ggml_cgraph){.node_count = count,
                                .nodes = graph->nodes + first,
                                .use_counts = graph->use_counts,
                                .visited = graph->visited};
}

static bool graph_layout_matches(void) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = 16384, .no_alloc = true});
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 4, false);
    struct ggml_tensor *leaf = ggml_new_tensor_1d(context, GGML_TYPE_F32, 3);
    struct ggml_tensor *gated = ggml_swiglu_split(context, leaf, leaf);
    ggml_build_forward_expand(graph, gated);
    // GLU closes the op list, so its number moves whenever an op is added.
    bool matches = gated->op == GGML_OP_GLU && gated->src[1] == leaf && gated->name == ggml_get_name(gated) &&
                   graph->capacity == 4 && graph->node_count == 1 && graph->leaf_count == 1 &&
                   graph->nodes == ggml_graph_nodes(graph) && graph->leaves[0] == leaf &&
                   graph_use_count(graph, leaf) == 2 && graph->uid == 0;
    ggml_free(context);
    return matches;
}

static bool buffer_layout_matches(void) {
    ggml_backend_buffer_type_t type = ggml_backend_cpu_buffer_type();
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, 192);
    if (!buffer) return false;
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    bool matches = buffer->type == type && buffer->size == 192 &&
                   buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
                   buffer->methods.base(buffer) == ggml_backend_buffer_get_base(buffer) &&
                   type->methods.alignment(type) == ggml_backend_buft_get_alignment(type);
    ggml_backend_buffer_free(buffer);
    return matches;
}

// A table that has grown moves the members after it. The second element keeps such a read within bounds.
static bool buffer_type_layout_matches(ggml_backend_dev_t cpu) {
    struct ggml_backend_buffer_type types[2] = {{.device = cpu}};
    return ggml_backend_buft_get_device(types) == cpu;
}

static bool backend_layout_matches(ggml_backend_dev_t cpu) {
    if (cpu->registry != ggml_backend_dev_backend_reg(cpu)) return false;
    ggml_backend_t backend = ggml_backend_dev_init(cpu, NULL);
    bool matches = backend && backend->device == cpu && backend->guid == ggml_backend_guid(backend);
    ggml_backend_free(backend);
    return matches;
}

status ggml_abi_check(struct error *error) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!cpu) return FAIL(error, STATUS_UNSUPPORTED, "it has no CPU backend loaded");
    // The version goes first: the other checks call through the tables.
    int version = ggml_backend_dev_backend_reg(cpu)->api_version;
    if (version != GGML_ABI_VERSION) {
        return FAIL(error, STATUS_UNSUPPORTED, "its backend API is version %d, not %d", version,
                    GGML_ABI_VERSION);
    }
    if (buffer_type_layout_matches(cpu) && graph_layout_matches() && buffer_layout_matches() &&
        backend_layout_matches(cpu)) {
        return STATUS_OK;
    }
    return FAIL(error, STATUS_UNSUPPORTED,
                "its ops or its internal tables are not those that Caravan expects");
}
