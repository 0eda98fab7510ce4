// The ops that the engine runs itself, and what they share.
#pragma once

#include "base/ggml_abi.h"
#include "cpu/workspace.h"

#include <string.h>

// Consecutive nodes of a graph that run together.
struct step {
    const struct op *op; // NULL for nodes that go to ggml
    struct ggml_tensor *const *nodes;
    int first; // the index of nodes[0] in the graph
    int count;
    const struct step *gather; // of an update of states that has merged its copies (states.h); else NULL
    int64_t slab_rows;         // if the first source's rows are slabs as far as they fill them; else 0
    bool is_merged;            // into another step, which does its work
    bool is_laid;              // the first source of nodes[0] is in the kernel layout
    bool expects_zeros;        // in its second source
    float density;             // the share of that source that is not zero in this run, if zeros are expected
};

struct op {
    // True only if running the node touches nothing outside its tensors, whatever their contents.
    bool (*accepts)(const struct kernels *kernels, const struct ggml_tensor *node);
    status (*run)(const struct workspace *workspace, const struct step *step, struct error *error);
    // Whether the step can also do the accepted node that follows it. May be NULL.
    bool (*absorbs)(const struct ggml_cgraph *graph, const struct step *step, const struct ggml_tensor *next);
    // The layouts in which it reads its first source.
    enum { WEIGHTS_STANDARD, WEIGHTS_EITHER, WEIGHTS_WANT_PANELS } weights;
};

extern const struct op op_activation, op_add_id, op_arithmetic, op_attention, op_concat, op_convolution,
    op_copy, op_delta_net, op_get_rows, op_l2_norm, op_mul_mat, op_mul_mat_id, op_norm, op_rope, op_scale,
    op_scan, op_set_rows, op_soft_max, op_sort, op_sum_rows;

// NULL if the node is ggml's to compute.
const struct op *op_find(const struct kernels *kernels, const struct ggml_tensor *node);

// Whether a tensor exists, has a sane, non-empty shape, and is aligned for its type.
bool tensor_is_sound(const struct ggml_tensor *tensor);

// Whether it is sound, and the values of each row are adjacent.
bool tensor_has_rows(const struct ggml_tensor *tensor);

bool tensor_has_float_rows(const struct ggml_tensor *tensor);

bool tensors_overlap(const struct ggml_tensor *a, const struct ggml_tensor *b);

// Converts rows of a type to floats, or back; NULL if nothing does.
ggml_to_float_t type_to_float(const struct kernels *kernels, enum ggml_type type);
ggml_from_float_t type_from_float(const struct kernels *kernels, enum ggml_type type);

static inline float node_float(const struct ggml_tensor *node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

// The position of a row along dimensions 1 to 3.
struct row_index {
    int64_t i1, i2, i3;
};

static inline void *tensor_row(const struct ggml_tensor *tensor, struct row_index row) {
    return (char *)tensor->data + row.i1 * tensor->nb[1] + row.i2 * tensor->nb[2] + row.i3 * tensor->nb[3];
}

static inline int64_t index_wrapped(int64_t index, int64_t count) {
    return index < count ? index : count == 1 ? 0 : index % count;
}

// For a tensor that repeats to fill a larger shape.
static inline void *tensor_row_repeated(const struct ggml_tensor *tensor, struct row_index row) {
    const int64_t *ne = tensor->ne;
    return tensor_row(tensor, (struct row_index){index_wrapped(row.i1, ne[1]), index_wrapped(row.i2, ne[2]),
                                                 index_wrapped(row.i3, ne[3])});
}

// One call's share of for_each_row().
struct row_job {
    const struct kernels *kernels;
    const struct step *step;
    const struct ggml_tensor *node; // the step's first
    void *context;
    void *staging; // THREAD_STAGING_BYTES
    bool is_first; // the staging holds nothing from the row before
};

typedef void row_function(const struct row_job *job, struct row_index row);

// Calls `function` for each row of `shape`, on as many threads as pay. `cost` is the work for one value, in
// units of a copy.
void for_each_row(const struct workspace *workspace, const struct step *step, const struct ggml_tensor *shape,
                  int cost, row_function *function, void *context);

// The factor on a head's mask under ALiBi.
float alibi_slope(float max_bias, int64_t head, int64_t head_count);
