// A GATED_DELTA_NET node, built by hand because the arguments of ggml_gated_delta_net() differ between
// versions.
#pragma once

#include "base/op_forms.h"

// Whether the states have a dimension for each of rows, columns and heads, rather than one for all three.
static inline bool delta_net_is_revised(void) {
    return *op_revision(GGML_OP_GATED_DELTA_NET) != 0;
}

// Of queries, keys, values, logarithms of decays, rates and states.
static inline struct ggml_tensor *delta_net_node(struct ggml_context *context,
                                                 struct ggml_tensor *sources[6]) {
    const int64_t *ne = sources[2]->ne;
    struct ggml_tensor *node =
        ggml_new_tensor_2d(context, GGML_TYPE_F32, ne[0] * ne[1], (ne[2] + ne[0]) * ne[3]);
    for (int i = 0; i < 6; i++) node->src[i] = sources[i];
    node->op = GGML_OP_GATED_DELTA_NET;
    node->op_params[0] = delta_net_is_revised(); // the count of states to keep
    return node;
}
