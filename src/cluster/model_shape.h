// What a token of a model costs, as far as the tensors and metadata of its GGUF files tell.
#pragma once

#include "base/status.h"

#include <ggml.h>
#include <limits.h>

#define MAX_MODEL_LAYERS 512 // llama.cpp's own limit
#define MAX_SAMPLE_MATRICES 16

struct work {
    double stored_bytes;
    double read_bytes; // by one token, which uses only some of the experts
    double multiply_adds;
};

// A layer from the middle of the model, recast as matrices of one size with the same mix of types.
struct layer_sample {
    size_t matrix_count;
    enum ggml_type types[MAX_SAMPLE_MATRICES];
    double multiply_adds;
    int64_t heads; // these three are 0 without ordinary attention
    int64_t kv_heads;
    int64_t head_width;
};

// A tensor split cuts each part of a layer, and the head, into whole grains.
enum part { PART_ATTENTION, PART_FEED_FORWARD, PART_HEAD, PART_COUNT };

struct model_shape {
    char path[PATH_MAX]; // of the first file
    char architecture[64];
    unsigned layer_count;
    struct work before[MAX_MODEL_LAYERS + 2]; // running totals; the output head follows the last layer
    bool is_head_tied;                        // it is also the embedding
    uint64_t width;
    uint64_t vocabulary;
    uint64_t trained_context;
    double attention_fraction; // of the bytes of its layers that a token reads
    double stored_attention_fraction;
    uint64_t grains[PART_COUNT];
    struct layer_sample sample;
};

// `path` may be any file of a split model.
MUST_CHECK status model_shape_read(const char *path, struct model_shape *shape, struct error *error);

// Of layers [first, end), where the head counts as one more.
static inline struct work model_work(const struct model_shape *shape, unsigned first, unsigned end) {
    const struct work *low = &shape->before[first];
    const struct work *high = &shape->before[end];
    return (struct work){high->stored_bytes - low->stored_bytes, high->read_bytes - low->read_bytes,
                         high->multiply_adds - low->multiply_adds};
}
