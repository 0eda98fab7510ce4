#include "cpu/ops/op.h"

#include "base/op_forms.h"

#include <math.h>

// Copying this many values takes about as long as handing them to another core.
#define ROW_GRAIN_VALUES 16384

// Keeps every product of a count and a size far from overflow.
#define MAX_ELEMENTS ((int64_t)1 << 40)

static const struct op *const ops[GGML_OP_COUNT] = {
    [GGML_OP_ADD] = &op_arithmetic,
    [GGML_OP_ADD_ID] = &op_add_id,
    [GGML_OP_ARGSORT] = &op_sort,
    [GGML_OP_CLAMP] = &op_activation,
    [GGML_OP_CONCAT] = &op_concat,
    [GGML_OP_CONT] = &op_copy,
    [GGML_OP_CPY] = &op_copy,
    [GGML_OP_DIV] = &op_arithmetic,
    [GGML_OP_DUP] = &op_copy,
    [GGML_OP_FLASH_ATTN_EXT] = &op_attention,
    [GGML_OP_GATED_DELTA_NET] = &op_delta_net,
    [GGML_OP_GET_ROWS] = &op_get_rows,
    [GGML_OP_GLU] = &op_activation,
    [GGML_OP_L2_NORM] = &op_l2_norm,
    [GGML_OP_MUL] = &op_arithmetic,
    [GGML_OP_MUL_MAT] = &op_mul_mat,
    [GGML_OP_MUL_MAT_ID] = &op_mul_mat_id,
    [GGML_OP_NORM] = &op_norm,
    [GGML_OP_RMS_NORM] = &op_norm,
    [GGML_OP_ROPE] = &op_rope,
    [GGML_OP_SCALE] = &op_scale,
    [GGML_OP_SET_ROWS] = &op_set_rows,
    [GGML_OP_SOFT_MAX] = &op_soft_max,
    [GGML_OP_SQR] = &op_activation,
    [GGML_OP_SSM_CONV] = &op_convolution,
    [GGML_OP_SSM_SCAN] = &op_scan,
    [GGML_OP_SUB] = &op_arithmetic,
    [GGML_OP_SUM_ROWS] = &op_sum_rows,
    [GGML_OP_TOP_K] = &op_sort,
    [GGML_OP_UNARY] = &op_activation,
};

const struct op *op_find(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct op *op = (unsigned)node->op < GGML_OP_COUNT ? ops[node->op] : NULL;
    return op && op_has_known_form(node) && op->accepts(kernels, node) ? op : NULL;
}

bool tensor_is_sound(const struct ggml_tensor *tensor) {
    if (!tensor || !tensor->data || (unsigned)tensor->type >= GGML_TYPE_COUNT) return false;
    const struct ggml_type_traits *traits = ggml_get_type_traits(tensor->type);
    if (traits->blck_size == 0 || tensor->ne[0] % traits->blck_size) return false;
    size_t alignment = MIN(traits->type_size & -traits->type_size, traits->is_quantized ? 4 : 8);
    uintptr_t addresses = (uintptr_t)tensor->data;
    int64_t elements = 1;
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        if (tensor->ne[i] < 1 || tensor->ne[i] > INT32_MAX) return false;
        if (__builtin_mul_overflow(elements, tensor->ne[i], &elements)) return false;
        addresses |= tensor->nb[i];
    }
    return elements <= MAX_ELEMENTS && (addresses & (alignment - 1)) == 0;
}

bool tensor_has_rows(const struct ggml_tensor *tensor) {
    return tensor_is_sound(tensor) && (tensor->nb[0] == ggml_type_size(tensor->type) || tensor->ne[0] == 1);
}

bool tensor_has_float_rows(const struct ggml_tensor *tensor) {
    return tensor_has_rows(tensor) && tensor->type == GGML_TYPE_F32;
}

bool tensors_overlap(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    return a_start < b_start + ggml_nbytes(b) && b_start < a_start + ggml_nbytes(a);
}

ggml_to_float_t type_to_float(const struct kernels *kernels, enum ggml_type type) {
    ggml_to_float_t own = kernels->floats[type].to_float;
    return own ? own : ggml_get_type_traits(type)->to_float;
}

ggml_from_float_t type_from_float(const struct kernels *kernels, enum ggml_type type) {
    if (kernels->floats[type].from_float) return kernels->floats[type].from_float;
    // ggml's other quantisers need tables set up first, or assert on some values.
    bool is_plain = type == GGML_TYPE_BF16 || type == GGML_TYPE_Q4_0 || type == GGML_TYPE_Q4_1 ||
                    type == GGML_TYPE_Q5_0 || type == GGML_TYPE_Q5_1 || type == GGML_TYPE_IQ4_NL;
    return is_plain ? ggml_get_type_traits(type)->from_float_ref : NULL;
}

struct row_loop {
    const struct workspace *workspace;
    const struct step *step;
    const int64_t *ne;
    row_function *function;
    void *context;
};

static void run_rows(void *context, int64_t first, int64_t end, int thread) {
    const struct row_loop *loop = context;
    const int64_t *ne = loop->ne;
    struct row_job job = {.kernels = loop->workspace->kernels,
                          .step = loop->step,
                          .node = loop->step->nodes[0],
                          .context = loop->context,
                          .staging = loop->workspace->threads[thread].staging,
                          .is_first = true};
    struct row_index row = {first % ne[1], first / ne[1] % ne[2], first / ne[1] / ne[2]};
    for (int64_t index = first; index < end; index++) {
        loop->function(&job, row);
        job.is_first = false;
        if (++row.i1 < ne[1]) continue;
        row.i1 = 0;
        if (++row.i2 < ne[2]) continue;
        row.i2 = 0;
        row.i3++;
    }
}

void for_each_row(const struct workspace *workspace, const struct step *step, const struct ggml_tensor *shape,
                  int cost, row_function *function, void *context) {
    struct row_loop loop = {workspace, step, shape->ne, function, context};
    int64_t grain = ROW_GRAIN_VALUES / ((shape->ne[0] + 32) * cost) + 1;
    pool_run(workspace->pool, ggml_nrows(shape), grain, run_rows, &loop);
}

float alibi_slope(float max_bias, int64_t head, int64_t head_count) {
    if (!(max_bias > 0.0f)) return 1.0f;
    int64_t power = 1;
    while (2 * power <= head_count) power *= 2;
    float steps = head < power ? (float)(head + 1) : (float)(head - power) + 0.5f;
    return exp2f(-max_bias * steps / (float)power);
}
