#include "worker/graphs.h"

#include "base/log.h"
#include "wire/op_rules.h"
#include "worker/detour.h"
#include "worker/experts/plan.h"

#include <inttypes.h>
#include <stdlib.h>

// Nodes for a ggml backend in one call, or one node that takes a detour.
struct stage {
    struct ggml_cgraph nodes;
    bool detours;
};

struct kept_graph {
    struct flat_graph flat; // the base for patches
    struct inflated_graph inflated;
    struct index_inputs *index_inputs; // NULL on a CPU, whose kernels check their own
    struct engine_plan *plan;
    struct tiered_plan *tiered_plan;
    struct stage *stages;
    size_t stage_count;
};

static void kept_graph_free(struct kept_graph *kept) {
    engine_plan_free(kept->plan);
    tiered_plan_free(kept->tiered_plan);
    free(kept->stages);
    free(kept->index_inputs);
    inflated_graph_free(&kept->inflated);
    flat_graph_free(&kept->flat);
    free(kept);
}

static status check_padding(const struct device *device, const struct inflated_graph *inflated,
                            struct error *error) {
    for (size_t i = 0; i < inflated->tensor_count; i++) {
        const struct ggml_tensor *tensor = &inflated->tensors[i];
        if (!tensor->view_src && tensor_may_be_padded(tensor) && !device_has_room(device, tensor)) {
            return FAIL(error, STATUS_INVALID, "tensor %zu of a graph has no room for the device's padding",
                        i);
        }
    }
    return STATUS_OK;
}

static status prepare(struct device *device, struct kept_graph *kept, struct error *error) {
    struct ggml_cgraph *graph = kept->inflated.graph;
    if (device->description->pads_tensors) TRY(check_padding(device, &kept->inflated, error));
    if (!device->description->is_cpu) kept->index_inputs = index_inputs_find(&kept->inflated);
    if (device->tiers) {
        kept->tiered_plan = tiered_plan_new(device->tiers, &kept->inflated);
        return STATUS_OK;
    }
    for (int i = 0; i < graph->node_count; i++) {
        bool detours = !detour_is_needless(device, graph->nodes[i]);
        if (detours) {
            TRY(detour_check(device, graph->nodes[i], error));
            LOG_DEBUG("%s refuses a %s node; it runs on the CPU", device->description->name,
                      ggml_op_desc(graph->nodes[i]));
        }
        if (detours || i == 0 || kept->stages[kept->stage_count - 1].detours) {
            kept->stages = alloc_resized(kept->stages, (kept->stage_count + 1) * sizeof *kept->stages);
            kept->stages[kept->stage_count] = (struct stage){graph_slice(graph, i, 0), detours};
            kept->stages[kept->stage_count++].nodes.uid = device_new_graph_uid();
        }
        kept->stages[kept->stage_count - 1].nodes.node_count++;
    }
    return device->engine ? engine_prepare(device->engine, graph, &kept->plan, error) : STATUS_OK;
}

static status find(struct graphs *graphs, uint64_t slot, struct kept_graph **kept, struct error *error) {
    *kept = slot < MAX_KEPT_GRAPHS && !graphs->device->is_closed ? graphs->slots[slot] : NULL;
    return *kept ? STATUS_OK : FAIL(error, STATUS_INVALID, "no graph is kept in slot %" PRIu64, slot);
}

static status build(struct graphs *graphs, const struct message *message, struct kept_graph *kept,
                    struct error *error) {
    struct kept_graph *base = NULL;
    if (message->graph.base) TRY(find(graphs, message->graph.base - 1, &base, error));
    TRY(flat_graph_decode(message->payload, message->payload_size, message->graph.tensor_count,
                          base ? &base->flat : NULL, &kept->flat, error));
    TRY(inflate_graph(&kept->flat, &graphs->device->table, true, &kept->inflated, error));
    return prepare(graphs->device, kept, error);
}

status graphs_keep(struct graphs *graphs, const struct message *message, struct error *error) {
    uint64_t slot = message->graph.slot;
    if (slot >= MAX_KEPT_GRAPHS || graphs->slots[slot]) {
        return FAIL(error, STATUS_INVALID, "graph slot %" PRIu64 " is not free", slot);
    }
    if (message->graph.tensor_count > MAX_KEPT_TENSORS - graphs->tensor_count) {
        return FAIL(error, STATUS_TOO_LARGE, "the kept graphs exceed %zu tensors", MAX_KEPT_TENSORS);
    }
    struct kept_graph *kept = alloc_zeroed(1, sizeof *kept);
    status result = build(graphs, message, kept, error);
    if (result != STATUS_OK) {
        kept_graph_free(kept);
        return result;
    }
    graphs->slots[slot] = kept;
    graphs->tensor_count += kept->flat.count;
    return STATUS_OK;
}

status graphs_run(struct graphs *graphs, uint64_t slot, struct error *error) {
    struct device *device = graphs->device;
    struct kept_graph *kept = NULL;
    TRY(find(graphs, slot, &kept, error));
    if (device->engine) return engine_run(device->engine, kept->plan, error);
    if (kept->index_inputs) TRY(index_inputs_check(kept->index_inputs, device, error));
    if (device->tiers) return tiered_plan_run(kept->tiered_plan, error);
    for (size_t i = 0; i < kept->stage_count; i++) {
        struct stage *stage = &kept->stages[i];
        if (stage->detours) {
            TRY(detour_run(device, &graphs->detour_cpu, stage->nodes.nodes[0], error));
            continue;
        }
        TRY(device_queue_graph(device, &stage->nodes, error));
        ggml_backend_synchronize(device->backend);
    }
    return STATUS_OK;
}

static void drop(struct graphs *graphs, size_t slot) {
    graphs->tensor_count -= graphs->slots[slot]->flat.count;
    kept_graph_free(graphs->slots[slot]);
    graphs->slots[slot] = NULL;
}

status graphs_drop(struct graphs *graphs, uint64_t slot, struct error *error) {
    struct kept_graph *kept = NULL;
    TRY(find(graphs, slot, &kept, error));
    drop(graphs, slot);
    return STATUS_OK;
}

void graphs_drop_users(struct graphs *graphs, uint64_t buffer) {
    for (size_t slot = 0; slot < MAX_KEPT_GRAPHS; slot++) {
        if (graphs->slots[slot] && flat_graph_uses_buffer(&graphs->slots[slot]->flat, buffer))
            drop(graphs, slot);
    }
}
