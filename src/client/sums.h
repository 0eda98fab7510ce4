// The hooks through which ggml's tensor split adds up partial results. The client only queues one command on
// each rank; the workers do the rest among themselves.
#pragma once

#include <ggml-backend.h>

// NULL, which makes ggml use its own generic sum, unless the backends are distinct devices of ours.
void *sums_open(ggml_backend_t *backends, size_t count);
void sums_close(void *context);

// One tensor for each backend.
bool sums_add_up(void *group, struct ggml_tensor **tensors);
