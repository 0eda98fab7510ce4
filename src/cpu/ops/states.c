#include "cpu/ops/states.h"

#include <inttypes.h>

// How far from an update its copies and views are looked for.
#define REACH_NODES 64

static int64_t state_count(const struct ggml_tensor *node) {
    return ggml_nelements(node) - ggml_nelements(update_values(node));
}

static float *new_states_of(const struct ggml_tensor *node) {
    return (float *)node->data + ggml_nelements(update_values(node));
}

static bool fits_states(const struct ggml_tensor *tensor, const struct ggml_tensor *node) {
    return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) &&
           ggml_nelements(tensor) == state_count(node);
}

// Whether the node's only other use is a view of what lies before its states.
static bool only_copy_reads_states(const struct ggml_cgraph *graph, const struct step *update,
                                   const struct ggml_tensor *copy) {
    const struct ggml_tensor *node = update->nodes[0], *states = copy->src[0];
    if (states->src[0] != node || !tensor_is_private(graph, states, 1) || !tensor_is_private(graph, node, 2))
        return false;
    for (int i = update->first; i < MIN(update->first + REACH_NODES, graph->node_count); i++) {
        const struct ggml_tensor *view = graph->nodes[i];
        if (view != states && view->op == GGML_OP_VIEW && view->src[0] == node)
            return (uintptr_t)view->data + ggml_nbytes(view) <= (uintptr_t)states->data;
    }
    return false;
}

static bool stores_states(const struct ggml_cgraph *graph, const struct step *update,
                          const struct step *next) {
    const struct ggml_tensor *node = update->nodes[0], *copy = next->nodes[0];
    if (next->op != &op_copy || !fits_states(copy, node) || !fits_states(copy->src[0], node) ||
        copy->src[0]->data != new_states_of(node)) {
        return false;
    }
    for (int s = update->op == &op_scan ? SCAN_CACHE + 1 : 0; s < GGML_MAX_SRC && node->src[s]; s++) {
        if (tensors_overlap(copy, node->src[s])) return false;
    }
    return !tensors_overlap(copy, node) && only_copy_reads_states(graph, update, copy);
}

// The step that gathers a delta net's states, if it can wait until the update.
static struct step *find_gather(const struct ggml_cgraph *graph, const struct step *first,
                                struct step *update) {
    const struct ggml_tensor *node = update->nodes[0], *rows = node->src[DELTA_STATES];
    for (int i = 0;
         i < REACH_NODES && rows->op == GGML_OP_RESHAPE && rows->src[0] && tensor_is_private(graph, rows, 1);
         i++)
        rows = rows->src[0];
    struct step *gather = update;
    while (gather > first && gather->nodes[0] != rows && update->first - gather->first < REACH_NODES)
        gather--;
    if (!rows->src[0] || gather->nodes[0] != rows || gather->op != &op_get_rows ||
        !tensor_is_private(graph, rows, 1) || rows->data != node->src[DELTA_STATES]->data ||
        !fits_states(rows, node) || !ggml_is_matrix(rows) || rows->src[0]->type != GGML_TYPE_F32) {
        return NULL;
    }
    for (int i = gather->first + 1; i <= update->first; i++) {
        const struct ggml_tensor *later = graph->nodes[i];
        if (node_computes(later) &&
            (tensors_overlap(later, rows->src[0]) || tensors_overlap(later, rows->src[1])))
            return NULL;
    }
    return gather;
}

void states_merge_copies(const struct ggml_cgraph *graph, const struct step *first, struct step *step,
                         const struct step *end) {
    if ((step->op != &op_delta_net && step->op != &op_scan) || step + 1 == end ||
        !stores_states(graph, step, step + 1))
        return;
    struct step *gather = step->op == &op_scan ? step : find_gather(graph, first, step);
    if (!gather) return;
    gather->is_merged = gather != step;
    step[1].is_merged = true;
    step->gather = gather;
}

static int32_t index_at(const struct ggml_tensor *indices, int64_t i) {
    return *(const int32_t *)((const char *)indices->data + i * indices->nb[0]);
}

// Whether the GET_ROWS or SSM_SCAN takes each state from the very place where the copy would store it.
static bool stay_in_place(const struct ggml_tensor *gather, const struct ggml_tensor *copy) {
    bool is_scan = gather->op == GGML_OP_SSM_SCAN;
    const struct ggml_tensor *cache = gather->src[0], *indices = gather->src[is_scan ? SCAN_INDICES : 1];
    int dimension = is_scan ? 3 : 1;
    size_t state_bytes = ggml_nbytes(copy) / indices->ne[0];
    for (int64_t i = 0; i < indices->ne[0]; i++) {
        int32_t index = index_at(indices, i);
        if (index < 0 || index >= cache->ne[dimension] ||
            (char *)cache->data + index * cache->nb[dimension] != (char *)copy->data + i * state_bytes) {
            return false;
        }
    }
    return true;
}

static status look_up_states(const struct ggml_tensor *scan, struct states *states, struct error *error) {
    const struct ggml_tensor *cache = scan->src[SCAN_CACHE], *indices = scan->src[SCAN_INDICES];
    for (int64_t i = 0; i < indices->ne[0]; i++) {
        if (index_at(indices, i) >= 0 && index_at(indices, i) < cache->ne[3]) continue;
        return FAIL(error, STATUS_INVALID, "SSM_SCAN was given state %" PRId32 " of %" PRId64,
                    index_at(indices, i), cache->ne[3]);
    }
    states->before = cache->data;
    states->places = indices->data;
    return STATUS_OK;
}

status states_update(const struct workspace *workspace, const struct step *step, update_function *update,
                     struct error *error) {
    const struct ggml_tensor *node = step->nodes[0], *copy = step->gather ? step[1].nodes[0] : NULL;
    if (copy && stay_in_place(step->gather->nodes[0], copy)) {
        update(workspace, node, (struct states){copy->data, NULL, copy->data});
        return STATUS_OK;
    }
    struct states states = {.after = new_states_of(node)};
    if (step->op == &op_scan) {
        TRY(look_up_states(node, &states, error));
    } else {
        if (copy) TRY(op_get_rows.run(workspace, step->gather, error));
        states.before = node->src[DELTA_STATES]->data;
    }
    update(workspace, node, states);
    return copy ? op_copy.run(workspace, step + 1, error) : STATUS_OK;
}
