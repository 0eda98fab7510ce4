// A block is a run of nodes that takes each choice of an expert through that expert's matrices, and in which
// no choice affects another. Its choices can therefore be computed apart, some on the GPU and some on the
// CPU. Blocks are found by their ops alone.
#pragma once

#include "worker/experts/banks.h"

#define MAX_BLOCK_NODES 32
#define MAX_EXPERTS 4096

struct block {
    struct ggml_tensor *const *nodes; // in the graph; the first and the last are MUL_MAT_ID
    int node_count;
    const struct ggml_tensor *ids;   // [choices of a token, tokens]
    const struct ggml_tensor *input; // a row for each token, or for each choice
    int32_t expert_count;
};

// The longest block that starts at a node and whose experts are in RAM. Only its last node is read outside
// it.
bool block_find(const struct ggml_cgraph *graph, int first, struct block *block);

// The place of a tensor among the block's nodes, or -1.
int block_index(const struct block *block, const struct ggml_tensor *tensor);

// Lists the block's stacks, one for each node at most, and returns their number.
size_t block_stacks(const struct block *block, struct stack stacks[MAX_BLOCK_NODES]);

static inline const struct ggml_tensor *block_result(const struct block *block) {
    return block->nodes[block->node_count - 1];
}

// llama.cpp's warm-up has every token choose every expert, which says nothing about their use.
static inline bool block_is_warm_up(const struct block *block) {
    return block->ids->ne[0] >= block->expert_count;
}
