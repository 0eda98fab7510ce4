// A ggml backend with a GPU's habits, for a worker to load through GGML_BACKEND_PATH. Its one device, Mock0,
// has memory that does not count as the host's, pads quantised tensors, and refuses wide matrix products. It
// computes with ggml's CPU backend, and fails a graph that ignores those habits.
#include "base/alloc.h"
#include "base/ggml_abi.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_PRODUCT_WIDTH 512
#define ALIGNMENT 128
#define PADDING_BYTES 384
#define PADDING_VALUE 0x5a
#define MEMORY_BYTES (4096 * MIB)

static struct ggml_backend_reg registry;
static struct ggml_backend_device device;

static size_t padding_of(const struct ggml_tensor *tensor) {
    return ggml_is_quantized(tensor->type) && !tensor->view_src ? PADDING_BYTES : 0;
}

static void buffer_release(ggml_backend_buffer_t buffer) {
    free(buffer->context);
}

static void *buffer_base(ggml_backend_buffer_t buffer) {
    return buffer->context;
}

static void buffer_fill(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, uint8_t value,
                        size_t offset, size_t size) {
    (void)buffer;
    memset((char *)tensor->data + offset, value, size);
}

static enum ggml_status buffer_init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    buffer_fill(buffer, tensor, PADDING_VALUE, ggml_nbytes(tensor), padding_of(tensor));
    return GGML_STATUS_SUCCESS;
}

static void buffer_write(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                         size_t offset, size_t size) {
    (void)buffer;
    memcpy((char *)tensor->data + offset, data, size);
}

static void buffer_read(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                        size_t offset, size_t size) {
    (void)buffer;
    memcpy(data, (const char *)tensor->data + offset, size);
}

static void buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    memset(buffer->context, value, buffer->size);
}

static const char *type_name(ggml_backend_buffer_type_t type) {
    return ggml_backend_dev_name(type->device);
}

static ggml_backend_buffer_t type_allocate(ggml_backend_buffer_type_t type, size_t size) {
    static const struct buffer_methods methods = {.release = buffer_release,
                                                  .base = buffer_base,
                                                  .init_tensor = buffer_init_tensor,
                                                  .fill = buffer_fill,
                                                  .write = buffer_write,
                                                  .read = buffer_read,
                                                  .clear = buffer_clear};
    void *memory = NULL;
    if (size > MEMORY_BYTES || posix_memalign(&memory, ALIGNMENT, size)) return NULL;
    return ggml_backend_buffer_init(type, methods, memory, size);
}

static size_t type_alignment(ggml_backend_buffer_type_t type) {
    (void)type;
    return ALIGNMENT;
}

static size_t type_alloc_size(ggml_backend_buffer_type_t type, const struct ggml_tensor *tensor) {
    (void)type;
    return ggml_nbytes(tensor) + padding_of(tensor);
}

static struct ggml_backend_buffer_type buffer_type = {{.name = type_name,
                                                       .allocate = type_allocate,
                                                       .alignment = type_alignment,
                                                       .alloc_size = type_alloc_size},
                                                      &device,
                                                      NULL};

static bool device_supports_op(ggml_backend_dev_t self, const struct ggml_tensor *node) {
    (void)self;
    if (node->op == GGML_OP_MUL_MAT && node->ne[0] > MAX_PRODUCT_WIDTH) return false;
    return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
}

static bool has_its_padding(const struct ggml_tensor *tensor) {
    const uint8_t *padding = (const uint8_t *)tensor->data + ggml_nbytes(tensor);
    for (size_t i = 0; i < padding_of(tensor); i++) {
        if (padding[i] != PADDING_VALUE) return false;
    }
    return true;
}

static enum ggml_status backend_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        bool supported = device_supports_op(&device, node);
        if (supported && (node->op != GGML_OP_MUL_MAT || has_its_padding(node->src[0]))) continue;
        fprintf(stderr, "Mock0: %s %s\n", ggml_op_desc(node), supported ? "lacks padding" : "was refused");
        return GGML_STATUS_FAILED;
    }
    const char *delay_ms = getenv("MOCK_GPU_GRAPH_MS");
    if (delay_ms) usleep((useconds_t)(1000 * strtol(delay_ms, NULL, 10)));
    return ggml_backend_graph_compute(backend->context, graph);
}

static const char *backend_name(ggml_backend_t backend) {
    return ggml_backend_dev_name(backend->device);
}

static void backend_release(ggml_backend_t backend) {
    ggml_backend_free(backend->context);
    free(backend);
}

static ggml_backend_t device_open(ggml_backend_dev_t self, const char *parameters) {
    static ggml_guid guid = {'m', 'o', 'c', 'k'};
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, parameters);
    ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(cpu->device->registry,
                                                                     "ggml_backend_set_n_threads"))(cpu, 1);
    ggml_backend_t backend = alloc_zeroed(1, sizeof *backend);
    *backend = (struct ggml_backend){
        &guid, {.name = backend_name, .release = backend_release, .compute = backend_compute}, self, cpu};
    return backend;
}

static const char *device_name(ggml_backend_dev_t self) {
    (void)self;
    return "Mock0";
}

static void device_memory(ggml_backend_dev_t self, size_t *free_bytes, size_t *total_bytes) {
    (void)self;
    *free_bytes = *total_bytes = MEMORY_BYTES;
}

static enum ggml_backend_dev_type device_kind(ggml_backend_dev_t self) {
    (void)self;
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void device_properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *properties) {
    properties->name = properties->description = device_name(self);
    properties->type = device_kind(self);
    device_memory(self, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t self) {
    (void)self;
    return &buffer_type;
}

static bool device_supports_buffer_type(ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
    return type->device == self;
}

static struct ggml_backend_device device = {{.name = device_name,
                                             .description = device_name,
                                             .memory = device_memory,
                                             .kind = device_kind,
                                             .properties = device_properties,
                                             .open = device_open,
                                             .buffer_type = device_buffer_type,
                                             .supports_op = device_supports_op,
                                             .supports_buffer_type = device_supports_buffer_type},
                                            &registry,
                                            NULL};

static const char *registry_name(ggml_backend_reg_t self) {
    (void)self;
    return "Mock";
}

static size_t registry_device_count(ggml_backend_reg_t self) {
    (void)self;
    return 1;
}

static ggml_backend_dev_t registry_device(ggml_backend_reg_t self, size_t index) {
    (void)self, (void)index;
    return &device;
}

static struct ggml_backend_reg registry = {
    GGML_ABI_VERSION, {registry_name, registry_device_count, registry_device, NULL}, NULL};

// NOLINTNEXTLINE(misc-use-internal-linkage): ggml looks it up by name.
__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void);

ggml_backend_reg_t ggml_backend_init(void) {
    return &registry;
}
