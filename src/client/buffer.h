// ggml's buffer types and buffers, for memory on a worker's device.
#pragma once

#include "base/ggml_abi.h"

// A buffer type's context is its `struct remote_device`.
extern const struct buffer_type_methods remote_buffer_type_methods;
