// GET_ROWS, SET_ROWS and ADD_ID: rows chosen by indices that are only known at run time.
#include "cpu/ops/op.h"

#include <inttypes.h>
#include <stdatomic.h>

struct indexed {
    const struct ggml_tensor *indices;
    int64_t row_count;
    atomic_bool failed;
    _Atomic int64_t bad_index;
};

// Each index is checked as it is used, since a graph may let the op overwrite its own indices.
static inline bool read_index(struct indexed *indexed, struct row_index row, int64_t *index) {
    const struct ggml_tensor *indices = indexed->indices;
    const char *from = tensor_row_repeated(indices, (struct row_index){row.i2, row.i3, 0});
    from += row.i1 * indices->nb[0];
    *index =
        indices->type == GGML_TYPE_I64 ? *(const volatile int64_t *)from : *(const volatile int32_t *)from;
    if (*index >= 0 && *index < indexed->row_count) return true;
    atomic_store(&indexed->bad_index, *index);
    atomic_store(&indexed->failed, true);
    return false;
}

static status indexed_result(const struct step *step, struct indexed *indexed, struct error *error) {
    if (!atomic_load(&indexed->failed)) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "%s was given row %" PRId64 " of a tensor with %" PRId64 " rows",
                ggml_op_name(step->nodes[0]->op), atomic_load(&indexed->bad_index), indexed->row_count);
}

static bool has_index_per_row(const struct ggml_tensor *indices, const struct ggml_tensor *rows) {
    return tensor_is_sound(indices) && indices->type == GGML_TYPE_I32 && indices->ne[0] == rows->ne[1] &&
           indices->ne[1] == rows->ne[2] && indices->ne[2] == rows->ne[3];
}

static bool get_rows_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct ggml_tensor *table = node->src[0];
    if (!tensor_has_rows(node) || !tensor_has_rows(table) || !has_index_per_row(node->src[1], node))
        return false;
    bool converts = node->type == GGML_TYPE_F32 && type_to_float(kernels, table->type);
    return (converts || (node->type == GGML_TYPE_I32 && table->type == GGML_TYPE_I32)) &&
           table->ne[0] == node->ne[0] && table->ne[2] == node->ne[2] && table->ne[3] == node->ne[3];
}

static void get_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node, *table = node->src[0];
    struct row_index source = row;
    if (!read_index(job->context, row, &source.i1)) return;
    const uint8_t *from = tensor_row(table, source);
    int lanes = job->kernels->lanes, lane = (int)(source.i1 % lanes);
    if (job->step->is_laid && source.i1 - lane + lanes <= table->ne[1]) {
        job->kernels->quant[table->type].extract(from - lane * table->nb[1], table->nb[1], lane, 1,
                                                 job->staging);
        from = job->staging;
    }
    if (table->type == node->type) {
        memmove(tensor_row(node, row), from, node->ne[0] * sizeof(float));
    } else {
        type_to_float(job->kernels, table->type)(from, tensor_row(node, row), node->ne[0]);
    }
}

static status get_rows_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    const struct ggml_tensor *node = step->nodes[0];
    struct indexed indexed = {.indices = node->src[1], .row_count = node->src[0]->ne[1]};
    for_each_row(workspace, step, node, ggml_is_quantized(node->src[0]->type) ? 8 : 1, get_row, &indexed);
    return indexed_result(step, &indexed, error);
}

const struct op op_get_rows = {.accepts = get_rows_accepts, .run = get_rows_run, .weights = WEIGHTS_EITHER};

static bool set_rows_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct ggml_tensor *rows = node->src[0], *indices = node->src[1];
    return tensor_has_rows(node) && type_from_float(kernels, node->type) && tensor_has_float_rows(rows) &&
           rows->ne[0] == node->ne[0] && rows->ne[2] == node->ne[2] && rows->ne[3] == node->ne[3] &&
           tensor_is_sound(indices) && (indices->type == GGML_TYPE_I64 || indices->type == GGML_TYPE_I32) &&
           indices->ne[0] == rows->ne[1];
}

struct scatter {
    struct indexed indexed;
    const struct ggml_tensor *node;
    ggml_from_float_t from_float;
    int64_t parts;
};

// A thread takes a part of the destination and passes over every index, so that where an index repeats the
// last row wins, whatever the timing.
static void scatter_rows(void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    struct scatter *scatter = context;
    const struct ggml_tensor *node = scatter->node, *rows = node->src[0];
    for (struct row_index row = {0}; row.i3 < rows->ne[3]; row.i3++) {
        for (row.i2 = 0; row.i2 < rows->ne[2]; row.i2++) {
            for (row.i1 = 0; row.i1 < rows->ne[1]; row.i1++) {
                struct row_index target = row;
                if (!read_index(&scatter->indexed, row, &target.i1)) return;
                int64_t part = target.i1 / 8 & (scatter->parts - 1);
                if (part < first || part >= end) continue;
                const float *from = tensor_row(rows, row);
                scatter->from_float(from, tensor_row(node, target), rows->ne[0]);
            }
        }
    }
}

// A transposed cache is written as rows of one value. They are converted many at a time.
static void scatter_values(struct scatter *scatter) {
    const struct ggml_tensor *node = scatter->node, *values = node->src[0];
    ggml_fp16_t halves[256];
    for (int64_t first = 0; first < values->ne[1]; first += COUNT_OF(halves)) {
        int64_t count = MIN(values->ne[1] - first, (int64_t)COUNT_OF(halves));
        scatter->from_float((const float *)values->data + first, halves, count);
        for (int64_t i = 0; i < count; i++) {
            struct row_index target = {0};
            if (!read_index(&scatter->indexed, (struct row_index){.i1 = first + i}, &target.i1)) return;
            *(ggml_fp16_t *)tensor_row(node, target) = halves[i];
        }
    }
}

static status set_rows_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    const struct ggml_tensor *node = step->nodes[0], *rows = node->src[0];
    struct scatter scatter = {.indexed = {.indices = node->src[1], .row_count = node->ne[1]},
                              .node = node,
                              .from_float = type_from_float(workspace->kernels, node->type),
                              .parts = rows->ne[0] >= 64 && ggml_nelements(rows) >= 32768 ? 16 : 1};
    if (node->type == GGML_TYPE_F16 && ggml_nelements(rows) == rows->ne[1] && rows->nb[1] == sizeof(float)) {
        scatter_values(&scatter);
    } else {
        pool_run(workspace->pool, scatter.parts, 1, scatter_rows, &scatter);
    }
    return indexed_result(step, &scatter.indexed, error);
}

const struct op op_set_rows = {.accepts = set_rows_accepts, .run = set_rows_run};

static bool add_id_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    return tensor_has_float_rows(node) && tensor_has_float_rows(node->src[0]) &&
           ggml_are_same_shape(node, node->src[0]) && tensor_has_float_rows(node->src[1]) &&
           node->src[1]->ne[0] == node->ne[0] && has_index_per_row(node->src[2], node);
}

static void add_id_row(const struct row_job *job, struct row_index row) {
    const struct ggml_tensor *node = job->node;
    struct row_index bias = {0};
    if (!read_index(job->context, row, &bias.i1)) return;
    job->kernels->rows->combine(ARITHMETIC_ADD, tensor_row(node, row), tensor_row(node->src[0], row),
                                tensor_row(node->src[1], bias), false, node->ne[0]);
}

static status add_id_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    const struct ggml_tensor *node = step->nodes[0];
    struct indexed indexed = {.indices = node->src[2], .row_count = node->src[1]->ne[1]};
    for_each_row(workspace, step, node, 1, add_id_row, &indexed);
    return indexed_result(step, &indexed, error);
}

const struct op op_add_id = {.accepts = add_id_accepts, .run = add_id_run};
