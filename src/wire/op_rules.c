#include "wire/op_rules.h"

bool op_holds_function(enum ggml_op op) {
    return op == GGML_OP_MAP_CUSTOM1 || op == GGML_OP_MAP_CUSTOM2 || op == GGML_OP_MAP_CUSTOM3 ||
           op == GGML_OP_CUSTOM;
}

bool tensor_may_be_padded(const struct ggml_tensor *tensor) {
    enum ggml_op op = tensor->op;
    return ggml_is_quantized(tensor->type) || op == GGML_OP_FLASH_ATTN_EXT || op == GGML_OP_MUL_MAT_ID ||
           op == GGML_OP_CUMSUM || op == GGML_OP_ARGSORT || op == GGML_OP_TOP_K;
}

// Whether `part`, repeated, fills `whole`.
static bool divides(int64_t part, int64_t whole) {
    return part > 0 && whole % part == 0;
}

static bool has_shape(const struct ggml_tensor *tensor, int64_t n0, int64_t n1, int64_t n2, int64_t n3) {
    return tensor->ne[0] == n0 && tensor->ne[1] == n1 && tensor->ne[2] == n2 && tensor->ne[3] == n3;
}

static bool batches_divide(const struct ggml_tensor *part, const struct ggml_tensor *whole) {
    return divides(part->ne[2], whole->ne[2]) && divides(part->ne[3], whole->ne[3]);
}

static bool is_float_vector(const struct ggml_tensor *tensor, int64_t least_length) {
    return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) && tensor->ne[0] >= least_length;
}

static bool elementwise_fits(const struct ggml_tensor *node) {
    return ggml_are_same_shape(node, node->src[0]);
}

static bool unary_fits(const struct ggml_tensor *node) {
    return (uint32_t)node->op_params[0] < GGML_UNARY_OP_COUNT && elementwise_fits(node);
}

static bool broadcast_fits(const struct ggml_tensor *node) {
    return elementwise_fits(node) && ggml_can_repeat(node->src[1], node);
}

static bool copy_fits(const struct ggml_tensor *node) {
    return ggml_nelements(node) == ggml_nelements(node->src[0]);
}

static bool concat_fits(const struct ggml_tensor *node) {
    int32_t along = node->op_params[0];
    bool fits = along >= 0 && along < GGML_MAX_DIMS;
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        int64_t first = node->src[0]->ne[i];
        int64_t second = node->src[1]->ne[i];
        fits = fits && (i == along ? node->ne[i] == first + second : node->ne[i] == first && first == second);
    }
    return fits;
}

static bool product_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *weight = node->src[0];
    const struct ggml_tensor *input = node->src[1];
    return node->type == GGML_TYPE_F32 && weight->ne[0] == input->ne[0] && batches_divide(weight, input) &&
           has_shape(node, weight->ne[1], input->ne[1], input->ne[2], input->ne[3]);
}

static bool expert_product_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *experts = node->src[0];
    const struct ggml_tensor *input = node->src[1];
    const struct ggml_tensor *ids = node->src[2];
    return node->type == GGML_TYPE_F32 && ids->type == GGML_TYPE_I32 && experts->ne[0] == input->ne[0] &&
           experts->ne[3] == 1 && input->ne[3] == 1 && has_shape(ids, node->ne[1], input->ne[2], 1, 1) &&
           divides(input->ne[1], ids->ne[0]) && has_shape(node, experts->ne[1], ids->ne[0], input->ne[2], 1);
}

static bool get_rows_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *table = node->src[0];
    const struct ggml_tensor *rows = node->src[1];
    return rows->type == GGML_TYPE_I32 && has_shape(rows, node->ne[1], table->ne[2], table->ne[3], 1) &&
           has_shape(node, table->ne[0], rows->ne[0], rows->ne[1], rows->ne[2]);
}

static bool set_rows_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *values = node->src[0];
    const struct ggml_tensor *rows = node->src[1];
    return (rows->type == GGML_TYPE_I32 || rows->type == GGML_TYPE_I64) && rows->ne[3] == 1 &&
           has_shape(values, node->ne[0], rows->ne[0], node->ne[2], node->ne[3]) &&
           divides(rows->ne[1], node->ne[2]) && divides(rows->ne[2], node->ne[3]);
}

static bool rope_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *positions = node->src[1];
    int32_t rotated = node->op_params[1];
    int64_t per_token = node->op_params[2] & GGML_ROPE_TYPE_MROPE ? 4 : 1;
    return elementwise_fits(node) && rotated >= 0 && rotated <= node->ne[0] && rotated % 2 == 0 &&
           positions->type == GGML_TYPE_I32 && has_shape(positions, per_token * node->ne[2], 1, 1, 1) &&
           (!node->src[2] || is_float_vector(node->src[2], rotated / 2));
}

static bool mask_fits(const struct ggml_tensor *mask, int64_t width, const struct ggml_tensor *rows) {
    return !mask || ((mask->type == GGML_TYPE_F16 || mask->type == GGML_TYPE_F32) && mask->ne[0] >= width &&
                     mask->ne[1] >= rows->ne[1] && batches_divide(mask, rows));
}

static bool soft_max_fits(const struct ggml_tensor *node) {
    return elementwise_fits(node) && mask_fits(node->src[1], node->ne[0], node) &&
           (!node->src[2] || is_float_vector(node->src[2], node->ne[2]));
}

static bool attention_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *queries = node->src[0];
    const struct ggml_tensor *keys = node->src[1];
    const struct ggml_tensor *values = node->src[2];
    return queries->ne[0] == keys->ne[0] && keys->ne[1] == values->ne[1] && batches_divide(keys, queries) &&
           batches_divide(values, queries) && mask_fits(node->src[3], keys->ne[1], queries) &&
           (!node->src[4] || is_float_vector(node->src[4], queries->ne[2])) &&
           has_shape(node, values->ne[0], queries->ne[2], queries->ne[1], queries->ne[3]);
}

static bool gate_fits(const struct ggml_tensor *node) {
    const struct ggml_tensor *input = node->src[0];
    return (uint32_t)node->op_params[0] < GGML_GLU_OP_COUNT &&
           (!node->src[1] || ggml_are_same_shape(input, node->src[1])) &&
           has_shape(node, input->ne[0] / (node->src[1] ? 1 : 2), input->ne[1], input->ne[2], input->ne[3]);
}

static bool loss_fits(const struct ggml_tensor *node) {
    return ggml_is_scalar(node) && ggml_are_same_shape(node->src[0], node->src[1]);
}

// An op that is not listed needs one source.
static const struct {
    int extra_sources;
    bool (*fits)(const struct ggml_tensor *node);
} rules[GGML_OP_COUNT] = {
    [GGML_OP_ARANGE] = {-1, NULL},
    [GGML_OP_DUP] = {0, copy_fits},
    [GGML_OP_CONT] = {0, copy_fits},
    [GGML_OP_CPY] = {1, copy_fits},
    [GGML_OP_ADD] = {1, broadcast_fits},
    [GGML_OP_SUB] = {1, broadcast_fits},
    [GGML_OP_MUL] = {1, broadcast_fits},
    [GGML_OP_DIV] = {1, broadcast_fits},
    [GGML_OP_ADD_ID] = {2, elementwise_fits},
    [GGML_OP_ADD1] = {1, elementwise_fits},
    [GGML_OP_ACC] = {1, elementwise_fits},
    [GGML_OP_SET] = {1, elementwise_fits},
    [GGML_OP_SQR] = {0, elementwise_fits},
    [GGML_OP_SQRT] = {0, elementwise_fits},
    [GGML_OP_LOG] = {0, elementwise_fits},
    [GGML_OP_SIN] = {0, elementwise_fits},
    [GGML_OP_COS] = {0, elementwise_fits},
    [GGML_OP_SCALE] = {0, elementwise_fits},
    [GGML_OP_CLAMP] = {0, elementwise_fits},
    [GGML_OP_NORM] = {0, elementwise_fits},
    [GGML_OP_RMS_NORM] = {0, elementwise_fits},
    [GGML_OP_L2_NORM] = {0, elementwise_fits},
    [GGML_OP_ARGSORT] = {0, elementwise_fits},
    [GGML_OP_UNARY] = {0, unary_fits},
    [GGML_OP_GLU] = {0, gate_fits},
    [GGML_OP_CONCAT] = {1, concat_fits},
    [GGML_OP_MUL_MAT] = {1, product_fits},
    [GGML_OP_MUL_MAT_ID] = {2, expert_product_fits},
    [GGML_OP_GET_ROWS] = {1, get_rows_fits},
    [GGML_OP_SET_ROWS] = {1, set_rows_fits},
    [GGML_OP_ROPE] = {1, rope_fits},
    [GGML_OP_SOFT_MAX] = {0, soft_max_fits},
    [GGML_OP_FLASH_ATTN_EXT] = {2, attention_fits},
    [GGML_OP_OUT_PROD] = {1, NULL},
    [GGML_OP_IM2COL] = {1, NULL},
    [GGML_OP_SSM_CONV] = {1, NULL},
    [GGML_OP_SSM_SCAN] = {6, NULL},
    [GGML_OP_SOLVE_TRI] = {1, NULL},
    [GGML_OP_GATED_DELTA_NET] = {5, NULL},
    [GGML_OP_COUNT_EQUAL] = {1, NULL},
    [GGML_OP_SILU_BACK] = {1, NULL},
    [GGML_OP_RMS_NORM_BACK] = {1, NULL},
    [GGML_OP_GET_ROWS_BACK] = {1, NULL},
    [GGML_OP_SOFT_MAX_BACK] = {1, NULL},
    [GGML_OP_ROPE_BACK] = {1, rope_fits},
    [GGML_OP_IM2COL_BACK] = {1, NULL},
    [GGML_OP_IM2COL_3D] = {1, NULL},
    [GGML_OP_CONV_TRANSPOSE_1D] = {1, NULL},
    [GGML_OP_CONV_TRANSPOSE_2D] = {1, NULL},
    [GGML_OP_CONV_2D] = {1, NULL},
    [GGML_OP_CONV_2D_DW] = {1, NULL},
    [GGML_OP_CONV_3D] = {1, NULL},
    [GGML_OP_POOL_2D_BACK] = {1, NULL},
    [GGML_OP_FLASH_ATTN_BACK] = {3, NULL},
    [GGML_OP_ADD_REL_POS] = {2, NULL},
    [GGML_OP_RWKV_WKV6] = {5, NULL},
    [GGML_OP_RWKV_WKV7] = {6, NULL},
    [GGML_OP_GATED_LINEAR_ATTN] = {4, NULL},
    [GGML_OP_CROSS_ENTROPY_LOSS] = {1, loss_fits},
    [GGML_OP_CROSS_ENTROPY_LOSS_BACK] = {2, NULL},
    [GGML_OP_OPT_STEP_ADAMW] = {4, NULL},
    [GGML_OP_OPT_STEP_SGD] = {2, NULL},
};

status op_check(const struct ggml_tensor *node, struct error *error) {
    if (op_holds_function(node->op))
        return FAIL(error, STATUS_DENIED, "custom ops are never run for a client");
    for (int i = 0; i <= rules[node->op].extra_sources; i++) {
        if (!node->src[i]) return FAIL(error, STATUS_INVALID, "source %d is missing", i);
    }
    // An empty node is never computed.
    if (!rules[node->op].fits || ggml_is_empty(node) || rules[node->op].fits(node)) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "its shape, type or parameters do not agree with its sources");
}
