// ADD, SUB, MUL, DIV, SCALE, SQR, CLAMP, UNARY and GLU.
#include "cpu/ops/op.h"

static bool maps_float_rows(const struct ggml_tensor *node) {
    return tensor_has_float_rows(node) && tensor_has_float_rows(node->src[0]) &&
           ggml_are_same_shape(node, node->src[0]);
}

static bool arithmetic_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    return maps_float_rows(node) && tensor_has_float_rows(node->src[1]) &&
           ggml_can_repeat(node->src[1], node);
}

static void arithmetic_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node;
    enum arithmetic kind = node->op == GGML_OP_ADD   ? ARITHMETIC_ADD
                           : node->op == GGML_OP_SUB ? ARITHMETIC_SUBTRACT
                           : node->op == GGML_OP_MUL ? ARITHMETIC_MULTIPLY
                                                     : ARITHMETIC_DIVIDE;
    float *out = tensor_row(node, row);
    const float *a = tensor_row(node->src[0], row), *b = tensor_row_repeated(node->src[1], row);
    bool is_scalar = node->src[1]->ne[0] == 1;
    int64_t run = is_scalar ? node->ne[0] : node->src[1]->ne[0];
    for (int64_t at = 0; at < node->ne[0]; at += run) {
        job->kernels->rows->combine(kind, out + at, a + at, b, is_scalar, run);
    }
}

static status arithmetic_run(const struct workspace *workspace, const struct step *step,
                             struct error *error) {
    (void)error;
    for_each_row(workspace, step, step->nodes[0], 1, arithmetic_row, NULL);
    return STATUS_OK;
}

const struct op op_arithmetic = {.accepts = arithmetic_accepts, .run = arithmetic_run};

static bool scale_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    return maps_float_rows(node);
}

static void scale_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node;
    job->kernels->rows->scale(tensor_row(node, row), tensor_row(node->src[0], row), node_float(node, 0),
                              node_float(node, 1), node->ne[0]);
}

static status scale_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    for_each_row(workspace, step, step->nodes[0], 1, scale_row, NULL);
    return STATUS_OK;
}

const struct op op_scale = {.accepts = scale_accepts, .run = scale_run};

static bool find_activation(const struct ggml_tensor *node, struct activation *activation) {
    static const struct {
        enum ggml_op op;
        int32_t variant;
        struct activation activation;
    } known[] = {
        {GGML_OP_GLU, GGML_GLU_OP_SWIGLU, {.kind = ACTIVATION_SILU}},
        {GGML_OP_GLU, GGML_GLU_OP_GEGLU, {.kind = ACTIVATION_GELU}},
        {GGML_OP_GLU, GGML_GLU_OP_GEGLU_QUICK, {.kind = ACTIVATION_GELU_QUICK}},
        {GGML_OP_GLU, GGML_GLU_OP_REGLU, {.kind = ACTIVATION_RELU}},
        {GGML_OP_GLU, GGML_GLU_OP_SWIGLU_OAI, {.kind = ACTIVATION_CLAMPED_SILU}},
        {GGML_OP_UNARY, GGML_UNARY_OP_SILU, {.kind = ACTIVATION_SILU}},
        {GGML_OP_UNARY, GGML_UNARY_OP_GELU, {.kind = ACTIVATION_GELU}},
        {GGML_OP_UNARY, GGML_UNARY_OP_GELU_QUICK, {.kind = ACTIVATION_GELU_QUICK}},
        {GGML_OP_UNARY, GGML_UNARY_OP_RELU, {.kind = ACTIVATION_RELU}},
        {GGML_OP_UNARY, GGML_UNARY_OP_SIGMOID, {.kind = ACTIVATION_SIGMOID}},
        {GGML_OP_UNARY, GGML_UNARY_OP_TANH, {.kind = ACTIVATION_TANH}},
        {GGML_OP_UNARY, GGML_UNARY_OP_SOFTPLUS, {.kind = ACTIVATION_SOFTPLUS}},
    };
    if (node->op == GGML_OP_SQR || node->op == GGML_OP_CLAMP) {
        *activation = (struct activation){node->op == GGML_OP_SQR ? ACTIVATION_SQUARE : ACTIVATION_CLAMP,
                                          node_float(node, 0), node_float(node, 1)};
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (known[i].op != node->op || known[i].variant != node->op_params[0]) continue;
        *activation = (struct activation){known[i].activation.kind, node_float(node, 2), node_float(node, 3)};
        return true;
    }
    return false;
}

static bool activation_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    struct activation activation;
    const struct ggml_tensor *in = node->src[0], *gates = node->src[1];
    if (!find_activation(node, &activation)) return false;
    if (node->op != GGML_OP_GLU) return maps_float_rows(node);
    if (gates)
        return maps_float_rows(node) && tensor_has_float_rows(gates) && ggml_are_same_shape(node, gates);
    return tensor_has_float_rows(node) && tensor_has_float_rows(in) && in->ne[0] / 2 == node->ne[0] &&
           in->ne[1] == node->ne[1] && in->ne[2] == node->ne[2] && in->ne[3] == node->ne[3];
}

static void activation_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node;
    const float *in = tensor_row(node->src[0], row), *gates = NULL;
    if (node->op == GGML_OP_GLU && node->src[1]) {
        gates = tensor_row(node->src[1], row);
    } else if (node->op == GGML_OP_GLU) {
        bool is_swapped = node->op_params[1];
        gates = is_swapped ? in : in + node->ne[0];
        in = is_swapped ? in + node->ne[0] : in;
    }
    const struct activation *activation = job->context;
    job->kernels->rows->activate(*activation, tensor_row(node, row), in, gates, node->ne[0]);
}

static status activation_run(const struct workspace *workspace, const struct step *step,
                             struct error *error) {
    (void)error;
    struct activation activation;
    find_activation(step->nodes[0], &activation);
    for_each_row(workspace, step, step->nodes[0], 4, activation_row, &activation);
    return STATUS_OK;
}

const struct op op_activation = {.accepts = activation_accepts, .run = activation_run};
