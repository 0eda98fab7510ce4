// SOFT_MAX, with its mask, ALiBi and sinks.
#include "cpu/ops/op.h"

#include <math.h>

static bool soft_max_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    const struct ggml_tensor *in = node->src[0], *mask = node->src[1], *sinks = node->src[2];
    if (!tensor_has_float_rows(node) || !tensor_has_float_rows(in) || !ggml_are_same_shape(node, in)) {
        return false;
    }
    if (sinks && !(tensor_has_float_rows(sinks) && sinks->ne[0] >= node->ne[2])) return false;
    return !mask || (tensor_has_rows(mask) && (mask->type == GGML_TYPE_F16 || mask->type == GGML_TYPE_F32) &&
                     mask->ne[0] == node->ne[0] && mask->ne[1] >= node->ne[1]);
}

static void soft_max_row(const struct row_job *job, struct row_index row) {
    const struct row_kernels *kernels = job->kernels->rows;
    const struct ggml_tensor *node = job->node, *mask = node->src[1], *sinks = node->src[2];
    struct score_bias bias = {.scale = node_float(node, 0),
                              .slope = alibi_slope(node_float(node, 1), row.i2, node->ne[2]),
                              .mask = mask ? tensor_row_repeated(mask, row) : NULL,
                              .mask_is_half = mask && mask->type == GGML_TYPE_F16};
    float *out = tensor_row(node, row);
    float sink = sinks ? ((const float *)sinks->data)[row.i2] : -INFINITY;
    float peak = fmaxf(kernels->score(out, tensor_row(node->src[0], row), &bias, node->ne[0]), sink);
    float sum = kernels->exponentiate(out, peak, node->ne[0]) + (sinks ? expf(sink - peak) : 0.0f);
    kernels->scale(out, out, 1.0f / sum, 0.0f, node->ne[0]);
}

static status soft_max_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    for_each_row(workspace, step, step->nodes[0], 6, soft_max_row, NULL);
    return STATUS_OK;
}

const struct op op_soft_max = {.accepts = soft_max_accepts, .run = soft_max_run};
