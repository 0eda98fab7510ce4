#include "client/transfers.h"

#include "client/failure.h"
#include "client/routes.h"
#include "client/stream.h"

static void send_rows(struct remote_device *device, struct location at, const uint8_t *bytes, size_t size,
                      size_t count, size_t stride) {
    stream_send(device, (struct message){.type = MESSAGE_WRITE,
                                         .rows = {at, size, count, stride},
                                         .payload = bytes,
                                         .payload_size = size * count});
}

static void send_packed(struct remote_device *device, struct location at, const uint8_t *bytes, size_t size,
                        size_t total_size) {
    struct writer *packed = &device->scratch;
    uint64_t shadow = shadows_pack(&device->shadows, at, bytes, size, total_size, packed);
    stream_send(device, (struct message){.type = MESSAGE_WRITE_PACKED,
                                         .packed = {at, size, shadow},
                                         .payload = packed->data,
                                         .payload_size = packed->size});
}

static void write_span_of(const struct ggml_tensor *tensor, size_t offset, const uint8_t *bytes,
                          size_t size) {
    struct remote_device *device = device_of(tensor);
    bool packed = shadows_suit(tensor->type, size);
    for (size_t at = 0; at < size && !cluster.failed; at += CHUNK_BYTES) {
        struct location location = location_of(tensor, offset + at);
        size_t length = MIN(size - at, CHUNK_BYTES);
        // Taken anew for each chunk, so that one thread's long upload does not stall another's tokens.
        cluster_lock();
        if (packed) {
            send_packed(device, location, bytes + at, length, size);
        } else {
            send_rows(device, location, bytes + at, length, 1, 0);
        }
        cluster_unlock();
    }
}

// Rows that touch on both sides are one span.
static struct rows merged(struct rows rows) {
    if (rows.tensor_stride != rows.size || rows.host_stride != rows.size) return rows;
    return (struct rows){.offset = rows.offset, .size = rows.size * rows.count, .count = MIN(rows.count, 1)};
}

void transfer_write(const struct ggml_tensor *tensor, const void *data, struct rows rows) {
    rows = merged(rows);
    if (!rows.size || !rows.count) return;
    struct remote_device *device = device_of(tensor);
    struct extent target = {location_of(tensor, rows.offset).offset, rows.size, rows.count,
                            rows.count > 1 ? rows.tensor_stride : 0};
    cluster_lock();
    bool taken = uploads_take(device, tensor, data, target, rows.host_stride);
    cluster_unlock();
    if (taken) return;
    size_t per_message = rows.tensor_stride < rows.size ? 1 : MAX(CHUNK_BYTES / rows.size, 1);
    for (size_t row = 0; row < rows.count; row += per_message) {
        const uint8_t *first = (const uint8_t *)data + row * rows.host_stride;
        size_t offset = rows.offset + row * rows.tensor_stride;
        size_t count = MIN(rows.count - row, per_message);
        if (count == 1) {
            write_span_of(tensor, offset, first, rows.size);
            continue;
        }
        cluster_lock();
        device->scratch.size = 0;
        for (size_t i = 0; i < count; i++)
            write_bytes(&device->scratch, first + i * rows.host_stride, rows.size);
        send_rows(device, location_of(tensor, offset), device->scratch.data, rows.size, count,
                  rows.tensor_stride);
        cluster_unlock();
    }
}

uint64_t transfer_read(const struct ggml_tensor *tensor, void *data, struct rows rows, uint64_t claimant) {
    rows = merged(rows);
    if (!rows.size) return 0;
    size_t per_message = rows.tensor_stride < rows.size ? 1 : rows.count;
    uint64_t ticket = 0;
    cluster_lock();
    for (size_t row = 0; row < rows.count; row += per_message) {
        struct location at = location_of(tensor, rows.offset + row * rows.tensor_stride);
        struct message read = {.type = MESSAGE_READ,
                               .rows = {at, rows.size, per_message, rows.tensor_stride}};
        uint8_t *first = (uint8_t *)data + row * rows.host_stride;
        ticket = stream_request(
            device_of(tensor), read,
            (struct destination){first, rows.size, per_message, rows.host_stride, claimant, NULL, 0});
    }
    cluster_unlock();
    return ticket;
}

void transfer_await(struct remote_device *device, uint64_t ticket) {
    if (!stream_await(device, ticket)) failure_end_program();
}

bool transfer_copy(const struct ggml_tensor *from, const struct ggml_tensor *to) {
    struct remote_device *source = device_of(from);
    struct remote_device *target = device_of(to);
    size_t size = ggml_nbytes(from);
    if (!size) return true;
    if (!source || !target) return false;
    cluster_lock();
    if (source == target) {
        stream_send(source, (struct message){.type = MESSAGE_COPY,
                                             .copy = {location_of(from, 0), location_of(to, 0), size}});
    } else {
        // Only activations are narrowed: never a cache or a weight, nor a view with other data in its gaps.
        bool is_activation = from->type == GGML_TYPE_F32 && ggml_is_contiguous(from) && to->buffer &&
                             to->buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
                             from->op != GGML_OP_NONE;
        enum wire_type wire_type =
            is_activation && source->remote != target->remote ? cluster.wire_type : WIRE_EXACT;
        // A mask that was cast on the first device goes on to all the others.
        bool packed = !is_activation && source->remote != target->remote && shadows_suit(from->type, size);
        routes_ensure(1u << source->rank | 1u << target->rank);
        stream_send(source, (struct message){
                                .type = MESSAGE_SEND,
                                .transfer = {location_of(from, 0), size, target->rank, wire_type, packed}});
        stream_send(target, (struct message){
                                .type = MESSAGE_RECEIVE,
                                .transfer = {location_of(to, 0), size, source->rank, wire_type, packed}});
    }
    cluster_unlock();
    return true;
}
