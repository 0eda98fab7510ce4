// A batch of matrix-vector products on the matrices of one tensor. A column is one product: a matrix, an
// input and an output. Consecutive columns of the same matrix are computed together.
#pragma once

#include "cpu/ops/op.h"

#define BATCH_MAX_COLUMNS 8192

struct product;

// Whether the engine multiplies these weights by these inputs, their other dimensions aside.
bool product_accepts(const struct kernels *kernels, const struct ggml_tensor *weights,
                     const struct ggml_tensor *inputs, const struct ggml_tensor *outputs);

// How many inputs each matrix of a product's weights has, on average.
int64_t product_columns_per_matrix(const struct ggml_tensor *node);

// An empty batch for the step's first two sources. It lives in the shared scratch.
struct product *product_begin(const struct workspace *workspace, const struct step *step);

// How many inputs a batch takes: at least one, and at most BATCH_MAX_COLUMNS.
int product_input_capacity(const struct product *product);

// Returns what to pass to product_add_column(), any number of times before the next flush.
const void *product_add_input(struct product *product, const void *row);

void product_add_column(struct product *product, const void *matrix, const void *input, float *output);

// Adds a column with an input of its own, and flushes the batch if that fills it.
void product_add(struct product *product, const void *matrix, const void *row, float *output);

// Computes the batch and empties it.
void product_flush(struct product *product);
