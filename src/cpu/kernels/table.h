// The kernels of the instruction set being compiled that only its table refers to.
#pragma once

#include "cpu/kernels/vector.h"

extern const struct sparse_kernels OF_THIS_SET(sparse_kernels)[GGML_TYPE_COUNT];
extern const struct recurrent_kernels OF_THIS_SET(recurrent_kernels);
