// What the protocol knows about particular ops.
#pragma once

#include "base/status.h"

#include <ggml.h>

// Such an op's parameters are addresses of code in the client. It is never sent, and never run.
bool op_holds_function(enum ggml_op op);

// Whether a device may want more than ggml_nbytes() for this tensor. The client asks only about these, and a
// worker runs on its CPU any other node for which its device wants more.
bool tensor_may_be_padded(const struct ggml_tensor *tensor);

// That the node has the sources its op needs and, for the ops of language models, that their types and shapes
// agree. ggml checks these when a node is made, which for a worker never happens.
MUST_CHECK status op_check(const struct ggml_tensor *node, struct error *error);
