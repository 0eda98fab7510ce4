#include "client/buffer.h"

#include "base/log.h"
#include "client/failure.h"
#include "client/heads.h"
#include "client/mirrors.h"
#include "client/sessions.h"
#include "client/stream.h"
#include "client/transfers.h"

#include <inttypes.h>
#include <stdlib.h>

struct remote_buffer {
    struct remote_device *device;
    uint64_t handle;
    enum ggml_backend_buffer_usage usage; // as the worker knows it
};

// 0 if none is left.
static uint64_t take_handle(struct remote_device *device) {
    for (uint64_t handle = 1; handle < MAX_BUFFERS; handle++) {
        if (handle_set_has(&device->used_handles, handle)) continue;
        handle_set_put(&device->used_handles, handle, true);
        handle_set_put(&device->graphed_handles, handle, false);
        device->remote->buffer_count++;
        return handle;
    }
    return 0;
}

static void return_handle(struct remote_device *device, uint64_t handle) {
    handle_set_put(&device->used_handles, handle, false);
    if (--device->remote->buffer_count == 0) sessions_note_idle();
}

static void buffer_release(ggml_backend_buffer_t buffer) {
    struct remote_buffer *self = buffer->context;
    cluster_lock();
    uploads_cancel(self->device, self->handle);
    graph_cache_drop_users(&self->device->graphs, self->handle);
    mirrors_forget(self->device, self->handle);
    heads_forget(self->device, self->handle);
    self->device->allocated_bytes -= buffer->size;
    stream_send(self->device, (struct message){.type = MESSAGE_RELEASE, .release = {self->handle}});
    return_handle(self->device, self->handle);
    cluster_unlock();
    free(self);
}

static void *buffer_base(ggml_backend_buffer_t buffer) {
    const struct remote_buffer *self = buffer->context;
    return address_of_buffer(self->device, self->handle);
}

// ggml changes a buffer's usage without telling its backend, and GPU backends go by it.
static void pass_on_usage(ggml_backend_buffer_t buffer) {
    struct remote_buffer *self = buffer->context;
    cluster_lock();
    if (self->usage != buffer->usage) {
        self->usage = buffer->usage;
        stream_send(self->device,
                    (struct message){.type = MESSAGE_USAGE, .usage = {self->handle, self->usage}});
    }
    cluster_unlock();
}

// What devices do here is clear the padding after quantised rows.
static enum ggml_status buffer_init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    struct remote_device *device = ((struct remote_buffer *)buffer->context)->device;
    pass_on_usage(buffer);
    if (!device->description->pads_tensors || !ggml_is_quantized(tensor->type) || tensor->view_src ||
        buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
        return GGML_STATUS_SUCCESS;
    }
    struct error error;
    cluster_lock();
    // A type that the worker lacks can still be stored; no op there will read it.
    if (flatten_leaf(&device->flattener, tensor, &error) == STATUS_OK) {
        stream_send(device,
                    flat_graph_message(MESSAGE_INIT_TENSOR, &device->flattener.graph, &device->scratch));
    }
    cluster_unlock();
    return GGML_STATUS_SUCCESS;
}

static void fill(ggml_backend_buffer_t buffer, struct location at, size_t size, uint8_t value) {
    cluster_lock();
    stream_send(((struct remote_buffer *)buffer->context)->device,
                (struct message){.type = MESSAGE_FILL, .fill = {at, size, value}});
    cluster_unlock();
}

static void buffer_fill(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, uint8_t value,
                        size_t offset, size_t size) {
    fill(buffer, location_of(tensor, offset), size, value);
}

static void buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    fill(buffer, (struct location){((struct remote_buffer *)buffer->context)->handle, 0}, buffer->size,
         value);
}

static void buffer_write_rows(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                              GGML_ABI_ROWS) {
    pass_on_usage(buffer);
    if (rows == 1 && size == ggml_nbytes(tensor) && tensor->ne[1] > 1 &&
        !(tensor->flags & GGML_TENSOR_FLAG_INPUT)) {
        cluster_lock();
        mirrors_note_write(tensor, data);
        cluster_unlock();
    }
    transfer_write(tensor, data, (struct rows){offset, size, rows, tensor_stride, host_stride});
}

static void buffer_write(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                         size_t offset, size_t size) {
    buffer_write_rows(buffer, tensor, data, offset, size, 1, 0, 0);
}

static void buffer_read_rows(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                             GGML_ABI_ROWS) {
    (void)buffer;
    uint64_t tickets[MAX_DEVICES] = {0};
    heads_read(tensor, data, (struct rows){offset, size, rows, tensor_stride, host_stride}, 0, tickets);
    for (size_t rank = 0; rank < cluster.device_count; rank++)
        transfer_await(&cluster.devices[rank], tickets[rank]);
}

static void buffer_read(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                        size_t offset, size_t size) {
    buffer_read_rows(buffer, tensor, data, offset, size, 1, 0, 0);
}

static bool buffer_copy(ggml_backend_buffer_t buffer, const struct ggml_tensor *from,
                        struct ggml_tensor *to) {
    (void)buffer;
    return transfer_copy(from, to);
}

// Returns the handle, or 0 after saying why not.
static uint64_t allocate_remotely(struct remote_device *device, size_t size) {
    uint8_t reply[NUMBERS_REPLY_BYTES] = {0};
    cluster_lock();
    uint64_t handle = size <= MAX_BUFFER_BYTES ? take_handle(device) : 0;
    struct message command = {.type = MESSAGE_ALLOCATE, .allocate = {handle, size}};
    uint64_t ticket = handle ? stream_request_numbers(device, command, reply) : 0;
    cluster_unlock();
    if (!handle) {
        log_line("%s holds at most %d buffers, of at most 1 TiB each", device->name, MAX_BUFFERS - 1);
        return 0;
    }
    bool answered = stream_await(device, ticket);
    if (answered && load_fixed(reply, 8)) return handle;
    if (answered) {
        log_line("worker %s: cannot allocate %zu MiB on %s, which has %" PRIu64 " MiB free",
                 device->remote->name.text, (size + MIB - 1) / MIB, device->name,
                 load_fixed(reply + 8, 8) / MIB);
    }
    cluster_lock();
    return_handle(device, handle);
    cluster_unlock();
    return 0;
}

static ggml_backend_buffer_t type_allocate(ggml_backend_buffer_type_t type, size_t size) {
    static const struct buffer_methods methods = {.release = buffer_release,
                                                  .base = buffer_base,
                                                  .init_tensor = buffer_init_tensor,
                                                  .fill = buffer_fill,
                                                  .write = buffer_write,
                                                  .read = buffer_read,
                                                  .write_rows = buffer_write_rows,
                                                  .read_rows = buffer_read_rows,
                                                  .copy = buffer_copy,
                                                  .clear = buffer_clear};
    uint64_t handle = allocate_remotely(type->context, size);
    if (!handle) {
        failure_expect_assertion(); // under tensor split, ggml asserts that every allocation succeeds
        return NULL;
    }
    struct remote_buffer *self = alloc_zeroed(1, sizeof *self);
    *self = (struct remote_buffer){.device = type->context, .handle = handle};
    cluster_lock();
    self->device->allocated_bytes += size;
    cluster_unlock();
    return ggml_backend_buffer_init(type, methods, self, size);
}

static const char *type_name(ggml_backend_buffer_type_t type) {
    return ((struct remote_device *)type->context)->buffer_type_name;
}

static size_t type_alignment(ggml_backend_buffer_type_t type) {
    return ((struct remote_device *)type->context)->description->alignment;
}

static size_t type_max_size(ggml_backend_buffer_type_t type) {
    return ((struct remote_device *)type->context)->description->max_buffer_bytes;
}

static size_t type_alloc_size(ggml_backend_buffer_type_t type, const struct ggml_tensor *tensor) {
    return answers_alloc_size(type->context, tensor);
}

const struct buffer_type_methods remote_buffer_type_methods = {.name = type_name,
                                                               .allocate = type_allocate,
                                                               .alignment = type_alignment,
                                                               .max_size = type_max_size,
                                                               .alloc_size = type_alloc_size};
