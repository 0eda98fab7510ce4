#include "wire/inflate.h"

#include "wire/op_rules.h"
#include "wire/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>

// Keeps every product of counts, and every sum of spans, far from overflow.
#define MAX_EXTENT ((uint64_t)1 << 48)

status buffer_table_find(const struct buffer_table *table, struct location at, uint64_t size,
                         ggml_backend_buffer_t *buffer, struct error *error) {
    *buffer = at.buffer < table->count ? table->buffers[at.buffer] : NULL;
    if (!*buffer) return FAIL(error, STATUS_INVALID, "there is no buffer %" PRIu64, at.buffer);
    if (at.offset <= (*buffer)->size && size <= (*buffer)->size - at.offset) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "%" PRIu64 " bytes at offset %" PRIu64 " exceed a buffer of %zu", size,
                at.offset, (*buffer)->size);
}

static bool product_fits(uint64_t a, uint64_t b) {
    uint64_t product = 0;
    return !__builtin_mul_overflow(a, b, &product) && product <= MAX_EXTENT;
}

static size_t type_alignment(enum ggml_type type) {
    size_t size = ggml_type_size(type);
    return ggml_blck_size(type) == 1 ? size : 2 - size % 2;
}

static status set_shape(const struct tensor_record *record, struct ggml_tensor *tensor, struct error *error) {
    if (!type_exists(record->type)) return FAIL(error, STATUS_INVALID, "unknown type %" PRIu64, record->type);
    tensor->type = (enum ggml_type)record->type;
    uint64_t elements = 1;
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        uint64_t count = MAX(record->counts[i], 1);
        if (!product_fits(elements, count)) return FAIL(error, STATUS_INVALID, "impossible shape");
        elements *= count;
        if (!product_fits(count, record->strides[i]) || record->strides[i] % type_alignment(tensor->type)) {
            return FAIL(error, STATUS_INVALID, "impossible stride");
        }
        tensor->ne[i] = (int64_t)record->counts[i];
        tensor->nb[i] = record->strides[i];
    }
    if (tensor->ne[0] % ggml_blck_size(tensor->type)) {
        return FAIL(error, STATUS_INVALID, "its rows are not whole blocks of %s",
                    ggml_type_name(tensor->type));
    }
    if (tensor->ne[0] > 1 && tensor->nb[0] < ggml_type_size(tensor->type)) {
        return FAIL(error, STATUS_INVALID, "impossible stride");
    }
    return STATUS_OK;
}

static status set_place(const struct tensor_record *record, const struct buffer_table *table,
                        struct ggml_tensor *tensor, struct error *error) {
    struct location at = record->at;
    if (ggml_is_empty(tensor)) {
        // It touches no memory, and ggml lets its offset point anywhere.
        if (!at.buffer) return STATUS_OK;
        at.offset = 0;
    }
    TRY(buffer_table_find(table, at, ggml_nbytes(tensor), &tensor->buffer, error));
    if (at.offset % type_alignment(tensor->type)) return FAIL(error, STATUS_INVALID, "misaligned offset");
    tensor->data = (char *)ggml_backend_buffer_get_base(tensor->buffer) + at.offset;
    return STATUS_OK;
}

static status set_origin(const struct tensor_record *record, size_t index, struct ggml_tensor *tensor,
                         struct error *error) {
    if (record->view_of == REFERENCE_SELF || record->view_of > index + 1) {
        return FAIL(error, STATUS_INVALID, "it views a tensor that does not precede it");
    }
    struct ggml_tensor *origin = tensor - (record->view_of - 1);
    if (origin->buffer != tensor->buffer || (uintptr_t)origin->data > (uintptr_t)tensor->data) {
        return FAIL(error, STATUS_INVALID, "it lies outside the tensor it views");
    }
    tensor->view_src = origin;
    tensor->view_offs = (uintptr_t)tensor->data - (uintptr_t)origin->data;
    return STATUS_OK;
}

static status set_op(const struct tensor_record *record, size_t index, struct ggml_tensor *tensor,
                     struct error *error) {
    if (record->op >= GGML_OP_COUNT) return FAIL(error, STATUS_INVALID, "unknown op %" PRIu64, record->op);
    tensor->op = (enum ggml_op)record->op;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        uint64_t reference = record->sources[i];
        // A cast names itself as its destination.
        bool may_be_self = tensor->op == GGML_OP_CPY && i == 1;
        if (reference > index + 1 || (reference == REFERENCE_SELF && !may_be_self)) {
            return FAIL(error, STATUS_INVALID, "source %d does not precede it", i);
        }
        if (reference) tensor->src[i] = tensor - (reference - 1);
    }
    for (size_t i = 0; i < COUNT_OF(tensor->op_params); i++) {
        tensor->op_params[i] = (int32_t)(uint32_t)(record->parameters[i / 2] >> i % 2 * 32);
    }
    return op_check(tensor, error);
}

static status inflate_tensor(const struct tensor_record *record, size_t index,
                             const struct buffer_table *table, bool placed, struct ggml_tensor *tensor,
                             struct error *error) {
    if (record->flags > INT32_MAX || record->use_count > INT32_MAX) {
        return FAIL(error, STATUS_INVALID, "impossible flags or use count");
    }
    tensor->flags = (int32_t)record->flags;
    tensor->buffer = table->empty;
    TRY(set_shape(record, tensor, error));
    if (placed) TRY(set_place(record, table, tensor, error));
    if (record->view_of) TRY(set_origin(record, index, tensor, error));
    return record->op == GGML_OP_NONE ? STATUS_OK : set_op(record, index, tensor, error);
}

status inflate_graph(const struct flat_graph *flat, const struct buffer_table *table, bool placed,
                     struct inflated_graph *inflated, struct error *error) {
    struct ggml_init_params arena = {.mem_size = ggml_graph_overhead_custom(flat->count, false),
                                     .no_alloc = true};
    inflated->context = ggml_init(arena);
    inflated->graph = ggml_new_graph_custom(inflated->context, flat->count, false);
    inflated->tensors = alloc_zeroed(flat->count, sizeof *inflated->tensors);
    inflated->tensor_count = flat->count;
    for (size_t i = 0; i < flat->count; i++) {
        struct ggml_tensor *tensor = &inflated->tensors[i];
        status result = inflate_tensor(&flat->records[i], i, table, placed, tensor, error);
        if (result != STATUS_OK) {
            error_format(error, "tensor %zu of a graph (%s): %s", i, ggml_op_name(tensor->op), error->text);
            inflated_graph_free(inflated);
            return result;
        }
        if (tensor->op == GGML_OP_NONE) continue;
        ggml_graph_add_node(inflated->graph, tensor);
        graph_set_use_count(inflated->graph, tensor, (int32_t)flat->records[i].use_count);
    }
    return STATUS_OK;
}

void inflated_graph_free(struct inflated_graph *inflated) {
    ggml_free(inflated->context);
    free(inflated->tensors);
    *inflated = (struct inflated_graph){0};
}
