// Checks the row and expert numbers that a graph is given, before a GPU uses them; its kernels do not.
// Numbers that the graph itself computes stay on the GPU, unchecked.
#pragma once

#include "base/status.h"
#include "wire/inflate.h"

#define INDEX_NOTES 32

struct device;
struct region;

// The largest number in a small write, so that the indices of each token need not be read back.
struct index_note {
    ggml_backend_buffer_t buffer; // NULL if the note is free
    const uint8_t *address;
    size_t size;
    uint64_t peak_of_32_bits;
    uint64_t peak_of_64_bits;
};

// Starts zeroed.
struct index_notes {
    struct index_note notes[INDEX_NOTES];
    unsigned evictions;
};

// `bytes` are what the region holds.
void indices_note(const struct region *region, const uint8_t *bytes);
void indices_forget(const struct region *region);

// Each tensor of indices that a graph is given, with the node that allows it the fewest. Release with free().
struct index_inputs *index_inputs_find(const struct inflated_graph *inflated);

MUST_CHECK status index_inputs_check(const struct index_inputs *inputs, struct device *device,
                                     struct error *error);
