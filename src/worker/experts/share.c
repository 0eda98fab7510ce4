#include "worker/experts/share.h"

#include "worker/experts/buffers.h"

#include <string.h>

// Besides the block's nodes: the ids, the rows, the input, and two nodes that gather from it.
#define EXTRA_TENSORS 5

struct draft {
    struct share share;
    struct ggml_tensor *ids;
    struct ggml_tensor *rows;
    struct ggml_tensor *input;
    struct ggml_tensor *result;
};

static struct ggml_tensor *stack_for(const struct bank *bank, bool is_gpu, struct ggml_tensor *tensor) {
    return is_gpu ? &bank_stack(bank, tensor)->on_gpu : tensor;
}

static struct draft draft_share(const struct block *block, const struct bank *bank, bool is_gpu,
                                int64_t count) {
    size_t most = 2 * (size_t)block->node_count + EXTRA_TENSORS;
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = most * ggml_tensor_overhead() + ggml_graph_overhead_custom(most, false),
        .no_alloc = true});
    int64_t width = block->input->ne[0];
    bool has_one_row = ggml_nrows(block->input) == 1;
    int64_t slots = has_one_row ? count : 1;
    int64_t tokens = count / slots;
    struct draft draft = {.share = {context, ggml_new_graph_custom(context, most, false)},
                          .ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, slots, tokens),
                          .rows = ggml_new_tensor_1d(context, GGML_TYPE_I32, count),
                          .input =
                              ggml_new_tensor_2d(context, GGML_TYPE_F32, width, ggml_nrows(block->input))};
    struct ggml_tensor *input = draft.input;
    if (!has_one_row)
        input = ggml_reshape_3d(context, ggml_get_rows(context, input, draft.rows), width, 1, count);
    struct ggml_tensor *made[MAX_BLOCK_NODES] = {0};
    struct ggml_tensor *last = NULL;
    for (int i = 0; i < block->node_count; i++) {
        const struct ggml_tensor *node = block->nodes[i];
        if (node->op == GGML_OP_VIEW) {
            struct ggml_tensor *whole = made[block_index(block, node->src[0])];
            made[i] = ggml_view_3d(context, whole, node->ne[0], slots, tokens, whole->nb[1], whole->nb[2],
                                   (uintptr_t)node->data - (uintptr_t)node->src[0]->data);
            continue;
        }
        struct ggml_tensor *copy = last = made[i] =
            ggml_new_tensor_3d(context, GGML_TYPE_F32, node->ne[0], slots, tokens);
        copy->op = node->op;
        memcpy(copy->op_params, node->op_params, sizeof copy->op_params);
        for (int s = 0; s < 2; s++) {
            int index = block_index(block, node->src[s]);
            if (index >= 0 && index < i) copy->src[s] = made[index];
        }
        if (node->op == GGML_OP_MUL_MAT_ID) {
            copy->src[0] = stack_for(bank, is_gpu, node->src[0]);
            if (!copy->src[1]) copy->src[1] = input;
            copy->src[2] = draft.ids;
        } else if (node->op == GGML_OP_ADD_ID) {
            copy->src[1] = stack_for(bank, is_gpu, node->src[1]);
            copy->src[2] = draft.ids;
        }
    }
    ggml_build_forward_expand(draft.share.graph, last);
    draft.result = ggml_graph_node(draft.share.graph, -1);
    return draft;
}

void share_measure(const struct device *device, const struct block *block, size_t *work_bytes,
                   size_t *trailing_bytes) {
    struct draft draft = draft_share(block, NULL, false, MIN(ggml_nelements(block->ids), MAX_SHARE_CHOICES));
    const struct ggml_cgraph *graph = draft.share.graph;
    *work_bytes = 0;
    for (int i = 0; i < graph->node_count - 1; i++) {
        if (!graph->nodes[i]->view_src) *work_bytes += tiered_tensor_room(device, graph->nodes[i]);
    }
    *trailing_bytes = tiered_tensor_room(device, draft.result) - ggml_nbytes(draft.result);
    share_free(&draft.share);
}

static void put(struct ggml_tensor *tensor, ggml_backend_buffer_t buffer, void *address) {
    tensor->buffer = buffer;
    tensor->data = address;
}

struct share share_build(const struct device *device, const struct block *block, const struct bank *bank,
                         const struct share_site *site, int64_t choice_count) {
    struct draft draft = draft_share(block, bank, site->is_gpu, choice_count);
    put(draft.ids, site->bench, site->ids);
    put(draft.rows, site->bench, site->rows);
    put(draft.input, site->input_buffer, site->input);
    put(draft.result, site->bench, site->results);
    uint8_t *work = site->work;
    for (int i = 0; i < draft.share.graph->node_count - 1; i++) {
        struct ggml_tensor *node = draft.share.graph->nodes[i];
        put(node, site->bench, node->view_src ? (uint8_t *)node->view_src->data + node->view_offs : work);
        if (!node->view_src) work += tiered_tensor_room(device, node);
    }
    draft.share.graph->uid = device_new_graph_uid();
    return draft.share;
}

void share_free(struct share *share) {
    ggml_free(share->context);
    *share = (struct share){0};
}
