// Writes requests as a stock llama.cpp client does, for the seeds and for tests against a worker.
#pragma once

#include "wire/stock.h"

// A buffer on the worker, which stands for the local buffer that a tensor lies in.
struct stock_buffer {
    uint64_t id;
    uint64_t base;
};

// Starts a request; its body is whatever is written before stock_end(), which takes the result.
size_t stock_begin(struct writer *writer, enum stock_command command);
void stock_end(struct writer *writer, size_t start);

// Accepts NULL.
void stock_write_tensor(struct writer *writer, const struct ggml_tensor *tensor, struct stock_buffer buffer);

// The bodies of a COMPUTE and of an ALLOC_SIZE, for device 0.
void stock_write_graph(struct writer *writer, const struct ggml_cgraph *graph, struct stock_buffer buffer);
void stock_write_question(struct writer *writer, const struct ggml_tensor *tensor,
                          struct stock_buffer buffer);
