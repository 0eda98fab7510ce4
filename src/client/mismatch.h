// What happens when a worker's ggml is not this program's, and has no word for a node.
#pragma once

#include "client/cluster.h"

// A type that the worker lacks ends the program: llama.cpp asks before it loads any weight, and would keep
// those weights on this machine. An op is reported once, since ggml runs it here and the result is still
// right. Call with the cluster's lock.
void mismatch_report(const struct remote *remote, const struct ggml_tensor *node, const char *cause);
