// The recurrent nodes, built by hand because the arguments of ggml's constructors differ between versions.
#pragma once

#include "base/op_forms.h"

static inline struct ggml_tensor *recurrent_node(struct ggml_tensor *node, enum ggml_op op,
                                                 struct ggml_tensor **sources, int count) {
    for (int i = 0; i < count; i++) node->src[i] = sources[i];
    node->op = op;
    node->op_params[0] = *op_revision(op) != 0; // the count of states to keep
    return node;
}

// Whether its states have a dimension for each of rows, columns and heads, rather than one for all three.
static inline bool delta_net_is_revised(void) {
    return *op_revision(GGML_OP_GATED_DELTA_NET) != 0;
}

// Of queries, keys, values, logarithms of decays, rates and states.
static inline struct ggml_tensor *delta_net_node(struct ggml_context *context,
                                                 struct ggml_tensor *sources[6]) {
    const int64_t *ne = sources[2]->ne;
    return recurrent_node(ggml_new_tensor_2d(context, GGML_TYPE_F32, ne[0] * ne[1], (ne[2] + ne[0]) * ne[3]),
                          GGML_OP_GATED_DELTA_NET, sources, 6);
}

// Of a cache of states, values, steps, logarithms of decays, keys, queries and each sequence's place in the
// cache.
static inline struct ggml_tensor *scan_node(struct ggml_context *context, struct ggml_tensor *sources[7]) {
    const int64_t *ne = sources[1]->ne;
    int64_t count = ne[0] * ne[1] * (ne[2] + sources[0]->ne[0]) * ne[3];
    return recurrent_node(ggml_new_tensor_1d(context, GGML_TYPE_F32, count), GGML_OP_SSM_SCAN, sources, 7);
}
