// Later versions of ggml keep an op's name while they give it more parameters or sources, or change its
// meaning. An op's form is how many of each a node uses.
#pragma once

#include <ggml.h>

// Whether the node computes what its op did at first: in ggml 0.12, or when it came. Caravan's kernels do
// that.
bool op_has_known_form(const struct ggml_tensor *node);

// Whether an older ggml that has the node's op, in this revision, is known to compute the node as ours does.
bool op_suits_version(const struct ggml_tensor *node, uint64_t version);

// MAJOR.MINOR.PATCH as one number, which keeps their order.
uint64_t version_number(const char *text);

// Empty unless this ggml has changed the op's meaning; then a mark that differs for each meaning.
const char *op_revision(enum ggml_op op);
