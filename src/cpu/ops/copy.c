// CPY, CONT and DUP: the same values in the same order, under another type, shape or strides.
#include "cpu/ops/op.h"

static bool is_packed(const struct ggml_tensor *tensor) {
    return tensor_has_rows(tensor) && ggml_is_contiguous(tensor);
}

// The tensor whose rows the copy goes by. The other has the same shape, or is contiguous.
static const struct ggml_tensor *copy_shape(const struct ggml_tensor *node) {
    return is_packed(node) ? node->src[0] : node;
}

static bool copy_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct ggml_tensor *in = node->src[0];
    if (!tensor_is_sound(node) || !tensor_is_sound(in) || ggml_nelements(node) != ggml_nelements(in))
        return false;
    if (!ggml_are_same_shape(node, in) && !is_packed(node) && !is_packed(in)) return false;
    int64_t length = copy_shape(node)->ne[0];
    if (length % ggml_blck_size(node->type) || length % ggml_blck_size(in->type)) return false;
    if (!tensor_has_rows(node) || !tensor_has_rows(in)) {
        return node->type == in->type && !ggml_is_quantized(in->type) &&
               (ggml_type_size(in->type) == 2 || ggml_type_size(in->type) == 4);
    }
    return node->type == in->type || (in->type == GGML_TYPE_F32 && type_from_float(kernels, node->type)) ||
           (node->type == GGML_TYPE_F32 && type_to_float(kernels, in->type));
}

// A tensor seen in the shape that the copy goes by.
struct side {
    struct ggml_tensor tensor;
    size_t value_bytes;
};

static struct side side_in_shape(const struct ggml_tensor *tensor, const struct ggml_tensor *shape) {
    struct side side = {*tensor, ggml_type_size(tensor->type)};
    if (ggml_are_same_shape(tensor, shape)) return side;
    side.tensor.nb[0] = side.value_bytes;
    side.tensor.nb[1] = ggml_row_size(tensor->type, shape->ne[0]);
    side.tensor.nb[2] = side.tensor.nb[1] * shape->ne[1];
    side.tensor.nb[3] = side.tensor.nb[2] * shape->ne[2];
    return side;
}

struct copy {
    struct side from, to;
    int64_t length;
    size_t row_bytes;
    bool is_strided;
};

static inline void copy_strided(char *to, size_t to_stride, const char *from, size_t from_stride, size_t size,
                                int64_t count) {
    for (int64_t i = 0; i < count; i++) memmove(to + i * to_stride, from + i * from_stride, size);
}

static void copy_row(const struct row_job *job, struct row_index row) {
    const struct copy *copy = job->context;
    const struct ggml_tensor *from = &copy->from.tensor, *to = &copy->to.tensor;
    void *in = tensor_row(from, row), *out = tensor_row(to, row);
    if (copy->is_strided && copy->from.value_bytes == 4) {
        copy_strided(out, to->nb[0], in, from->nb[0], 4, copy->length);
    } else if (copy->is_strided) {
        copy_strided(out, to->nb[0], in, from->nb[0], 2, copy->length);
    } else if (from->type == to->type) {
        memmove(out, in, copy->row_bytes);
    } else if (from->type == GGML_TYPE_F32) {
        type_from_float(job->kernels, to->type)(in, out, copy->length);
    } else {
        type_to_float(job->kernels, from->type)(in, out, copy->length);
    }
}

static status copy_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0], *shape = copy_shape(node);
    struct copy copy = {.from = side_in_shape(node->src[0], shape),
                        .to = side_in_shape(node, shape),
                        .length = shape->ne[0],
                        .row_bytes = ggml_row_size(node->type, shape->ne[0]),
                        .is_strided = !tensor_has_rows(node) || !tensor_has_rows(node->src[0])};
    for_each_row(workspace, step, shape, copy.is_strided ? 4 : 1, copy_row, &copy);
    return STATUS_OK;
}

const struct op op_copy = {.accepts = copy_accepts, .run = copy_run};
