// What the plugin offers to `caravan`'s own commands, beyond being a ggml backend.
#pragma once

#include <ggml-backend.h>

// If this variable is set, a permanent failure ends the program at once with LOSS_STATUS, and so does the end
// of its parent. Otherwise a program that is not waiting for a result lives on, and fails every request.
#define LOSS_VARIABLE "CARAVAN_INTERNAL_END_ON_LOSS"
#define LOSS_STATUS 75

// For a program that aborts to refuse its input. If this is set it leaves no core, and llama.cpp's logging
// thread gets a moment to write the reason.
#define SOFT_ABORT_VARIABLE "CARAVAN_INTERNAL_SOFT_ABORT"

// Asked of the registry by name. Names the transport between two devices that have exchanged data, or between
// the first and the client if the second is NULL.
#define TRANSPORT_FUNCTION "caravan_transport"
typedef void transport_function(ggml_backend_dev_t first, ggml_backend_dev_t second, char *name, size_t size);
