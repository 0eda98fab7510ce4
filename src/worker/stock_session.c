#include "worker/stock_session.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/thread.h"
#include "link/key.h"
#include "link/socket.h"
#include "wire/stock.h"
#include "worker/commands.h"
#include "worker/probe.h"
#include "worker/session.h"
#include "worker/spawn.h"

// How long a client that has no buffer may keep a session waiting.
#define EMPTY_HANDED_NS (10 * SECOND_NS)

// The protocol has one graph on each device, the last that it sent.
#define SLOT 0

struct stock_device {
    struct workbench bench;
    bool graph_is_empty;
};

struct stock_session {
    struct link *link;
    bool has_allocated;
    struct stock_decoder decoder;
    struct writer body;
    struct writer scratch;
    struct stock_device devices[MAX_DEVICES];
};

static int64_t deadline(const struct stock_session *self) {
    return self->has_allocated ? NEVER_NS : clock_now_ns() + EMPTY_HANDED_NS;
}

static status receive(struct stock_session *self, void *bytes, size_t size, struct error *error) {
    return link_read_all(self->link, bytes, size, deadline(self), error);
}

static status transmit(struct stock_session *self, const void *bytes, size_t size, struct error *error) {
    return link_write_all(self->link, bytes, size, deadline(self), error);
}

// The first `size` bytes of the two numbers.
static status reply(struct stock_session *self, size_t size, uint64_t first, uint64_t second,
                    struct error *error) {
    uint8_t bytes[STOCK_SIZE_BYTES + 16];
    store_fixed(bytes, size, STOCK_SIZE_BYTES);
    store_fixed(bytes + STOCK_SIZE_BYTES, first, 8);
    store_fixed(bytes + STOCK_SIZE_BYTES + 8, second, 8);
    return transmit(self, bytes, STOCK_SIZE_BYTES + size, error);
}

static status run(struct stock_device *device, struct message command, struct error *error) {
    return command_run(&device->bench, &command, error);
}

static status allocate(struct stock_session *self, struct device *device, uint64_t size,
                       struct error *error) {
    if (!self->has_allocated) log_line("serving %s, a stock client", session.client_name.text);
    self->has_allocated = true;
    uint64_t handle = 1;
    while (handle < device->table.count && device->table.buffers[handle]) handle++;
    struct lease_answer answer = {0};
    if (size <= MAX_BUFFER_BYTES) TRY(device_allocate(device, handle, MAX(size, 1), &answer, error));
    if (!answer.granted) return reply(self, 16, 0, 0, error);
    return reply(self, 16, stock_buffer_id(&self->decoder, device->index, handle),
                 device->table.buffers[handle]->size, error);
}

// A tensor of any size moves a piece at a time, and on a CPU with no copy.
static status transfer(struct stock_session *self, struct device *device, const struct stock_request *request,
                       bool to_client, struct error *error) {
    struct region whole;
    TRY(device_region(device, request->place.at, request->size, &whole, error));
    uint8_t size[STOCK_SIZE_BYTES];
    store_fixed(size, whole.size, sizeof size);
    if (to_client) TRY(transmit(self, size, sizeof size, error));
    for (size_t done = 0; done < whole.size; done += PIECE_BYTES) {
        struct region part = region_part(whole, done, MIN(whole.size - done, PIECE_BYTES));
        uint8_t *bytes = region_map(part, to_client);
        TRY(to_client ? transmit(self, bytes, part.size, error) : receive(self, bytes, part.size, error));
        if (!to_client) region_commit(part);
    }
    return STATUS_OK;
}

static status recompute(struct stock_device *device, struct error *error) {
    if (device->graph_is_empty) return STATUS_OK;
    return run(device, (struct message){.type = MESSAGE_RUN, .kept = {SLOT}}, error);
}

static status compute(struct stock_session *self, struct stock_device *device, const struct flat_graph *graph,
                      struct error *error) {
    if (device->bench.graphs.slots[SLOT])
        TRY(run(device, (struct message){.type = MESSAGE_DROP, .kept = {SLOT}}, error));
    device->graph_is_empty = !graph->count;
    if (device->graph_is_empty) return STATUS_OK;
    struct message keep = flat_graph_message(MESSAGE_GRAPH, graph, &self->scratch);
    keep.graph.slot = SLOT;
    keep.graph.tensor_count = graph->count;
    TRY(run(device, keep, error));
    return recompute(device, error);
}

// Told that two devices cannot copy, the client moves the bytes itself.
static status copy(struct stock_session *self, struct stock_device *device,
                   const struct stock_request *request, struct error *error) {
    bool on_one_device = request->place.device == request->destination.device;
    struct message command = {.type = MESSAGE_COPY,
                              .copy = {request->place.at, request->destination.at, request->size}};
    if (on_one_device && request->size) TRY(run(device, command, error));
    return reply(self, 1, on_one_device, 0, error);
}

static status answer(struct stock_session *self, const struct device *device, const struct flat_graph *graph,
                     struct error *error) {
    struct message question = flat_graph_message(MESSAGE_QUERY, graph, &self->scratch);
    struct message result = {0};
    TRY(question_answer(device, &question, &result, error));
    return reply(self, 8, result.answer.alloc_size, 0, error);
}

static status perform(struct stock_session *self, enum stock_command command,
                      const struct stock_request *request, struct error *error) {
    struct stock_device *stock = &self->devices[request->place.device];
    struct device *device = &stock->bench.device;
    struct location at = request->place.at;
    struct message message = {.type = MESSAGE_FILL, .fill = {at, request->size, request->value}};
    ggml_backend_buffer_t buffer = NULL;
    struct lease_answer memory;
    switch (command) {
    case STOCK_DEVICE_COUNT:
        return reply(self, 4, session.config.device_count, 0, error);
    case STOCK_ALIGNMENT:
        return reply(self, 8, device->description->alignment, 0, error);
    case STOCK_MAX_SIZE:
        return reply(self, 8, device->description->max_buffer_bytes, 0, error);
    case STOCK_MEMORY:
        memory = device_memory(device);
        return reply(self, 16, memory.free_bytes, memory.total_bytes, error);
    case STOCK_ALLOC_SIZE:
        return answer(self, device, request->graph, error);
    case STOCK_ALLOCATE:
        return allocate(self, device, request->size, error);
    case STOCK_BASE:
        TRY(buffer_table_find(&device->table, at, 0, &buffer, error));
        return reply(self, 8, stock_buffer_base(device->index, at.buffer), 0, error);
    case STOCK_WRITE_BY_HASH:
        return reply(self, 1, false, 0, error); // a stranger may not even learn what the store holds
    case STOCK_WRITE:
    case STOCK_READ:
        return transfer(self, device, request, command == STOCK_READ, error);
    case STOCK_COPY:
        return copy(self, stock, request, error);
    case STOCK_COMPUTE:
        return compute(self, stock, request->graph, error);
    case STOCK_RECOMPUTE:
        return recompute(stock, error);
    case STOCK_FILL:
        break;
    case STOCK_CLEAR:
        TRY(buffer_table_find(&device->table, at, 0, &buffer, error));
        message.fill.size = buffer->size;
        break;
    case STOCK_RELEASE:
        message = (struct message){.type = MESSAGE_RELEASE, .release = {at.buffer}};
        break;
    case STOCK_INIT_TENSOR:
        message = flat_graph_message(MESSAGE_INIT_TENSOR, request->graph, &self->scratch);
        break;
    default:
        return FAIL(error, STATUS_INVALID, "a second hello");
    }
    TRY(run(stock, message, error));
    return reply(self, 0, 0, 0, error);
}

static status serve_request(struct stock_session *self, struct error *error) {
    uint8_t bytes[STOCK_HEADER_BYTES];
    struct stock_header header;
    TRY(receive(self, bytes, sizeof bytes, error));
    TRY(stock_header_decode(bytes, &header, error));
    LOG_DEBUG("stock request %u of %zu bytes", header.command, header.body_bytes + (size_t)header.data_bytes);
    self->body.size = 0;
    uint8_t *body = write_span(&self->body, header.body_bytes);
    TRY(receive(self, body, header.body_bytes, error));
    struct stock_request request;
    status result = stock_request_decode(&self->decoder, &header, body, &request, error);
    if (result == STATUS_OK) result = perform(self, header.command, &request, error);
    bool names_ops = header.command == STOCK_COMPUTE || header.command == STOCK_ALLOC_SIZE;
    if (!names_ops || result == STATUS_OK || result == STATUS_CLOSED) return result;
    // Clients ignore the version's last part, which changes when ops are renumbered.
    return FAIL(error, result, "%s; is its llama.cpp built for exactly ggml-rpc " STOCK_VERSION_FORMAT "?",
                error->text, STOCK_VERSION);
}

// The protocol has no way to tell the client why.
static _Noreturn void give_up(const char *cause) {
    log_line("the session of %s failed: %s", session.client_name.text, cause);
    session_exit(1);
}

static void *end_with_supervisor(void *argument) {
    (void)argument;
    uint8_t byte = 0;
    while (descriptor_receive(FIRST_PASSED_SOCKET + SOCKET_CONNECTIONS, &byte, 1, NULL)) continue;
    session_exit(1);
}

static status open_devices(struct stock_session *self, struct error *error) {
    TRY(backends_load(error));
    for (size_t i = 0; i < session.config.device_count; i++)
        TRY(workbench_open(&self->devices[i].bench, i, error));
    return STATUS_OK;
}

void stock_session_run(int line) {
    static struct stock_session self;
    struct error error;
    thread_start(end_with_supervisor, NULL);
    if (open_devices(&self, &error) != STATUS_OK) give_up(error.text);
    ggml_set_abort_callback(give_up);
    uint64_t random = 0;
    random_fill(&random, sizeof random);
    stock_decoder_init(&self.decoder, session.config.device_count, random);
    uint8_t byte = 0;
    for (int socket = -1; descriptor_receive(line, &byte, 1, &socket); descriptor_send(line, &byte, 1, -1)) {
        status result = socket_link_open(socket, &self.link, &error);
        descriptor_close(&socket);
        while (result == STATUS_OK) result = serve_request(&self, &error);
        if (result != STATUS_CLOSED) give_up(error.text);
        if (self.has_allocated) break;
        link_close(self.link);
    }
    session_exit(0);
}
