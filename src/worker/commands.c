#include "worker/commands.h"

#include "base/clock.h"
#include "worker/collectives.h"
#include "worker/pulls.h"
#include "worker/session.h"

status workbench_open(struct workbench *bench, size_t index, struct error *error) {
    bench->graphs.device = bench->weights.device = bench->keeper.device = &bench->device;
    return device_open(&bench->device, index, error);
}

static void reply(const struct device *device, const void *bytes, size_t size) {
    struct message message = {
        .type = MESSAGE_REPLY, .device = (uint8_t)device->index, .payload = bytes, .payload_size = size};
    hub_lock(session.hub);
    while (channel_backlog(session.client) > BACKLOG_LIMIT_BYTES) session_wait(0);
    if (!session.failed) channel_send(session.client, &message);
    hub_flush(session.hub);
    hub_unlock(session.hub);
}

static status reply_numbers(const struct device *device, uint64_t first, uint64_t second) {
    uint8_t bytes[NUMBERS_REPLY_BYTES];
    store_fixed(bytes, first, 8);
    store_fixed(bytes + 8, second, 8);
    reply(device, bytes, sizeof bytes);
    return STATUS_OK;
}

static status rows_region(struct device *device, const struct message *command, struct region *region,
                          struct error *error) {
    uint64_t size = command->rows.size;
    uint64_t count = command->rows.count;
    uint64_t stride = command->rows.stride;
    if (size == 0 || size > MAX_BUFFER_BYTES || count == 0 ||
        (count > 1 && (stride < size || stride > MAX_BUFFER_BYTES / (count - 1)))) {
        return FAIL(error, STATUS_INVALID, "impossible rows in %s", message_name(command->type));
    }
    return device_region(device, command->rows.at, (count - 1) * stride + size, region, error);
}

static status write_rows(struct device *device, const struct message *command, struct error *error) {
    struct region region;
    TRY(rows_region(device, command, &region, error));
    if (command->payload_size != command->rows.size * command->rows.count) {
        return FAIL(error, STATUS_INVALID, "a write's payload does not match its size");
    }
    region_write_rows(region, command->payload, command->rows.size, command->rows.count,
                      command->rows.stride);
    if (command->payload_size == region.size) indices_note(&region, command->payload);
    return STATUS_OK;
}

static status pull_rows(struct workbench *bench, const struct message *command, struct error *error) {
    struct region region;
    TRY(rows_region(&bench->device, command, &region, error));
    size_t size = command->rows.size * command->rows.count;
    if (!session.lanes || size > PIECE_BYTES)
        return FAIL(error, STATUS_INVALID, "a PULL is too large, or the link has no one-sided READs");
    bool in_place = region_is_plain(region, size);
    bench->scratch.size = 0;
    uint8_t *bytes = in_place ? region.address : write_span(&bench->scratch, size);
    int64_t start_ns = clock_now_ns();
    TRY(pulls_fetch(command, bytes, size, error));
    if (!in_place)
        region_write_rows(region, bytes, command->rows.size, command->rows.count, command->rows.stride);
    pacing_note_pull(&bench->weights.pacing, size, clock_now_ns() - start_ns);
    return reply_numbers(&bench->device, 0, 0);
}

static status read_rows(struct workbench *bench, const struct message *command, struct error *error) {
    struct region region;
    TRY(rows_region(&bench->device, command, &region, error));
    size_t size = command->rows.size;
    size_t stride = command->rows.stride;
    for (size_t row = 0, rows = 0; row < command->rows.count; row += rows) {
        rows = MIN(MAX(CHUNK_BYTES / size, 1), command->rows.count - row);
        if (rows > 1) {
            bench->scratch.size = 0;
            uint8_t *bytes = write_span(&bench->scratch, rows * size);
            region_read_rows(region_part(region, row * stride, (rows - 1) * stride + size), bytes, size, rows,
                             stride);
            reply(&bench->device, bytes, rows * size);
            continue;
        }
        // Each trip to a GPU has a fixed cost, so it is read in larger pieces than are sent.
        for (size_t start = 0; start < size; start += 4 * CHUNK_BYTES) {
            size_t length = MIN(size - start, 4 * CHUNK_BYTES);
            const uint8_t *bytes = region_map(region_part(region, row * stride + start, length), true);
            for (size_t at = 0; at < length; at += CHUNK_BYTES) {
                reply(&bench->device, bytes + at, MIN(length - at, CHUNK_BYTES));
            }
        }
    }
    return STATUS_OK;
}

static status write_packed(struct workbench *bench, const struct message *command, struct error *error) {
    const uint8_t *bytes = NULL;
    TRY(shadows_unpack(&bench->shadows, command->packed.shadow, command, command->packed.size, &bytes,
                       error));
    struct region region;
    TRY(device_region(&bench->device, command->packed.at, command->packed.size, &region, error));
    region_write_rows(region, bytes, region.size, 1, 0);
    indices_note(&region, bytes);
    return STATUS_OK;
}

// The subject is the last tensor.
static status inflate_subject(const struct buffer_table *table, const struct message *message, bool placed,
                              struct inflated_graph *inflated, struct ggml_tensor **subject,
                              struct error *error) {
    if (message->query.tensor_count > 1 + GGML_MAX_SRC) {
        return FAIL(error, STATUS_INVALID, "%s names too many tensors", message_name(message->type));
    }
    struct flat_graph flat = {0};
    TRY(flat_graph_decode(message->payload, message->payload_size, message->query.tensor_count, NULL, &flat,
                          error));
    status result = inflate_graph(&flat, table, placed, inflated, error);
    flat_graph_free(&flat);
    if (result == STATUS_OK) *subject = &inflated->tensors[inflated->tensor_count - 1];
    return result;
}

static status init_tensor(struct device *device, const struct message *command, struct error *error) {
    struct inflated_graph inflated = {0};
    struct ggml_tensor *tensor = NULL;
    TRY(inflate_subject(&device->table, command, true, &inflated, &tensor, error));
    bool done = ggml_is_empty(tensor) ||
                (device_has_room(device, tensor) &&
                 ggml_backend_buffer_init_tensor(tensor->buffer, tensor) == GGML_STATUS_SUCCESS);
    inflated_graph_free(&inflated);
    return done ? STATUS_OK
                : FAIL(error, STATUS_INVALID, "cannot set a tensor up on %s", device->description->name);
}

status question_answer(const struct device *device, const struct message *question, struct message *answer,
                       struct error *error) {
    struct buffer_table no_buffers = {.empty = device->table.empty};
    struct inflated_graph inflated = {0};
    struct ggml_tensor *tensor = NULL;
    TRY(inflate_subject(&no_buffers, question, false, &inflated, &tensor, error));
    answer->answer.supported = ggml_backend_dev_supports_op(device->handle, tensor);
    answer->answer.alloc_size = ggml_backend_buft_get_alloc_size(device->buffer_type, tensor);
    inflated_graph_free(&inflated);
    return STATUS_OK;
}

static status note_file(struct workbench *bench, const struct message *command, struct error *error) {
    bool wants_offers = false;
    bool wants_digests = false;
    TRY(weights_note_file(&bench->weights, command, &wants_offers, &wants_digests, error));
    return reply_numbers(&bench->device, wants_offers, wants_digests);
}

static status load_offer(struct workbench *bench, const struct message *command, struct error *error) {
    bench->scratch.size = 0;
    TRY(weights_load(&bench->weights, command, &bench->scratch, error));
    reply(&bench->device, bench->scratch.data, bench->scratch.size);
    return STATUS_OK;
}

static status lay_out(struct device *device, const struct message *command, struct error *error) {
    struct inflated_graph inflated = {0};
    struct ggml_tensor *tensor = NULL;
    TRY(inflate_subject(&device->table, command, true, &inflated, &tensor, error));
    if (device->engine && !ggml_is_empty(tensor)) engine_expect_weights(device->engine, tensor);
    inflated_graph_free(&inflated);
    return STATUS_OK;
}

static status dispatch(struct workbench *bench, const struct message *command, struct error *error) {
    struct device *device = &bench->device;
    struct lease_answer memory;
    struct region region;
    struct region destination;
    switch (command->type) {
    case MESSAGE_ALLOCATE:
        TRY(device_allocate(device, command->allocate.buffer, command->allocate.size, &memory, error));
        return reply_numbers(device, memory.granted, memory.free_bytes);
    case MESSAGE_RELEASE:
        keeper_release(&bench->keeper, command->release.buffer);
        graphs_drop_users(&bench->graphs, command->release.buffer);
        return device_release(device, command->release.buffer, error);
    case MESSAGE_USAGE:
        if (command->usage.usage > GGML_BACKEND_BUFFER_USAGE_COMPUTE)
            return FAIL(error, STATUS_INVALID, "unknown usage");
        TRY(device_region(device, (struct location){command->usage.buffer, 0}, 0, &region, error));
        ggml_backend_buffer_set_usage(region.buffer, (enum ggml_backend_buffer_usage)command->usage.usage);
        return STATUS_OK;
    case MESSAGE_INIT_TENSOR:
        return init_tensor(device, command, error);
    case MESSAGE_MEMORY:
        memory = device_memory(device);
        return reply_numbers(device, memory.free_bytes, memory.total_bytes);
    case MESSAGE_FENCE:
        return reply_numbers(device, (uint64_t)clock_now_ns(), 0);
    case MESSAGE_WRITE:
        return write_rows(device, command, error);
    case MESSAGE_WRITE_PACKED:
        return write_packed(bench, command, error);
    case MESSAGE_PULL:
        return pull_rows(bench, command, error);
    case MESSAGE_FILE:
        return note_file(bench, command, error);
    case MESSAGE_OFFER:
        return load_offer(bench, command, error);
    case MESSAGE_KEEP:
        return weights_keep(&bench->weights, &bench->keeper, command, error);
    case MESSAGE_LAY_OUT:
        return lay_out(device, command, error);
    case MESSAGE_READ:
        return read_rows(bench, command, error);
    case MESSAGE_FILL:
        TRY(device_region(device, command->fill.at, command->fill.size, &region, error));
        region_fill(region, (uint8_t)command->fill.value);
        return STATUS_OK;
    case MESSAGE_COPY:
        TRY(device_region(device, command->copy.from, command->copy.size, &region, error));
        TRY(device_region(device, command->copy.to, command->copy.size, &destination, error));
        region_copy(region, destination);
        return STATUS_OK;
    case MESSAGE_GRAPH:
        return graphs_keep(&bench->graphs, command, error);
    case MESSAGE_DROP:
        return graphs_drop(&bench->graphs, command->kept.slot, error);
    case MESSAGE_RUN:
        return graphs_run(&bench->graphs, command->kept.slot, error);
    case MESSAGE_SEND:
    case MESSAGE_RECEIVE:
        return collective_transfer(device, command, error);
    case MESSAGE_SUM:
        return collective_sum(device, command, &bench->scratch, error);
    default:
        return FAIL(error, STATUS_INVALID, "%s is not a command", message_name(command->type));
    }
}

status command_run(struct workbench *bench, const struct message *command, struct error *error) {
    pthread_mutex_lock(&bench->device.lock);
    status result = dispatch(bench, command, error);
    pthread_mutex_unlock(&bench->device.lock);
    return result;
}
