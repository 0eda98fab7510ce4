// The graph that takes some of a block's choices through their experts, on the GPU or on the CPU.
//
// With several tokens, each choice passes for a token that chose one expert. So no token names a slot twice,
// which CUDA cannot take, and neither side computes anything for the other side's choices.
#pragma once

#include "worker/experts/block.h"

// The most choices in one share. It bounds the bench, and the tokens that a GPU's kernel sees at once.
#define MAX_SHARE_CHOICES 512

struct share {
    struct ggml_context *context;
    struct ggml_cgraph *graph;
};

// Where a share's tensors go. All but the input lie in `bench`.
struct share_site {
    bool is_gpu;
    ggml_backend_buffer_t bench;
    uint8_t *ids;  // for each choice: its slot on the GPU, its expert on the CPU
    uint8_t *rows; // for each choice: its row of the input
    uint8_t *results;
    uint8_t *work;
    ggml_backend_buffer_t input_buffer;
    void *input;
};

// For the largest share: the bytes at `work`, and those that the GPU may scribble on after the results.
void share_measure(const struct device *device, const struct block *block, size_t *work_bytes,
                   size_t *trailing_bytes);

struct share share_build(const struct device *device, const struct block *block, const struct bank *bank,
                         const struct share_site *site, int64_t choice_count);

// Accepts a zeroed share, and leaves one.
void share_free(struct share *share);
