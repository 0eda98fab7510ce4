// ARGSORT, TOP_K and SUM_ROWS: how a router chooses experts and weighs them.
#include "cpu/ops/op.h"

static bool has_same_rows(const struct ggml_tensor *node) {
    const struct ggml_tensor *in = node->src[0];
    return tensor_has_rows(node) && tensor_has_float_rows(in) &&
           memcmp(node->ne + 1, in->ne + 1, 3 * sizeof *in->ne) == 0;
}

// Longer rows, such as a vocabulary's logits, are better off with ggml's comparison sort.
static bool sort_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    return has_same_rows(node) && node->type == GGML_TYPE_I32 && node->ne[0] <= node->src[0]->ne[0] &&
           node->src[0]->ne[0] <= SORT_MAX_VALUES;
}

static void sort_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node, *in = node->src[0];
    bool descends = node->op == GGML_OP_TOP_K || node->op_params[0] == GGML_SORT_ORDER_DESC;
    job->kernels->rows->sort(job->staging, tensor_row(in, row), descends, in->ne[0]);
    memcpy(tensor_row(node, row), job->staging, node->ne[0] * sizeof(int32_t));
}

static status sort_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *in = step->nodes[0]->src[0];
    for_each_row(workspace, step, in, (int)in->ne[0] / 4 + 1, sort_row, NULL);
    return STATUS_OK;
}

const struct op op_sort = {.accepts = sort_accepts, .run = sort_run};

static bool sum_rows_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    return has_same_rows(node) && node->type == GGML_TYPE_F32;
}

static void sum_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *in = job->node->src[0];
    *(float *)tensor_row(job->node, row) = job->kernels->rows->sum(tensor_row(in, row), false, in->ne[0]);
}

static status sum_rows_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    for_each_row(workspace, step, step->nodes[0]->src[0], 1, sum_row, NULL);
    return STATUS_OK;
}

const struct op op_sum_rows = {.accepts = sum_rows_accepts, .run = sum_rows_run};
