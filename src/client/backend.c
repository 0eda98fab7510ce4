#include "client/backend.h"

#include "base/clock.h"
#include "client/failure.h"
#include "client/heads.h"
#include "client/stream.h"
#include "client/trace.h"
#include "client/transfers.h"

#include <stdlib.h>

static ggml_guid guid = {'c',  'a',  'r',  'a',  'v',  'a',  'n',  0x9d,
                         0x41, 0xe6, 0x0b, 0x72, 0xc8, 0x35, 0xfa, 0x17};

// The reads that a backend or an event covers. Their bytes reach the caller's memory only when it
// synchronises, because llama.cpp frees the destination of a read that it never waited for.
struct marker {
    _Atomic uint64_t claimant;
    _Atomic uint64_t tickets[MAX_DEVICES]; // of the last from each rank; 0 once they have all been delivered
};

struct backend_context {
    struct marker marker;
    struct head *head; // NULL outside a tensor split
};

static struct marker *marker_of(ggml_backend_t backend) {
    return &((struct backend_context *)backend->context)->marker;
}

static void marker_await(struct marker *marker) {
    uint64_t tickets[MAX_DEVICES];
    size_t count = cluster.device_count;
    for (size_t rank = 0; rank < count; rank++) {
        tickets[rank] = marker->tickets[rank];
        if (tickets[rank]) stream_claim(&cluster.devices[rank], marker->claimant, tickets[rank], true);
    }
    for (size_t rank = 0; rank < count; rank++) {
        if (!tickets[rank]) continue;
        transfer_await(&cluster.devices[rank], tickets[rank]);
        atomic_compare_exchange_strong(&marker->tickets[rank], &tickets[rank], 0);
    }
}

void backend_share_head(ggml_backend_t backend, struct head *head) {
    ((struct backend_context *)backend->context)->head = head;
}

struct remote_device *backend_device(ggml_backend_t backend) {
    return backend->guid == &guid ? backend->device->context : NULL;
}

static const char *backend_name(ggml_backend_t backend) {
    return backend_device(backend)->buffer_type_name;
}

static void backend_synchronize(ggml_backend_t backend) {
    marker_await(marker_of(backend));
}

static void backend_release(ggml_backend_t backend) {
    for (size_t rank = 0; rank < cluster.device_count; rank++)
        stream_claim(&cluster.devices[rank], marker_of(backend)->claimant, UINT64_MAX, false);
    free(backend->context);
    free(backend);
}

static void backend_write_rows(ggml_backend_t backend, struct ggml_tensor *tensor, const void *data,
                               GGML_ABI_ROWS) {
    (void)backend;
    ggml_backend_tensor_set_2d(tensor, data, offset, size, rows, tensor_stride, host_stride);
}

static void backend_write(ggml_backend_t backend, struct ggml_tensor *tensor, const void *data, size_t offset,
                          size_t size) {
    backend_write_rows(backend, tensor, data, offset, size, 1, 0, 0);
}

static void backend_read_rows(ggml_backend_t backend, const struct ggml_tensor *tensor, void *data,
                              GGML_ABI_ROWS) {
    if (device_of(tensor) != backend_device(backend)) {
        ggml_backend_tensor_get_2d(tensor, data, offset, size, rows, tensor_stride, host_stride);
        return;
    }
    struct marker *marker = marker_of(backend);
    uint64_t tickets[MAX_DEVICES] = {0};
    heads_read(tensor, data, (struct rows){offset, size, rows, tensor_stride, host_stride}, marker->claimant,
               tickets);
    for (size_t rank = 0; rank < MAX_DEVICES; rank++) {
        if (tickets[rank]) marker->tickets[rank] = tickets[rank];
    }
}

static void backend_read(ggml_backend_t backend, const struct ggml_tensor *tensor, void *data, size_t offset,
                         size_t size) {
    backend_read_rows(backend, tensor, data, offset, size, 1, 0, 0);
}

static bool backend_copy(ggml_backend_t source, ggml_backend_t target, const struct ggml_tensor *from,
                         struct ggml_tensor *to) {
    (void)source, (void)target;
    return transfer_copy(from, to);
}

static enum ggml_status backend_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    struct remote_device *device = backend_device(backend);
    struct error error;
    int64_t start_ns = trace_is_on() ? clock_now_ns() : 0;
    cluster_lock();
    struct head *head = ((struct backend_context *)backend->context)->head;
    if (!cluster.failed && (head ? head_run(head, device, graph, &error)
                                 : graph_cache_run(device, graph, &error)) != STATUS_OK) {
        failure_raise(device->remote, error.text);
    }
    cluster_unlock();
    trace_client_span("queue graph", device, start_ns);
    return cluster.failed ? GGML_STATUS_FAILED : GGML_STATUS_SUCCESS;
}

static void backend_event_record(ggml_backend_t backend, ggml_backend_event_t event) {
    const struct marker *from = marker_of(backend);
    struct marker *to = event->context;
    to->claimant = from->claimant;
    for (size_t rank = 0; rank < cluster.device_count; rank++) to->tickets[rank] = from->tickets[rank];
}

// Work on one device is ordered by its stream, and work on two by the copies between them.
static void backend_event_wait(ggml_backend_t backend, ggml_backend_event_t event) {
    if (event->device->registry != backend->device->registry) ggml_backend_event_synchronize(event);
}

static ggml_backend_t device_open(ggml_backend_dev_t device, const char *parameters) {
    (void)parameters;
    static _Atomic uint64_t last_claimant;
    struct backend_context *context = alloc_zeroed(1, sizeof *context);
    context->marker.claimant = ++last_claimant;
    ggml_backend_t backend = alloc_zeroed(1, sizeof *backend);
    *backend = (struct ggml_backend){.guid = &guid,
                                     .methods = {.name = backend_name,
                                                 .release = backend_release,
                                                 .write = backend_write,
                                                 .read = backend_read,
                                                 .write_rows = backend_write_rows,
                                                 .read_rows = backend_read_rows,
                                                 .copy = backend_copy,
                                                 .synchronize = backend_synchronize,
                                                 .compute = backend_compute,
                                                 .event_record = backend_event_record,
                                                 .event_wait = backend_event_wait},
                                     .device = device,
                                     .context = context};
    return backend;
}

static const char *device_name(ggml_backend_dev_t device) {
    return ((struct remote_device *)device->context)->name;
}

static const char *device_description(ggml_backend_dev_t device) {
    return ((struct remote_device *)device->context)->long_name;
}

static void device_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes) {
    struct remote_device *self = device->context;
    // llama.cpp asks from its handler for Ctrl-C, which may have interrupted one of our own calls.
    if (!cluster_depth) {
        uint8_t reply[NUMBERS_REPLY_BYTES] = {0};
        cluster_lock();
        uint64_t ticket = stream_request_numbers(self, (struct message){.type = MESSAGE_MEMORY}, reply);
        cluster_unlock();
        transfer_await(self, ticket);
        self->free_bytes = load_fixed(reply, 8);
        self->total_bytes = load_fixed(reply + 8, 8);
    }
    *free_bytes = self->free_bytes;
    *total_bytes = self->total_bytes;
}

// llama.cpp offloads layers only to GPUs.
static enum ggml_backend_dev_type device_kind(ggml_backend_dev_t device) {
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    properties->name = device_name(device);
    properties->description = device_description(device);
    properties->type = device_kind(device);
    properties->caps.async = true;
    properties->caps.events = true;
    device_allow_mmap(properties);
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device) {
    return &((struct remote_device *)device->context)->buffer_type;
}

static bool device_supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    return answers_supports_op(device->context, node);
}

static bool device_supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == device_buffer_type(device);
}

static ggml_backend_event_t device_event_new(ggml_backend_dev_t device) {
    ggml_backend_event_t event = alloc_zeroed(1, sizeof *event);
    *event = (struct ggml_backend_event){device, alloc_zeroed(1, sizeof(struct marker))};
    return event;
}

static void device_event_free(ggml_backend_dev_t device, ggml_backend_event_t event) {
    (void)device;
    free(event->context);
    free(event);
}

static void device_event_synchronize(ggml_backend_dev_t device, ggml_backend_event_t event) {
    (void)device;
    marker_await(event->context);
}

const struct device_methods remote_device_methods = {.name = device_name,
                                                     .description = device_description,
                                                     .memory = device_memory,
                                                     .kind = device_kind,
                                                     .properties = device_properties,
                                                     .open = device_open,
                                                     .buffer_type = device_buffer_type,
                                                     .supports_op = device_supports_op,
                                                     .supports_buffer_type = device_supports_buffer_type,
                                                     .event_new = device_event_new,
                                                     .event_free = device_event_free,
                                                     .event_synchronize = device_event_synchronize};
