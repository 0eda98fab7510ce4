// Which memory holds weights in the kernel layout (see kernels/panels.h), and which must stay in the standard
// one. Rows that do not fill a matrix's last panel keep the standard layout. Laid weights whose inputs are
// mostly zero go on from panels to slabs (see kernels/slabs.h), as far as their rows fill those.
#pragma once

#include "cpu/workspace.h"

struct layouts {
    const struct workspace *workspace;
    struct region *regions; // disjoint, by address
    size_t count;
    size_t capacity;
    uint64_t generation; // changes whenever weights are laid out, restored or forgotten
};

void layouts_release(struct layouts *layouts);

// Marks a tensor to be laid out by layouts_commit(), if it can be and nothing is known about its memory.
void layouts_propose(struct layouts *layouts, const struct ggml_tensor *weights);

void layouts_commit(struct layouts *layouts);

// Whether exactly this tensor is laid out or proposed.
bool layouts_holds(const struct layouts *layouts, const struct ggml_tensor *weights);

// Call before each use of laid weights, with the share of their input that is not zero. Moves them between
// panels and slabs to suit, and returns the rows of a slab, or 0 for panels.
int64_t layouts_adapt(struct layouts *layouts, const struct ggml_tensor *weights, bool reads_slabs,
                      float density);

// Weights that overlap these bytes return to the standard layout, or lose their proposal, for good.
void layouts_expose(struct layouts *layouts, const void *data, size_t size_bytes);

// Copies bytes out in the standard layout.
void layouts_read(const struct layouts *layouts, const uint8_t *data, size_t size_bytes, uint8_t *copy);

// Drops all knowledge of these bytes, without restoring them.
void layouts_forget(struct layouts *layouts, const void *data, size_t size_bytes);
