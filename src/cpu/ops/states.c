#include "cpu/ops/states.h"

// How far from the update its copies and views are looked for.
#define REACH_NODES 64

static bool is_private(const struct ggml_cgraph *graph, const struct ggml_tensor *tensor, int32_t use_count) {
    return graph_use_count(graph, tensor) == use_count && !(tensor->flags & GGML_TENSOR_FLAG_OUTPUT);
}

static bool is_float_array(const struct ggml_tensor *tensor, const struct ggml_tensor *states) {
    return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) &&
           ggml_nelements(tensor) == ggml_nelements(states);
}

static float *new_states_of(const struct ggml_tensor *node) {
    return (float *)node->data + (ggml_nelements(node) - ggml_nelements(node->src[STATES_SOURCE]));
}

// Whether the node's only other use is a view of what lies before its states.
static bool only_copy_reads_states(const struct ggml_cgraph *graph, const struct step *update,
                                   const struct ggml_tensor *copy) {
    const struct ggml_tensor *node = update->nodes[0], *states = copy->src[0];
    if (states->src[0] != node || !is_private(graph, states, 1) || !is_private(graph, node, 2)) return false;
    for (int i = update->first; i < MIN(update->first + REACH_NODES, graph->node_count); i++) {
        const struct ggml_tensor *view = graph->nodes[i];
        if (view != states && view->op == GGML_OP_VIEW && view->src[0] == node)
            return (uintptr_t)view->data + ggml_nbytes(view) <= (uintptr_t)states->data;
    }
    return false;
}

static bool can_store(const struct ggml_cgraph *graph, const struct step *update, const struct step *next) {
    const struct ggml_tensor *node = update->nodes[0], *copy = next->nodes[0];
    if (next->op != &op_copy || !is_float_array(copy, node->src[STATES_SOURCE]) ||
        !is_float_array(copy->src[0], copy) || copy->src[0]->data != new_states_of(node)) {
        return false;
    }
    for (int s = 0; s <= STATES_SOURCE; s++) {
        if (tensors_overlap(copy, node->src[s])) return false;
    }
    return !tensors_overlap(copy, node) && only_copy_reads_states(graph, update, copy);
}

// The step that gathers the states, if it can wait until the update. `first` is the plan's first step.
static struct step *find_gather(const struct ggml_cgraph *graph, const struct step *first,
                                struct step *update) {
    const struct ggml_tensor *states = update->nodes[0]->src[STATES_SOURCE], *rows = states;
    for (int i = 0;
         i < REACH_NODES && rows->op == GGML_OP_RESHAPE && rows->src[0] && is_private(graph, rows, 1); i++)
        rows = rows->src[0];
    if (rows->op != GGML_OP_GET_ROWS || rows->data != states->data || !is_private(graph, rows, 1))
        return NULL;
    struct step *gather = update;
    while (gather > first && gather->nodes[0] != rows && update->first - gather->first < REACH_NODES)
        gather--;
    if (gather->nodes[0] != rows || !gather->op || !is_float_array(rows, states) || !ggml_is_matrix(rows) ||
        rows->src[0]->type != GGML_TYPE_F32) {
        return NULL;
    }
    for (int i = gather->first + 1; i <= update->first; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (node_computes(node) &&
            (tensors_overlap(node, rows->src[0]) || tensors_overlap(node, rows->src[1])))
            return NULL;
    }
    return gather;
}

void states_merge_copies(const struct ggml_cgraph *graph, const struct step *first, struct step *update,
                         const struct step *end) {
    struct step *store = update + 1;
    if (store == end || !can_store(graph, update, store)) return;
    struct step *gather = find_gather(graph, first, update);
    if (!gather) return;
    gather->is_merged = store->is_merged = true;
    update->gather = gather;
}

// Whether each state is to be gathered from the very place where it is stored.
static bool stay_in_place(const struct ggml_tensor *rows, const struct ggml_tensor *copy) {
    const struct ggml_tensor *cache = rows->src[0], *indices = rows->src[1];
    for (int64_t i = 0; i < rows->ne[1]; i++) {
        int32_t index = *(const int32_t *)((const char *)indices->data + i * indices->nb[0]);
        if (index < 0 || index >= cache->ne[1] ||
            tensor_row(cache, (struct row_index){.i1 = index}) != (float *)copy->data + i * rows->ne[0]) {
            return false;
        }
    }
    return true;
}

status states_find(const struct workspace *workspace, const struct step *update, struct states *states,
                   struct error *error) {
    const struct ggml_tensor *node = update->nodes[0];
    *states = (struct states){node->src[STATES_SOURCE]->data, new_states_of(node)};
    if (!update->gather) return STATUS_OK;
    const struct ggml_tensor *copy = update[1].nodes[0];
    states->after = copy->data;
    if (!stay_in_place(update->gather->nodes[0], copy))
        return op_get_rows.run(workspace, update->gather, error);
    states->before = copy->data;
    return STATUS_OK;
}
