// A ggml backend with a GPU's habits, for a worker to load through GGML_BACKEND_PATH. Its one device, Mock0,
// has memory that does not count as the host's, pads quantised tensors, refuses wide matrix products, cannot
// take a token that names an expert twice, and does nothing that it was given until it is waited for. It
// computes with ggml's CPU backend, and fails a graph that ignores those habits.
//
// MOCK_GPU_TRACE logs each allocation, copy, graph and wait. MOCK_GPU_FULL_MIB is where allocations start to
// fail, although the device says that it has more.
#include "base/alloc.h"
#include "base/ggml_abi.h"

#include <stdatomic.h>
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
static atomic_size_t allocated_bytes;

// A copy, or else a node with its sources, as they were when it was queued.
struct job {
    struct job *next;
    void *to;
    const void *from;
    size_t size;
    struct ggml_tensor tensors[1 + GGML_MAX_SRC];
};

struct queue {
    ggml_backend_t cpu;
    struct job *first;
    struct job **end;
};

static void trace(const char *event, size_t number) {
    if (getenv("MOCK_GPU_TRACE")) fprintf(stderr, "Mock0 %d: %s %zu\n", getpid(), event, number);
}

static size_t padding_of(const struct ggml_tensor *tensor) {
    return ggml_is_quantized(tensor->type) && !tensor->view_src ? PADDING_BYTES : 0;
}

static void buffer_release(ggml_backend_buffer_t buffer) {
    trace("holds", allocated_bytes -= buffer->size);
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
    trace("write", size);
    memcpy((char *)tensor->data + offset, data, size);
}

static void buffer_read(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                        size_t offset, size_t size) {
    (void)buffer;
    trace("read", size);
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
    const char *full_mib = getenv("MOCK_GPU_FULL_MIB");
    size_t limit = full_mib ? strtoul(full_mib, NULL, 10) * MIB : MEMORY_BYTES;
    if (size > limit - allocated_bytes || posix_memalign(&memory, ALIGNMENT, size)) return NULL;
    trace("holds", allocated_bytes += size);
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

static bool is_ours(const struct ggml_tensor *tensor) {
    if (!tensor || ggml_is_empty(tensor)) return true;
    if (!tensor->buffer || tensor->buffer->type != &buffer_type) return false;
    uintptr_t offset = (uintptr_t)tensor->data - (uintptr_t)tensor->buffer->context;
    return offset <= tensor->buffer->size && ggml_nbytes(tensor) <= tensor->buffer->size - offset;
}

static const char *fault_of(const struct ggml_tensor *node) {
    bool all_ours = is_ours(node);
    for (int i = 0; i < GGML_MAX_SRC; i++) all_ours &= is_ours(node->src[i]);
    if (!all_ours) return "uses other memory";
    if (!device_supports_op(&device, node)) return "was refused";
    bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    return is_product && !has_its_padding(node->src[0]) ? "lacks padding" : NULL;
}

static struct job *queue_job(ggml_backend_t backend) {
    struct queue *queue = backend->context;
    struct job *job = *queue->end = alloc_zeroed(1, sizeof *job);
    queue->end = &job->next;
    return job;
}

static enum ggml_status backend_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    trace("queue-graph", (size_t)graph->node_count);
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        const char *fault = fault_of(node);
        if (fault) {
            fprintf(stderr, "Mock0: %s %s\n", ggml_op_desc(node), fault);
            return GGML_STATUS_FAILED;
        }
        struct ggml_tensor *copies = queue_job(backend)->tensors;
        copies[0] = *node;
        for (int s = 0; s < GGML_MAX_SRC; s++) {
            if (!node->src[s]) continue;
            copies[1 + s] = *node->src[s];
            copies[0].src[s] = &copies[1 + s];
        }
    }
    const char *delay_ms = getenv("MOCK_GPU_GRAPH_MS");
    if (delay_ms) usleep((useconds_t)(1000 * strtol(delay_ms, NULL, 10)));
    return GGML_STATUS_SUCCESS;
}

static void backend_write(ggml_backend_t backend, struct ggml_tensor *tensor, const void *data, size_t offset,
                          size_t size) {
    GGML_ASSERT(is_ours(tensor));
    trace("queue-write", size);
    *queue_job(backend) = (struct job){.to = (char *)tensor->data + offset, .from = data, .size = size};
}

static void backend_read(ggml_backend_t backend, const struct ggml_tensor *tensor, void *data, size_t offset,
                         size_t size) {
    GGML_ASSERT(is_ours(tensor));
    trace("queue-read", size);
    *queue_job(backend) = (struct job){.to = data, .from = (const char *)tensor->data + offset, .size = size};
}

static bool repeats_an_expert(const struct ggml_tensor *ids) {
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        const int32_t *row = (const int32_t *)((const char *)ids->data + token * ids->nb[1]);
        for (int64_t i = 0; i < ids->ne[0]; i++) {
            for (int64_t j = 0; j < i; j++) {
                if (row[i] == row[j]) return true;
            }
        }
    }
    return false;
}

static void backend_synchronize(ggml_backend_t backend) {
    struct queue *queue = backend->context;
    trace("wait", 0);
    while (queue->first) {
        struct job *job = queue->first;
        struct ggml_tensor *node = job->tensors;
        queue->first = job->next;
        if (job->to) {
            memcpy(job->to, job->from, job->size);
        } else {
            GGML_ASSERT(node->op != GGML_OP_MUL_MAT_ID || !repeats_an_expert(node->src[2]));
            GGML_ASSERT(ggml_backend_graph_compute(queue->cpu,
                                                   &(struct ggml_cgraph){.node_count = 1, .nodes = &node}) ==
                        GGML_STATUS_SUCCESS);
        }
        free(job);
    }
    queue->end = &queue->first;
}

static const char *backend_name(ggml_backend_t backend) {
    return ggml_backend_dev_name(backend->device);
}

static void backend_release(ggml_backend_t backend) {
    ggml_backend_free(((struct queue *)backend->context)->cpu);
    free(backend->context);
    free(backend);
}

static ggml_backend_t device_open(ggml_backend_dev_t self, const char *parameters) {
    static ggml_guid guid = {'m', 'o', 'c', 'k'};
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, parameters);
    ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(cpu->device->registry,
                                                                     "ggml_backend_set_n_threads"))(cpu, 1);
    ggml_backend_t backend = alloc_zeroed(1, sizeof *backend);
    struct queue *queue = alloc_zeroed(1, sizeof *queue);
    *queue = (struct queue){.cpu = cpu, .end = &queue->first};
    *backend = (struct ggml_backend){&guid,
                                     {.name = backend_name,
                                      .release = backend_release,
                                      .write = backend_write,
                                      .read = backend_read,
                                      .synchronize = backend_synchronize,
                                      .compute = backend_compute},
                                     self,
                                     queue};
    return backend;
}

static const char *device_name(ggml_backend_dev_t self) {
    (void)self;
    return "Mock0";
}

static void device_memory(ggml_backend_dev_t self, size_t *free_bytes, size_t *total_bytes) {
    (void)self;
    *total_bytes = MEMORY_BYTES;
    *free_bytes = MEMORY_BYTES - allocated_bytes;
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
