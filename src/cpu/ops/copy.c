// CPY, CONT and DUP: the same values in the same order, under another type, shape or strides. CONCAT is
// two such copies.
#include "cpu/ops/op.h"

// Rows that are strided or this short are copied value by value, several rows side by side. That reads whole
// cache lines of a transposed tensor.
#define SHORT_ROW_VALUES 8
#define TILE_ROWS 16
#define GRAIN_VALUES 8192

static bool has_plain_values(const struct ggml_tensor *tensor) {
    size_t size = ggml_type_size(tensor->type);
    return !ggml_is_quantized(tensor->type) && (size == 2 || size == 4);
}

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
        return node->type == in->type && has_plain_values(in);
    }
    return node->type == in->type || (in->type == GGML_TYPE_F32 && type_from_float(kernels, node->type)) ||
           (node->type == GGML_TYPE_F32 && type_to_float(kernels, in->type));
}

static struct ggml_tensor seen_in_shape(const struct ggml_tensor *tensor, const struct ggml_tensor *shape) {
    struct ggml_tensor seen = *tensor;
    if (ggml_are_same_shape(tensor, shape)) return seen;
    memcpy(seen.ne, shape->ne, sizeof seen.ne);
    seen.nb[0] = ggml_type_size(tensor->type);
    seen.nb[1] = ggml_row_size(tensor->type, shape->ne[0]);
    seen.nb[2] = seen.nb[1] * shape->ne[1];
    seen.nb[3] = seen.nb[2] * shape->ne[2];
    return seen;
}

// Both have the same shape.
struct copy {
    struct ggml_tensor from, to;
};

static inline void copy_tile(const struct copy *copy, struct row_index first, int64_t row_count,
                             size_t size) {
    const char *in = tensor_row(&copy->from, first);
    char *out = tensor_row(&copy->to, first);
    const size_t in_stride = copy->from.nb[1], out_stride = copy->to.nb[1];
    for (int64_t left = copy->to.ne[0]; left > 0; left--, in += copy->from.nb[0], out += copy->to.nb[0]) {
        for (int64_t row = 0; row < row_count; row++)
            memmove(out + row * out_stride, in + row * in_stride, size);
    }
}

static int64_t tiles_per_matrix(const struct copy *copy) {
    return (copy->to.ne[1] - 1) / TILE_ROWS + 1;
}

static void copy_tiles(void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const struct copy *copy = context;
    const int64_t *ne = copy->to.ne, tiles = tiles_per_matrix(copy);
    const bool is_half = ggml_type_size(copy->to.type) == 2;
    for (int64_t index = first; index < end; index++) {
        struct row_index row = {index % tiles * TILE_ROWS, index / tiles % ne[2], index / tiles / ne[2]};
        if (is_half) {
            copy_tile(copy, row, MIN(TILE_ROWS, ne[1] - row.i1), 2);
        } else {
            copy_tile(copy, row, MIN(TILE_ROWS, ne[1] - row.i1), 4);
        }
    }
}

static void copy_row(const struct row_job *job, struct row_index row) {
    const struct copy *copy = job->context;
    const struct ggml_tensor *from = &copy->from, *to = &copy->to;
    void *in = tensor_row(from, row), *out = tensor_row(to, row);
    if (from->type == to->type) {
        memmove(out, in, ggml_row_size(to->type, to->ne[0]));
    } else if (from->type == GGML_TYPE_F32) {
        type_from_float(job->kernels, to->type)(in, out, to->ne[0]);
    } else {
        type_to_float(job->kernels, from->type)(in, out, to->ne[0]);
    }
}

static void copy_values(const struct workspace *workspace, const struct step *step, struct copy *copy) {
    const int64_t *ne = copy->to.ne;
    bool has_long_rows =
        tensor_has_rows(&copy->from) && tensor_has_rows(&copy->to) && ne[0] > SHORT_ROW_VALUES;
    if (has_long_rows || copy->from.type != copy->to.type || !has_plain_values(&copy->to)) {
        for_each_row(workspace, step, &copy->to, 1, copy_row, copy);
    } else {
        pool_run(workspace->pool, tiles_per_matrix(copy) * ne[2] * ne[3],
                 GRAIN_VALUES / (TILE_ROWS * ne[0]) + 1, copy_tiles, copy);
    }
}

static status copy_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0], *shape = copy_shape(node);
    copy_values(workspace, step,
                &(struct copy){seen_in_shape(node->src[0], shape), seen_in_shape(node, shape)});
    return STATUS_OK;
}

const struct op op_copy = {.accepts = copy_accepts, .run = copy_run};

static bool concat_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    const struct ggml_tensor *a = node->src[0], *b = node->src[1];
    int32_t joined = node->op_params[0];
    if (!tensor_is_sound(node) || !tensor_is_sound(a) || !tensor_is_sound(b)) return false;
    if (joined < 0 || joined >= GGML_MAX_DIMS || !has_plain_values(node)) return false;
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        if (i == joined ? a->ne[i] + b->ne[i] != node->ne[i]
                        : a->ne[i] != node->ne[i] || b->ne[i] != node->ne[i]) {
            return false;
        }
    }
    return a->type == node->type && b->type == node->type;
}

static status concat_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0];
    int32_t joined = node->op_params[0];
    struct copy copy = {.to = *node};
    for (int s = 0; s < 2; s++) {
        copy.from = *node->src[s];
        copy.to.ne[joined] = copy.from.ne[joined];
        if (s == 1) copy.to.data = (char *)node->data + node->src[0]->ne[joined] * node->nb[joined];
        copy_values(workspace, step, &copy);
    }
    return STATUS_OK;
}

const struct op op_concat = {.accepts = concat_accepts, .run = concat_run};
