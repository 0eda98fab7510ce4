#include "worker/experts/plan.h"

#include "base/clock.h"
#include "worker/detour.h"
#include "worker/experts/buffers.h"
#include "worker/experts/placement.h"
#include "worker/experts/split.h"

#include <stdlib.h>
#include <string.h>

#define EXPIRY_NS (10 * SECOND_NS)

struct tiered_stage {
    enum stage_kind { STAGE_GPU, STAGE_CPU, STAGE_SPLIT } kind;
    struct ggml_cgraph nodes; // twins for the GPU, and the client's own for the CPU
    struct engine_plan *cpu_plan;
    struct split *split;
};

// Starts zeroed.
struct cutting {
    struct block *blocks;
    struct bank **banks; // by block; NULL for one that cannot have a bank
    size_t block_count;
    struct ggml_tensor *twins; // by tensor: the same on the GPU, or without a buffer if it is not there
    struct ggml_context *context;
    struct ggml_cgraph *gpu_nodes;
    struct tiered_stage *stages;
    size_t stage_count;
    uint64_t certain_hits; // in complete banks, where the GPU is not asked what was chosen
};

struct tiered_plan {
    struct tiered_plan *next;
    struct tiers *tiers;
    const struct inflated_graph *inflated;
    uint64_t generation; // of the tiers, when it was cut
    int64_t ran_ns;
    struct cutting cut;
};

struct tiered_plan *tiered_plan_new(struct tiers *tiers, const struct inflated_graph *inflated) {
    struct tiered_plan *plan = alloc_zeroed(1, sizeof *plan);
    *plan = (struct tiered_plan){.next = tiers->plans, .tiers = tiers, .inflated = inflated};
    return tiers->plans = plan;
}

static void cutting_free(struct cutting *cut) {
    for (size_t i = 0; i < cut->stage_count; i++) {
        engine_plan_free(cut->stages[i].cpu_plan);
        split_free(cut->stages[i].split);
    }
    free(cut->stages);
    ggml_free(cut->context);
    free(cut->twins);
    free(cut->banks);
    free(cut->blocks);
    *cut = (struct cutting){0};
}

void tiered_plan_free(struct tiered_plan *plan) {
    if (!plan) return;
    struct tiered_plan **place = &plan->tiers->plans;
    while (*place != plan) place = &(*place)->next;
    *place = plan->next;
    cutting_free(&plan->cut);
    free(plan);
}

void tiered_plans_expire(struct tiers *tiers, int64_t now_ns) {
    for (struct tiered_plan *plan = tiers->plans; plan; plan = plan->next) {
        if (plan->cut.twins && now_ns - plan->ran_ns > EXPIRY_NS) cutting_free(&plan->cut);
    }
}

static void find_blocks(const struct ggml_cgraph *graph, struct cutting *cut) {
    struct block block;
    for (int i = 0; i < graph->node_count; i++) {
        if (!block_find(graph, i, &block)) continue;
        cut->blocks = alloc_resized(cut->blocks, (cut->block_count + 1) * sizeof block);
        cut->blocks[cut->block_count++] = block;
        i += block.node_count - 1;
    }
}

static bool fit_benches(struct tiers *tiers, const struct cutting *cut) {
    size_t gpu_bytes = 0;
    size_t host_bytes = 0;
    for (size_t i = 0; i < cut->block_count; i++) {
        struct bench_layout layout = bench_layout_for(tiers->device, &cut->blocks[i]);
        gpu_bytes = MAX(gpu_bytes, layout.gpu_bytes);
        host_bytes = MAX(host_bytes, layout.host_bytes);
    }
    return !cut->block_count || placement_fit_benches(tiers, gpu_bytes, host_bytes);
}

// Copies of experts hold only while the originals are in RAM and no graph writes to them.
static void find_banks(struct tiers *tiers, const struct ggml_cgraph *graph, struct cutting *cut,
                       bool may_gather) {
    struct stack stacks[MAX_BLOCK_NODES];
    for (size_t i = 0; may_gather && i < cut->block_count; i++) {
        size_t count = block_stacks(&cut->blocks[i], stacks);
        bool in_ram = true;
        for (size_t s = 0; s < count; s++) in_ram &= tiered_tensor_is_in_ram(&stacks[s].in_ram);
        if (in_ram) banks_gather(tiers, stacks, count);
    }
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (node_computes(node) && !tiered_buffer_is_lifted(node->buffer))
            banks_forget(tiers, node->data, ggml_nbytes(node));
    }
    cut->banks = alloc_zeroed(cut->block_count, sizeof(struct bank *));
    for (size_t i = 0; may_gather && i < cut->block_count; i++)
        cut->banks[i] = banks_find(tiers, stacks, block_stacks(&cut->blocks[i], stacks));
}

static struct ggml_tensor *twin_of(const struct tiered_plan *plan, const struct ggml_tensor *tensor) {
    return tensor ? &plan->cut.twins[tensor - plan->inflated->tensors] : NULL;
}

static void make_twins(struct tiered_plan *plan, bool may_use_gpu) {
    const struct inflated_graph *inflated = plan->inflated;
    plan->cut.twins = alloc_zeroed(inflated->tensor_count, sizeof *plan->cut.twins);
    for (size_t i = 0; may_use_gpu && i < inflated->tensor_count; i++) {
        const struct ggml_tensor *tensor = &inflated->tensors[i];
        struct ggml_tensor *twin = twin_of(plan, tensor);
        *twin = *tensor;
        twin->buffer = NULL;
        twin->data = NULL;
        twin->view_src = twin_of(plan, tensor->view_src);
        for (int s = 0; s < GGML_MAX_SRC; s++) twin->src[s] = twin_of(plan, tensor->src[s]);
        if (ggml_is_empty(tensor) || !tiered_tensor_locate(tensor, twin)) continue;
        const struct ggml_tensor *origin = twin->view_src;
        bool is_sound = origin
                            ? origin->buffer == twin->buffer &&
                                  (uintptr_t)origin->data + twin->view_offs == (uintptr_t)twin->data
                            : !ggml_is_quantized(twin->type) ||
                                  ggml_backend_buffer_init_tensor(twin->buffer, twin) == GGML_STATUS_SUCCESS;
        if (!is_sound) twin->buffer = NULL;
    }
}

static void point_at_slots(const struct tiered_plan *plan, const struct block *block,
                           const struct bank *bank) {
    for (int i = 0; i < block->node_count; i++) {
        for (int s = 0; s < 2 && block->nodes[i]->src[s]; s++) {
            struct stack *stack = bank_stack(bank, block->nodes[i]->src[s]);
            if (stack && ggml_is_contiguous(block->nodes[i]->src[s]))
                twin_of(plan, block->nodes[i])->src[s] = &stack->on_gpu;
        }
    }
}

static bool suits_gpu(const struct tiered_plan *plan, const struct ggml_tensor *twin) {
    for (int s = 0; s < GGML_MAX_SRC; s++) {
        if (twin->src[s] && !twin->src[s]->buffer) return false;
    }
    return twin->buffer && detour_is_needless(plan->tiers->device, twin);
}

// The last stage, or a new one if that is of another kind.
static struct tiered_stage *stage_for(struct cutting *cut, enum stage_kind kind, struct ggml_cgraph nodes) {
    if (!cut->stage_count || cut->stages[cut->stage_count - 1].kind != kind) {
        cut->stages = alloc_resized(cut->stages, (cut->stage_count + 1) * sizeof *cut->stages);
        cut->stages[cut->stage_count] = (struct tiered_stage){.kind = kind, .nodes = nodes};
        cut->stages[cut->stage_count++].nodes.uid = device_new_graph_uid();
    }
    return &cut->stages[cut->stage_count - 1];
}

static void add_to_gpu(struct cutting *cut, struct ggml_tensor *node, int32_t use_count) {
    stage_for(cut, STAGE_GPU, graph_slice(cut->gpu_nodes, cut->gpu_nodes->node_count, 0))->nodes.node_count++;
    ggml_graph_add_node(cut->gpu_nodes, node);
    graph_set_use_count(cut->gpu_nodes, node, use_count);
}

static void add_node(struct tiered_plan *plan, int index) {
    struct cutting *cut = &plan->cut;
    const struct ggml_cgraph *graph = plan->inflated->graph;
    const struct ggml_tensor *node = graph->nodes[index];
    // GPU backends match views when they fuse, but a view is no reason for a stage.
    bool is_welcome_view = op_is_layout_only(node->op) && cut->stage_count &&
                           cut->stages[cut->stage_count - 1].kind == STAGE_GPU;
    if ((node_computes(node) || is_welcome_view) && suits_gpu(plan, twin_of(plan, node))) {
        add_to_gpu(cut, twin_of(plan, node), graph_use_count(graph, node));
    } else if (node_computes(node)) {
        struct ggml_cgraph *nodes = &stage_for(cut, STAGE_CPU, graph_slice(graph, index, 0))->nodes;
        nodes->node_count = (int)(graph->nodes + index + 1 - nodes->nodes);
    }
}

// Returns false if its nodes are to be added like any others.
static bool add_block(struct tiered_plan *plan, const struct block *block, struct bank *bank) {
    struct cutting *cut = &plan->cut;
    if (!bank) return false;
    if (bank_is_complete(bank)) {
        point_at_slots(plan, block, bank);
        if (!block_is_warm_up(block)) cut->certain_hits += (uint64_t)ggml_nelements(block->ids);
        return false;
    }
    struct split *split = split_new(plan->tiers, block, bank);
    if (!split) return false;
    stage_for(cut, STAGE_SPLIT, (struct ggml_cgraph){0})->split = split;
    add_to_gpu(cut, &split->merge, 0);
    struct ggml_tensor *result = twin_of(plan, block_result(block));
    result->op = GGML_OP_NONE;
    memset(result->src, 0, sizeof result->src);
    return true;
}

static status cut_stages(struct tiered_plan *plan, struct error *error) {
    struct tiers *tiers = plan->tiers;
    struct cutting *cut = &plan->cut;
    const struct ggml_cgraph *graph = plan->inflated->graph;
    cutting_free(cut);
    bool may_use_gpu = placement_admit(tiers, graph);
    if (may_use_gpu) find_blocks(graph, cut);
    bool has_benches = fit_benches(tiers, cut);
    if (may_use_gpu) placement_lift_leaves(tiers, plan->inflated, cut->blocks, cut->block_count);
    find_banks(tiers, graph, cut, has_benches);
    // Under tensor split a model shows itself a layer at a time. Once a layer comes round again, all have.
    if (cut->block_count && cut->banks[0] && cut->banks[0]->has_run) banks_grow(tiers);
    make_twins(plan, may_use_gpu);
    size_t capacity = (size_t)graph->node_count + 1;
    cut->context = ggml_init(
        (struct ggml_init_params){.mem_size = ggml_graph_overhead_custom(capacity, false), .no_alloc = true});
    cut->gpu_nodes = ggml_new_graph_custom(cut->context, capacity, false);
    size_t next_block = 0;
    for (int i = 0; i < graph->node_count; i++) {
        const struct block *block = next_block < cut->block_count ? &cut->blocks[next_block] : NULL;
        if (block && block->nodes == graph->nodes + i && add_block(plan, block, cut->banks[next_block++])) {
            i += block->node_count - 1;
        } else {
            add_node(plan, i);
        }
    }
    for (struct tiered_stage *stage = cut->stages; stage < cut->stages + cut->stage_count; stage++) {
        if (stage->kind == STAGE_CPU)
            TRY(engine_prepare(tiers->engine, &stage->nodes, &stage->cpu_plan, error));
    }
    plan->generation = tiers->generation;
    return STATUS_OK;
}

static status run_on_cpu(struct tiers *tiers, const struct tiered_stage *stage, struct error *error) {
    const struct ggml_cgraph *nodes = &stage->nodes;
    ggml_backend_synchronize(tiers->device->backend);
    for (int i = 0; i < nodes->node_count; i++) {
        const struct ggml_tensor *node = nodes->nodes[i];
        if (!node_computes(node)) continue;
        if (node->view_src || !ggml_is_contiguous(node))
            tiered_tensor_fetch(node); // it may be written in part
        for (int s = 0; s < GGML_MAX_SRC; s++) {
            const struct ggml_tensor *source = node->src[s];
            const struct ggml_tensor *origin = source && source->view_src ? source->view_src : source;
            // Tensors lie in the graph's order.
            if (source && !(origin >= nodes->nodes[0] && node_computes(origin))) tiered_tensor_fetch(source);
        }
    }
    TRY(engine_run(tiers->engine, stage->cpu_plan, error));
    for (int i = 0; i < nodes->node_count; i++) {
        if (node_computes(nodes->nodes[i])) tiered_tensor_commit(nodes->nodes[i]);
    }
    return STATUS_OK;
}

static status run_stages(struct tiers *tiers, struct cutting *cut, struct error *error) {
    const struct bank *busy_bank = NULL;
    for (struct tiered_stage *stage = cut->stages; stage < cut->stages + cut->stage_count; stage++) {
        if (stage->kind == STAGE_GPU) {
            TRY(device_queue_graph(tiers->device, &stage->nodes, error));
        } else if (stage->kind == STAGE_CPU) {
            TRY(run_on_cpu(tiers, stage, error));
        } else {
            TRY(split_run(tiers, stage->split, stage->split->bank != busy_bank, error));
            busy_bank = stage->split->bank;
        }
    }
    return STATUS_OK;
}

status tiered_plan_run(struct tiered_plan *plan, struct error *error) {
    struct tiers *tiers = plan->tiers;
    struct cutting *cut = &plan->cut;
    plan->ran_ns = clock_now_ns();
    tiers_tend(tiers);
    if (plan->generation == tiers->generation && cut->block_count) banks_grow(tiers);
    if (plan->generation != tiers->generation || !cut->twins) TRY(cut_stages(plan, error));
    status result = run_stages(tiers, cut, error);
    ggml_backend_synchronize(tiers->device->backend);
    for (size_t i = 0; i < cut->block_count; i++) {
        if (cut->banks[i]) cut->banks[i]->has_run = true;
    }
    tiers->vram.counts.choices += cut->certain_hits;
    tiers->vram.counts.hits += cut->certain_hits;
    plan->ran_ns = clock_now_ns();
    return result;
}
