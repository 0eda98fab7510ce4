// Which products have inputs that are mostly zero. The ops before a product say that it may; its inputs tell.
#pragma once

#include "base/ggml_abi.h"
#include "cpu/kernels.h"

// Reads CARAVAN_CPU_SPARSITY, which is on unless it says otherwise.
MUST_CHECK status sparsity_setting(bool *is_on, struct error *error);

// Whether a tensor comes from a ReLU, through ops that keep zeros.
bool sparsity_is_expected(const struct ggml_tensor *tensor);

// The density by which to choose the layout of a product's weights, given that of its inputs.
float sparsity_of_batch(const struct kernels *kernels, const struct ggml_tensor *product, float density);

// About what share of a tensor's values is not zero. It must have rows of floats.
float sparsity_sample_density(const struct ggml_tensor *tensor);
