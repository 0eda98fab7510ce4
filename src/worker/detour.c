#include "worker/detour.h"

#include "wire/op_rules.h"

#include <sys/mman.h>

#define OPERANDS (1 + GGML_MAX_SRC)

// A node and its sources, moved to the host. Each buffer gets a mirror of its full size that is touched only
// where an operand lies, so operands that overlap on the device overlap here in the same way.
struct stand_in {
    const struct ggml_tensor *originals[OPERANDS];
    struct ggml_tensor copies[OPERANDS];
    ggml_backend_buffer_t mirrors[OPERANDS]; // held by the first operand in each buffer
};

bool detour_is_needless(const struct device *device, const struct ggml_tensor *node) {
    if (op_is_layout_only(node->op)) return true;
    bool lacks_room = !node->view_src && !tensor_may_be_padded(node) &&
                      ggml_backend_buft_get_alloc_size(device->buffer_type, node) > ggml_nbytes(node);
    return !lacks_room && ggml_backend_dev_supports_op(device->handle, node);
}

status detour_check(const struct device *device, const struct ggml_tensor *node, struct error *error) {
    if (ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node))
        return STATUS_OK;
    return FAIL(error, STATUS_UNSUPPORTED, "%s cannot run %s on these types and shapes",
                device->description->name, ggml_op_desc(node));
}

static struct region region_of(struct device *device, const struct ggml_tensor *tensor) {
    return (struct region){device, tensor->buffer, tensor->data, ggml_nbytes(tensor)};
}

static status mirror_operand(struct device *device, struct stand_in *stand_in, int index,
                             struct error *error) {
    const struct ggml_tensor *original = stand_in->originals[index];
    struct ggml_tensor *copy = &stand_in->copies[index];
    *copy = *original;
    copy->view_src = NULL;
    copy->buffer = NULL;
    if (ggml_is_empty(original)) return STATUS_OK;
    for (int i = 0; i < index && !copy->buffer; i++) {
        if (stand_in->originals[i] && stand_in->originals[i]->buffer == original->buffer)
            copy->buffer = stand_in->mirrors[i];
    }
    if (!copy->buffer) {
        void *pages = host_pages_map(original->buffer->size);
        if (!pages) return FAIL(error, STATUS_NO_MEMORY, "no memory to run an op on the CPU");
        copy->buffer = stand_in->mirrors[index] =
            ggml_backend_cpu_buffer_from_ptr(pages, original->buffer->size);
    }
    uintptr_t offset = (uintptr_t)original->data - (uintptr_t)ggml_backend_buffer_get_base(original->buffer);
    copy->data = (char *)ggml_backend_buffer_get_base(copy->buffer) + offset;
    // The result is loaded too, as an op may write only parts of it.
    region_read_rows(region_of(device, original), copy->data, ggml_nbytes(copy), 1, 0);
    return STATUS_OK;
}

static status compute(struct device *device, ggml_backend_t cpu, struct stand_in *stand_in,
                      struct error *error) {
    struct ggml_tensor *node = &stand_in->copies[0];
    for (int i = 0; i < OPERANDS; i++) {
        if (!stand_in->originals[i]) continue;
        TRY(mirror_operand(device, stand_in, i, error));
        if (i) node->src[i - 1] = &stand_in->copies[i];
    }
    struct ggml_cgraph graph = {.node_count = 1, .nodes = &node};
    if (ggml_backend_graph_compute(cpu, &graph) != GGML_STATUS_SUCCESS) {
        return FAIL(error, STATUS_SYSTEM, "%s failed on the CPU", ggml_op_desc(node));
    }
    // The optimiser's step is the one op that also updates its sources.
    int written = node->op == GGML_OP_OPT_STEP_ADAMW ? OPERANDS : 1;
    for (int i = 0; i < written; i++) {
        const struct ggml_tensor *original = stand_in->originals[i];
        if (original)
            region_write_rows(region_of(device, original), stand_in->copies[i].data, ggml_nbytes(original), 1,
                              0);
    }
    return STATUS_OK;
}

status detour_run(struct device *device, ggml_backend_t *cpu, const struct ggml_tensor *node,
                  struct error *error) {
    if (!*cpu) *cpu = device_open_cpu_backend();
    if (!*cpu) return FAIL(error, STATUS_SYSTEM, "cannot open the CPU");
    struct stand_in stand_in = {.originals = {node}};
    for (int i = 0; i < GGML_MAX_SRC; i++) stand_in.originals[1 + i] = node->src[i];
    status result = compute(device, *cpu, &stand_in, error);
    for (int i = 0; i < OPERANDS; i++) {
        if (!stand_in.mirrors[i]) continue;
        munmap(ggml_backend_buffer_get_base(stand_in.mirrors[i]), stand_in.mirrors[i]->size);
        ggml_backend_buffer_free(stand_in.mirrors[i]);
    }
    return result;
}
