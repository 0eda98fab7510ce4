// Runs a fuzzed graph on the CPU engine, which promises to stay inside the tensors of any node that it takes.
#pragma once

#include "wire/inflate.h"

// Does nothing with a graph that is large, or that needs ggml. Ends the program if a byte changes that is no
// node's result. `with_noise` fills the buffers with random bytes rather than small indices.
void execute_on_engine(const struct inflated_graph *inflated, bool with_noise);
