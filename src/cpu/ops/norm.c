// RMS_NORM and NORM, with the multiplication by weights that usually follows, and L2_NORM.
#include "cpu/ops/op.h"

#include <math.h>

static bool norm_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    return tensor_has_float_rows(node) && tensor_has_float_rows(node->src[0]) &&
           ggml_are_same_shape(node, node->src[0]);
}

static bool norm_absorbs(const struct ggml_cgraph *graph, const struct step *step,
                         const struct ggml_tensor *next) {
    const struct ggml_tensor *norm = step->nodes[0], *in = norm->src[0];
    if (step->count > 1 || next->op != GGML_OP_MUL || next->src[0] != norm) return false;
    bool is_private = tensor_is_private(graph, norm, 1) && !norm->view_src;
    // The allocator takes the input to be dead after the norm, and may have put the product anywhere on it.
    bool is_in_place = next->data == in->data && ggml_are_same_stride(next, in);
    return is_private && next->src[1]->ne[0] == norm->ne[0] && !tensors_overlap(next->src[1], norm) &&
           (is_in_place || !tensors_overlap(next, in));
}

static void norm_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *norm = job->node, *out = job->step->nodes[job->step->count - 1];
    const float *weights = out == norm ? NULL : tensor_row_repeated(out->src[1], row);
    job->kernels->rows->normalize(tensor_row(out, row), tensor_row(norm->src[0], row), weights,
                                  norm->op == GGML_OP_NORM, node_float(norm, 0), norm->ne[0]);
}

static status norm_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    for_each_row(workspace, step, step->nodes[0], 2, norm_row, NULL);
    return STATUS_OK;
}

const struct op op_norm = {.accepts = norm_accepts, .run = norm_run, .absorbs = norm_absorbs};

static void l2_norm_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node;
    const float *in = tensor_row(node->src[0], row);
    float length = fmaxf(sqrtf(job->kernels->rows->sum(in, true, node->ne[0])), node_float(node, 0));
    job->kernels->rows->scale(tensor_row(node, row), in, 1.0f / length, 0.0f, node->ne[0]);
}

static status l2_norm_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    for_each_row(workspace, step, step->nodes[0], 2, l2_norm_row, NULL);
    return STATUS_OK;
}

const struct op op_l2_norm = {.accepts = norm_accepts, .run = l2_norm_run};
