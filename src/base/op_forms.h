// Later versions of ggml keep an op's name while they give it more parameters or sources, or change its
// meaning. An op's form is how many of each a node uses.
#pragma once

#include <ggml.h>

// Whether the node means what it would in ggml 0.12, which is what Caravan's own kernels compute.
bool op_has_known_form(const struct ggml_tensor *node);

// Whether the node means the same in every ggml that has its op, in this revision.
bool op_has_common_form(const struct ggml_tensor *node);

// Empty unless this ggml has changed the op's meaning; then a mark that differs for each meaning.
const char *op_revision(enum ggml_op op);
