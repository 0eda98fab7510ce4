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
};

// Lists the loaded ggml's names.
void vocabulary_write(struct writer *writer);
void vocabulary_read(struct reader *reader, struct vocabulary *vocabulary);

// False for numbers out of range, and for the gaps that retired types left.
bool type_exists(uint64_t type);
