#include "cpu/fallback.h"

// Below this, waking ggml's threads and then ours again costs more than they save.
#define THREADED_FROM_ELEMENTS 131072

status fallback_open(struct fallback *fallback, struct error *error) {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    fallback->backend = device ? ggml_backend_dev_init(device, NULL) : NULL;
    if (!fallback->backend) return FAIL(error, STATUS_UNSUPPORTED, "ggml's CPU backend is not loaded");
    fallback->set_thread_count = (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads");
    if (fallback->set_thread_count) return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED, "ggml's CPU backend does not let its thread count be set");
}

void fallback_close(struct fallback *fallback) {
    if (fallback->backend) ggml_backend_free(fallback->backend);
}

status fallback_check(const struct fallback *fallback, const struct ggml_tensor *node, struct error *error) {
    if (ggml_backend_supports_op(fallback->backend, node)) return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED, "the CPU cannot compute %s on these types",
                ggml_op_name(node->op));
}

static bool is_worth_threads(const struct ggml_cgraph *nodes) {
    for (int i = 0; i < nodes->node_count; i++) {
        const struct ggml_tensor *node = nodes->nodes[i];
        if (op_is_layout_only(node->op)) continue;
        // A node that is a view, such as a write to a cache, is as large as its input.
        if (!node->view_src && ggml_nelements(node) >= THREADED_FROM_ELEMENTS) return true;
        for (int s = 0; s < (node->op == GGML_OP_SET_ROWS ? 1 : GGML_MAX_SRC); s++) {
            if (node->src[s] && ggml_nelements(node->src[s]) >= THREADED_FROM_ELEMENTS) return true;
        }
    }
    return false;
}

status fallback_run(const struct fallback *fallback, const struct workspace *workspace,
                    struct ggml_cgraph *nodes, struct error *error) {
    int thread_count = is_worth_threads(nodes) ? workspace->thread_count : 1;
    if (thread_count > 1) pool_rest(workspace->pool);
    fallback->set_thread_count(fallback->backend, thread_count);
    enum ggml_status result = ggml_backend_graph_compute(fallback->backend, nodes);
    if (result == GGML_STATUS_SUCCESS) return STATUS_OK;
    return FAIL(error, result == GGML_STATUS_ALLOC_FAILED ? STATUS_NO_MEMORY : STATUS_SYSTEM,
                "ggml's CPU backend failed on %s: %s", ggml_op_name(nodes->nodes[0]->op),
                ggml_status_to_string(result));
}
