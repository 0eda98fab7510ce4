// A graph in its flat form: one record of plain numbers per tensor, sources before the nodes that read them.
// Both ends keep this form, and a graph travels as its difference from one they both have, or from nothing.
#pragma once

#include "wire/message.h"

#include <ggml.h>

// A reference to another record: 0 is none, 1 the record itself, 2 the one before it, and so on. A cycle
// cannot be written down.
#define REFERENCE_SELF 1

struct tensor_record {
    uint64_t type;
    uint64_t op; // GGML_OP_NONE: a leaf, or a result from outside this graph
    uint64_t flags;
    uint64_t use_count;
    struct location at;
    uint64_t view_of;
    uint64_t counts[GGML_MAX_DIMS];
    uint64_t strides[GGML_MAX_DIMS];
    uint64_t sources[10];
    uint64_t parameters[8]; // two 32-bit op parameters each, the first in the low half
};

#define RECORD_WORDS (sizeof(struct tensor_record) / sizeof(uint64_t))

_Static_assert(GGML_MAX_SRC == 10 && GGML_MAX_OP_PARAMS == 64, "the protocol fixes these sizes");

// Starts zeroed.
struct flat_graph {
    struct tensor_record *records;
    size_t count;
};

static inline const uint64_t *flat_graph_words(const struct flat_graph *graph) {
    return (const uint64_t *)graph->records;
}

void flat_graph_free(struct flat_graph *graph);
struct flat_graph flat_graph_copy(const struct flat_graph *graph);
bool flat_graph_uses_buffer(const struct flat_graph *graph, uint64_t buffer);

// How many words differ between two graphs of one length; stops counting at `limit`.
size_t flat_graph_distance(const struct flat_graph *a, const struct flat_graph *b, size_t limit);

// `base` is NULL, or a graph of the same length.
void flat_graph_encode(const struct flat_graph *graph, const struct flat_graph *base, struct writer *writer);

// A QUERY, INIT_TENSOR or LAY_OUT about the graph's last tensor. Its payload replaces what `storage` held.
struct message flat_graph_message(enum message_type type, const struct flat_graph *graph,
                                  struct writer *storage);

MUST_CHECK status flat_graph_decode(const uint8_t *bytes, size_t size, uint64_t count,
                                    const struct flat_graph *base, struct flat_graph *graph,
                                    struct error *error);
