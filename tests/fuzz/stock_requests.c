#include "fuzz/stock_requests.h"

#include <string.h>

size_t stock_begin(struct writer *writer, enum stock_command command) {
    write_fixed(writer, command, 1);
    write_fixed(writer, 0, STOCK_SIZE_BYTES);
    return writer->size;
}

void stock_end(struct writer *writer, size_t start) {
    store_fixed(writer->data + start - STOCK_SIZE_BYTES, writer->size - start, STOCK_SIZE_BYTES);
}

void stock_write_tensor(struct writer *writer, const struct ggml_tensor *tensor, struct stock_buffer buffer) {
    if (!tensor) {
        memset(write_span(writer, STOCK_TENSOR_BYTES), 0, STOCK_TENSOR_BYTES);
        return;
    }
    write_fixed(writer, (uintptr_t)tensor, 8);
    write_fixed(writer, tensor->type, 4);
    write_fixed(writer, buffer.id, 8);
    for (int i = 0; i < GGML_MAX_DIMS; i++) write_fixed(writer, (uint64_t)tensor->ne[i], 4);
    for (int i = 0; i < GGML_MAX_DIMS; i++) write_fixed(writer, tensor->nb[i], 4);
    write_fixed(writer, tensor->op, 4);
    write_bytes(writer, tensor->op_params, sizeof tensor->op_params);
    write_fixed(writer, (uint64_t)tensor->flags, 4);
    for (int i = 0; i < GGML_MAX_SRC; i++) write_fixed(writer, (uintptr_t)tensor->src[i], 8);
    write_fixed(writer, (uintptr_t)tensor->view_src, 8);
    write_fixed(writer, tensor->view_offs, 8);
    uintptr_t offset = (uintptr_t)tensor->data - (uintptr_t)ggml_backend_buffer_get_base(tensor->buffer);
    write_fixed(writer, buffer.base + offset, 8);
    write_bytes(writer, tensor->name, sizeof tensor->name);
    write_fixed(writer, 0, 4);
}

void stock_write_graph(struct writer *writer, const struct ggml_cgraph *graph, struct stock_buffer buffer) {
    write_fixed(writer, 0, 4);
    write_fixed(writer, (uint64_t)graph->node_count, 4);
    for (int i = 0; i < graph->node_count; i++) write_fixed(writer, (uintptr_t)graph->nodes[i], 8);
    write_fixed(writer, (uint64_t)graph->leaf_count + (uint64_t)graph->node_count, 4);
    for (int i = 0; i < graph->leaf_count; i++) stock_write_tensor(writer, graph->leaves[i], buffer);
    for (int i = 0; i < graph->node_count; i++) stock_write_tensor(writer, graph->nodes[i], buffer);
}

void stock_write_question(struct writer *writer, const struct ggml_tensor *tensor,
                          struct stock_buffer buffer) {
    write_fixed(writer, 0, 4);
    stock_write_tensor(writer, tensor, buffer);
    for (int i = 0; i < GGML_MAX_SRC; i++) stock_write_tensor(writer, tensor->src[i], buffer);
}
