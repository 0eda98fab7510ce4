// Op and type numbers differ between builds of ggml. A worker lists its own by name, and the client
// translates into the worker's numbers.
#pragma once

#include "base/bytes.h"

#include <ggml.h>

#define WORD_UNKNOWN (-1)

// Indexed by our numbers; holds the worker's, or WORD_UNKNOWN.
struct vocabulary {
    int16_t types[GGML_TYPE_COUNT];
    int16_t ops[GGML_OP_COUNT];
    int16_t unary_ops[GGML_UNARY_OP_COUNT];
    int16_t glu_ops[GGML_GLU_OP_COUNT];
    uint64_t version;  // of the worker's ggml, as version_number() gives it
    int version_order; // negative if that is older than ours, positive if it is newer
    bool is_same_build;
};

// Lists the loaded ggml's names.
void vocabulary_write(struct writer *writer);
void vocabulary_read(struct reader *reader, struct vocabulary *vocabulary);

// The worker's number, or WORD_UNKNOWN.
int vocabulary_type(const struct vocabulary *vocabulary, enum ggml_type type);

// The worker's number for the node's op, and the node's parameters in the worker's terms. WORD_UNKNOWN if its
// ggml lacks the op, or might take the node to mean something else.
int vocabulary_op(const struct vocabulary *vocabulary, const struct ggml_tensor *node, int32_t *parameters);

// False for numbers out of range, and for the gaps that retired types left.
bool type_exists(uint64_t type);
