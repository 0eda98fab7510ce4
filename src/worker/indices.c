#include "worker/indices.h"

#include "worker/device.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_NOTED_BYTES (16 * KIB)
#define WINDOW_BYTES MIB

struct index_use {
    const struct ggml_tensor *node;
    const struct ggml_tensor *indices; // NULL if the node has none
    uint64_t limit;
};

struct index_inputs {
    size_t count;
    struct index_use uses[];
};

// Unsigned, so that a negative number is a large one.
static uint64_t index_at(const uint8_t *bytes, size_t width) {
    uint64_t index = 0;
    memcpy(&index, bytes, width);
    return index;
}

static inline uint64_t peak_of(const uint8_t *bytes, size_t size, size_t width) {
    uint64_t peak = 0;
    for (size_t at = 0; at + width <= size; at += width) peak = MAX(peak, index_at(bytes + at, width));
    return peak;
}

void indices_note(const struct region *region, const uint8_t *bytes) {
    if (region->device->description->is_cpu || region->size > MAX_NOTED_BYTES) return;
    indices_forget(region);
    struct index_notes *all = &region->device->index_notes;
    unsigned place = 0;
    while (place < INDEX_NOTES && all->notes[place].buffer) place++;
    if (place == INDEX_NOTES) place = all->evictions++ % INDEX_NOTES;
    all->notes[place] = (struct index_note){region->buffer, region->address, region->size,
                                            peak_of(bytes, region->size, sizeof(int32_t)),
                                            peak_of(bytes, region->size, sizeof(int64_t))};
}

void indices_forget(const struct region *region) {
    struct index_note *notes = region->device->index_notes.notes;
    for (struct index_note *note = notes; note < notes + INDEX_NOTES; note++) {
        if (note->buffer == region->buffer && note->address < region->address + region->size &&
            region->address < note->address + note->size) {
            note->buffer = NULL;
        }
    }
}

static struct index_use use_of(const struct ggml_tensor *node) {
    switch (node->op) {
    case GGML_OP_GET_ROWS:
        return (struct index_use){node, node->src[1], node->src[0]->ne[1]};
    case GGML_OP_SET_ROWS:
        return (struct index_use){node, node->src[1], node->ne[1]};
    case GGML_OP_ADD_ID:
        return (struct index_use){node, node->src[2], node->src[1]->ne[1]};
    case GGML_OP_MUL_MAT_ID:
        return (struct index_use){node, node->src[2], node->src[0]->ne[2]};
    default:
        return (struct index_use){0};
    }
}

static bool is_given(const struct ggml_tensor *tensor) {
    while (tensor->op != GGML_OP_NONE && op_is_layout_only(tensor->op) && tensor->src[0])
        tensor = tensor->src[0];
    return op_is_layout_only(tensor->op);
}

struct index_inputs *index_inputs_find(const struct inflated_graph *inflated) {
    // At first there is a place for every tensor.
    struct index_inputs *inputs =
        alloc_zeroed(1, sizeof *inputs + inflated->tensor_count * sizeof *inputs->uses);
    for (int i = 0; i < inflated->graph->node_count; i++) {
        struct index_use use = use_of(inflated->graph->nodes[i]);
        if (!use.indices || !node_computes(use.node)) continue;
        struct index_use *place = &inputs->uses[use.indices - inflated->tensors];
        if (!place->indices || use.limit < place->limit) *place = use;
    }
    for (size_t i = 0; i < inflated->tensor_count; i++) {
        const struct ggml_tensor *indices = inputs->uses[i].indices;
        if (indices && (indices->type == GGML_TYPE_I32 || indices->type == GGML_TYPE_I64) &&
            is_given(indices))
            inputs->uses[inputs->count++] = inputs->uses[i];
    }
    return alloc_resized(inputs, sizeof *inputs + inputs->count * sizeof *inputs->uses);
}

// A graph may have written over the noted bytes since, so a note can only acquit.
static bool is_noted_within(struct region region, size_t width, uint64_t limit) {
    const struct index_note *notes = region.device->index_notes.notes;
    for (const struct index_note *note = notes; note < notes + INDEX_NOTES; note++) {
        if (note->buffer == region.buffer && note->address == region.address && note->size >= region.size)
            return (width == sizeof(int32_t) ? note->peak_of_32_bits : note->peak_of_64_bits) < limit;
    }
    return false;
}

// The part of a region that has been read back.
struct window {
    const uint8_t *bytes;
    size_t start;
    size_t end;
};

static uint64_t read_index(struct region region, size_t offset, size_t width, struct window *window) {
    if (!window->bytes || offset < window->start || offset + width > window->end) {
        struct region part = region_part(region, offset, MIN(region.size - offset, WINDOW_BYTES));
        *window = (struct window){region_map(part, true), offset, offset + part.size};
        indices_note(&part, window->bytes);
    }
    return index_at(window->bytes + (offset - window->start), width);
}

static status check_use(struct index_use use, struct device *device, struct error *error) {
    const struct ggml_tensor *indices = use.indices;
    struct region region = {device, indices->buffer, indices->data, ggml_nbytes(indices)};
    size_t width = ggml_type_size(indices->type);
    if (is_noted_within(region, width, use.limit)) return STATUS_OK;
    struct window window = {0};
    for (int64_t row = 0; row < ggml_nrows(indices); row++) {
        int64_t plane = row / indices->ne[1];
        size_t offset = row % indices->ne[1] * indices->nb[1] + plane % indices->ne[2] * indices->nb[2] +
                        plane / indices->ne[2] * indices->nb[3];
        for (int64_t i = 0; i < indices->ne[0]; i++, offset += indices->nb[0]) {
            uint64_t index = read_index(region, offset, width, &window);
            if (index < use.limit) continue;
            return FAIL(error, STATUS_INVALID, "%s was given %s %" PRId64 " of %" PRIu64,
                        ggml_op_name(use.node->op), use.node->op == GGML_OP_MUL_MAT_ID ? "expert" : "row",
                        width == sizeof(int32_t) ? (int32_t)index : (int64_t)index, use.limit);
        }
    }
    return STATUS_OK;
}

status index_inputs_check(const struct index_inputs *inputs, struct device *device, struct error *error) {
    for (size_t i = 0; i < inputs->count; i++) TRY(check_use(inputs->uses[i], device, error));
    return STATUS_OK;
}
