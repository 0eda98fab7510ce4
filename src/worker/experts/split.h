// Runs a block with its hits on the GPU and its misses on the CPU, at the same time. It waits for the GPU
// once, to learn the choices, and leaves work queued there; the node `merge` must be queued next.
#pragma once

#include "worker/experts/share.h"

// Shares of up to so many choices are kept, because CUDA replays only graphs that keep their addresses.
#define MAX_KEPT_CHOICES 32

// Offsets that hold in both benches, and then in the host's alone.
struct bench_layout {
    size_t lists; // two for each share, after the order in which to merge
    size_t list_bytes;
    size_t results;
    size_t result_rows;
    size_t work;
    size_t gpu_bytes;
    size_t gpu_control; // the order and the GPU's lists, on their way there
    size_t ids;
    size_t input;
    size_t host_bytes;
};

struct split {
    struct block block;
    struct bank *bank;
    struct bench_layout layout;
    struct ggml_tensor ids; // on the GPU, as are the next four
    struct ggml_tensor input;
    struct ggml_tensor results;
    struct ggml_tensor order;
    struct ggml_tensor merge;
    struct share kept[MAX_KEPT_CHOICES];
};

struct bench_layout bench_layout_for(const struct device *device, const struct block *block);

// The benches must be large enough. NULL if the block's operands are not on the GPU, or the GPU refuses it.
struct split *split_new(struct tiers *tiers, const struct block *block, struct bank *bank);

// Accepts NULL.
void split_free(struct split *split);

// `bank_is_idle` says that nothing queued on the GPU uses the bank.
MUST_CHECK status split_run(struct tiers *tiers, struct split *split, bool bank_is_idle, struct error *error);
