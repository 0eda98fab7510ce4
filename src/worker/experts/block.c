#include "worker/experts/block.h"

#include "worker/experts/buffers.h"

int block_index(const struct block *block, const struct ggml_tensor *tensor) {
    int index = block->node_count - 1;
    while (index >= 0 && block->nodes[index] != tensor) index--;
    return index;
}

static bool is_inside(const struct block *block, const struct ggml_tensor *tensor) {
    return block_index(block, tensor) >= 0;
}

static bool is_stack(const struct block *block, const struct ggml_tensor *tensor, int axis) {
    return tensor->op == GGML_OP_NONE && !tensor->view_src && !ggml_is_empty(tensor) &&
           tensor->ne[axis] == block->expert_count && ggml_n_dims(tensor) == axis + 1 &&
           ggml_is_contiguous(tensor) && tensor->nb[axis] * tensor->ne[axis] == ggml_nbytes(tensor) &&
           tiered_tensor_is_in_ram(tensor);
}

// The same part of every row, as when one product gives both the gate and what it gates.
static bool is_part_of_rows(const struct ggml_tensor *view, const struct ggml_tensor *whole) {
    uintptr_t offset = (uintptr_t)view->data - (uintptr_t)whole->data;
    size_t row_bytes = whole->ne[0] * sizeof(float);
    return whole->op != GGML_OP_VIEW && view->nb[0] == sizeof(float) && view->nb[1] == whole->nb[1] &&
           view->nb[2] == whole->nb[2] && offset < row_bytes &&
           view->ne[0] * sizeof(float) <= row_bytes - offset;
}

static bool may_join(const struct ggml_cgraph *graph, const struct block *block,
                     const struct ggml_tensor *node) {
    struct ggml_tensor *const *sources = node->src;
    if (node->type != GGML_TYPE_F32 || ggml_is_empty(node) || node->ne[1] != block->ids->ne[0] ||
        node->ne[2] != block->ids->ne[1] || node->ne[3] != 1)
        return false;
    if (node->op == GGML_OP_VIEW) return is_inside(block, sources[0]) && is_part_of_rows(node, sources[0]);
    if (!node_computes(node) || !ggml_is_contiguous(node)) return false;
    // A node that works in place is given memory of its own, so nothing else may see what it overwrites.
    if (node->view_src && (node->data != sources[0]->data || !is_inside(block, sources[0]) ||
                           sources[0]->op == GGML_OP_VIEW || graph_use_count(graph, sources[0]) != 1))
        return false;
    switch (node->op) {
    case GGML_OP_MUL_MAT_ID:
        return sources[2] == block->ids && is_stack(block, sources[0], 2) &&
               (sources[1] == block->input || is_inside(block, sources[1]));
    case GGML_OP_ADD_ID:
        return sources[2] == block->ids && is_inside(block, sources[0]) && is_stack(block, sources[1], 1) &&
               sources[1]->type == GGML_TYPE_F32 && sources[1]->ne[0] == node->ne[0];
    case GGML_OP_ADD:
    case GGML_OP_MUL:
    case GGML_OP_GLU:
    case GGML_OP_UNARY:
    case GGML_OP_CLAMP:
    case GGML_OP_SCALE:
    case GGML_OP_SQR:
        return is_inside(block, sources[0]) && (!sources[1] || is_inside(block, sources[1]));
    default:
        return false;
    }
}

static bool is_closed(const struct ggml_cgraph *graph, const struct block *block) {
    int32_t uses[MAX_BLOCK_NODES] = {0};
    for (int i = 0; i < block->node_count; i++) {
        for (int s = 0; s < GGML_MAX_SRC; s++) {
            int index = block_index(block, block->nodes[i]->src[s]);
            if (index >= 0) uses[index]++;
        }
    }
    for (int i = 0; i < block->node_count - 1; i++) {
        if (!uses[i] || !tensor_is_private(graph, block->nodes[i], uses[i])) return false;
    }
    return true;
}

bool block_find(const struct ggml_cgraph *graph, int first, struct block *block) {
    const struct ggml_tensor *product = graph->nodes[first];
    if (product->op != GGML_OP_MUL_MAT_ID || !node_computes(product)) return false;
    const struct ggml_tensor *input = product->src[1];
    const struct ggml_tensor *ids = product->src[2];
    int64_t expert_count = product->src[0]->ne[2];
    if (expert_count > MAX_EXPERTS || input->type != GGML_TYPE_F32 || !ggml_is_contiguous(input) ||
        ggml_nelements(ids) > INT32_MAX / 2)
        return false;
    struct block trial = {graph->nodes + first, 0, ids, input, (int32_t)expert_count};
    *block = trial;
    int most = MIN(graph->node_count - first, MAX_BLOCK_NODES);
    while (trial.node_count < most && may_join(graph, &trial, trial.nodes[trial.node_count])) {
        trial.node_count++;
        if (block_result(&trial)->op == GGML_OP_MUL_MAT_ID && is_closed(graph, &trial)) *block = trial;
    }
    return block->node_count > 0;
}

size_t block_stacks(const struct block *block, struct stack stacks[MAX_BLOCK_NODES]) {
    size_t count = 0;
    for (int i = 0; i < block->node_count; i++) {
        const struct ggml_tensor *node = block->nodes[i];
        if (node->op == GGML_OP_MUL_MAT_ID) {
            stacks[count++] = (struct stack){.in_ram = *node->src[0], .axis = 2};
        } else if (node->op == GGML_OP_ADD_ID) {
            stacks[count++] = (struct stack){.in_ram = *node->src[1], .axis = 1};
        }
    }
    return count;
}
