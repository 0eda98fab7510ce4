// ggml's CPU backend, for the nodes that the engine has no kernels for.
#pragma once

#include "base/ggml_abi.h"
#include "cpu/workspace.h"

struct fallback {
    ggml_backend_t backend;
    ggml_backend_set_n_threads_t set_thread_count;
};

MUST_CHECK status fallback_open(struct fallback *fallback, struct error *error);

// Accepts a zeroed one.
void fallback_close(struct fallback *fallback);

MUST_CHECK status fallback_check(const struct fallback *fallback, const struct ggml_tensor *node,
                                 struct error *error);

MUST_CHECK status fallback_run(const struct fallback *fallback, const struct workspace *workspace,
                               struct ggml_cgraph *nodes, struct error *error);
