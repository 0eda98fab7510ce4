#include "wire/stock.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_BYTES 4
#define ID_BYTES 8
#define BUFFERS_IN_ALL ((uint64_t)MAX_DEVICES * MAX_BUFFERS)
#define QUESTION_TENSORS (1 + GGML_MAX_SRC)

// A tensor as the client described it. Its references are resolved once all have been read.
struct described {
    struct ggml_tensor tensor; // first, so that the flattener's pointers lead back here
    uint64_t id;
    uint64_t source_ids[GGML_MAX_SRC];
    uint64_t origin_id;
    int32_t use_count;
    bool is_ours;
    struct stock_place place;
};

// The whole body, or for WRITE and COMPUTE the least.
static const size_t body_sizes[STOCK_COMMAND_COUNT] = {
    [STOCK_ALLOCATE] = DEVICE_BYTES + 8,
    [STOCK_ALIGNMENT] = DEVICE_BYTES,
    [STOCK_MAX_SIZE] = DEVICE_BYTES,
    [STOCK_BASE] = ID_BYTES,
    [STOCK_RELEASE] = ID_BYTES,
    [STOCK_CLEAR] = ID_BYTES + 1,
    [STOCK_WRITE] = STOCK_TENSOR_BYTES + 8,
    [STOCK_WRITE_BY_HASH] = STOCK_TENSOR_BYTES + 16,
    [STOCK_READ] = STOCK_TENSOR_BYTES + 16,
    [STOCK_COPY] = 2 * STOCK_TENSOR_BYTES,
    [STOCK_COMPUTE] = DEVICE_BYTES + 8,
    [STOCK_MEMORY] = DEVICE_BYTES,
    [STOCK_INIT_TENSOR] = STOCK_TENSOR_BYTES,
    [STOCK_ALLOC_SIZE] = DEVICE_BYTES + QUESTION_TENSORS * STOCK_TENSOR_BYTES,
    [STOCK_HELLO] = STOCK_HELLO_BYTES,
    [STOCK_RECOMPUTE] = DEVICE_BYTES,
    [STOCK_FILL] = STOCK_TENSOR_BYTES + 17,
};

status stock_header_decode(const uint8_t bytes[STOCK_HEADER_BYTES], struct stock_header *header,
                           struct error *error) {
    unsigned command = bytes[0];
    uint64_t size = load_fixed(bytes + 1, STOCK_SIZE_BYTES);
    if (command >= (RPC_PROTO_MAJOR_VERSION < 5 ? STOCK_FILL : STOCK_COMMAND_COUNT))
        return FAIL(error, STATUS_INVALID, "unknown request %u", command);
    size_t least = body_sizes[command];
    uint64_t most = least;
    if (command == STOCK_WRITE) most += MAX_BUFFER_BYTES;
    if (command == STOCK_COMPUTE) most = MAX_MESSAGE_BYTES;
    if (size < least || size > most) {
        return FAIL(error, STATUS_INVALID, "request %u has %" PRIu64 " bytes; it takes at %s %" PRIu64,
                    command, size, size < least ? "least" : "most", size < least ? (uint64_t)least : most);
    }
    size_t body_bytes = command == STOCK_COMPUTE ? size : least;
    *header = (struct stock_header){(enum stock_command)command, body_bytes, size - body_bytes};
    return STATUS_OK;
}

// What follows the version offers no other transport, so the client stays on TCP.
void stock_hello_reply(bool to_empty_request, struct writer *writer) {
    static const uint8_t reply[4 + STOCK_HELLO_BYTES] = {STOCK_VERSION};
    size_t size = to_empty_request ? 3 : sizeof reply;
    write_fixed(writer, size, STOCK_SIZE_BYTES);
    write_bytes(writer, reply, size);
}

uint64_t stock_buffer_id(const struct stock_decoder *decoder, size_t device, uint64_t handle) {
    return decoder->tag + device * MAX_BUFFERS + handle;
}

uint64_t stock_buffer_base(size_t device, uint64_t handle) {
    return (device * MAX_BUFFERS + handle) * MAX_BUFFER_BYTES;
}

static bool find_buffer(const struct stock_decoder *decoder, uint64_t id, struct stock_place *place) {
    uint64_t number = id - decoder->tag;
    *place = (struct stock_place){number / MAX_BUFFERS, {number % MAX_BUFFERS, 0}};
    return place->device < decoder->device_count;
}

static bool locate(const struct ggml_tensor *tensor, const void *context, struct location *location) {
    const struct stock_decoder *decoder = context;
    const struct described *described = (const struct described *)tensor;
    if (!described->is_ours || described->place.device != decoder->device) return false;
    *location = described->place.at;
    return true;
}

void stock_decoder_init(struct stock_decoder *decoder, size_t device_count, uint64_t random) {
    *decoder = (struct stock_decoder){
        .device_count = device_count,
        .tag = (random | 1) * BUFFERS_IN_ALL,
        .flattener = {.vocabulary = &decoder->vocabulary, .locate = locate, .context = decoder}};
    // The protocol has no way to agree on numbers: the client's are taken to be ours.
    struct writer names = {0};
    vocabulary_write(&names);
    vocabulary_read(&(struct reader){.at = names.data, .left = names.size}, &decoder->vocabulary);
    writer_free(&names);
}

void stock_decoder_free(struct stock_decoder *decoder) {
    flattener_free(&decoder->flattener);
}

static status take_device(struct stock_decoder *decoder, struct reader *reader, struct stock_place *place,
                          struct error *error) {
    place->device = decoder->device = read_fixed(reader, DEVICE_BYTES);
    if (place->device < decoder->device_count) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "there is no device %zu", place->device);
}

static status no_such_buffer(struct error *error) {
    return FAIL(error, STATUS_INVALID, "a request names a buffer that this session did not give out");
}

// Checks as much as flattening relies on.
static status take_tensor(const struct stock_decoder *decoder, struct reader *reader,
                          struct described *described, struct error *error) {
    *described = (struct described){.id = read_fixed(reader, ID_BYTES)};
    struct ggml_tensor *tensor = &described->tensor;
    uint64_t type = read_fixed(reader, 4);
    described->is_ours = find_buffer(decoder, read_fixed(reader, ID_BYTES), &described->place);
    for (int i = 0; i < GGML_MAX_DIMS; i++) tensor->ne[i] = (int64_t)read_fixed(reader, 4);
    for (int i = 0; i < GGML_MAX_DIMS; i++) tensor->nb[i] = read_fixed(reader, 4);
    uint64_t op = read_fixed(reader, 4);
    for (size_t i = 0; i < COUNT_OF(tensor->op_params); i++)
        tensor->op_params[i] = (int32_t)read_fixed(reader, 4);
    tensor->flags = (int32_t)read_fixed(reader, 4);
    for (int i = 0; i < GGML_MAX_SRC; i++) described->source_ids[i] = read_fixed(reader, ID_BYTES);
    described->origin_id = read_fixed(reader, ID_BYTES);
    read_span(reader, 8); // its offset in that tensor, which the two addresses give
    struct stock_place *place = &described->place;
    place->at.offset = read_fixed(reader, 8) - stock_buffer_base(place->device, place->at.buffer);
    read_bytes(reader, tensor->name, sizeof tensor->name);
    tensor->name[sizeof tensor->name - 1] = '\0';
    described->use_count = (int32_t)read_fixed(reader, 4); // 0, for unknown, before version 5.1

    if (!type_exists(type)) return FAIL(error, STATUS_INVALID, "unknown type %" PRIu64, type);
    uint32_t kind = (uint32_t)tensor->op_params[0];
    if (op >= GGML_OP_COUNT || (op == GGML_OP_UNARY && kind >= GGML_UNARY_OP_COUNT) ||
        (op == GGML_OP_GLU && kind >= GGML_GLU_OP_COUNT)) {
        return FAIL(error, STATUS_INVALID, "unknown op %" PRIu64, op);
    }
    tensor->type = (enum ggml_type)type;
    tensor->op = (enum ggml_op)op;
    return STATUS_OK;
}

static status take_placed(struct stock_decoder *decoder, struct reader *reader, struct described *described,
                          struct stock_place *place, struct error *error) {
    TRY(take_tensor(decoder, reader, described, error));
    *place = described->place;
    decoder->device = place->device;
    return described->is_ours ? STATUS_OK : no_such_buffer(error);
}

// A tensor, and an offset in it.
static status take_start(struct stock_decoder *decoder, struct reader *reader, struct stock_place *place,
                         struct error *error) {
    struct described described;
    TRY(take_placed(decoder, reader, &described, place, error));
    if (!__builtin_add_overflow(place->at.offset, read_fixed(reader, 8), &place->at.offset)) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "impossible offset");
}

static status take_copy(struct stock_decoder *decoder, struct reader *reader, struct stock_request *request,
                        struct error *error) {
    struct described described;
    TRY(take_placed(decoder, reader, &described, &request->place, error));
    // ggml multiplies strides by counts of 32 bits each, so nonsense here is only a wrong size.
    request->size = ggml_nbytes(&described.tensor);
    return take_placed(decoder, reader, &described, &request->destination, error);
}

static status take_leaf(struct stock_decoder *decoder, struct reader *reader, struct stock_place *place,
                        struct error *error) {
    struct described described;
    TRY(take_placed(decoder, reader, &described, place, error));
    return flatten_leaf(&decoder->flattener, &described.tensor, error);
}

// A tensor and then its sources, of which the absent are zeros.
static status take_question(struct stock_decoder *decoder, struct reader *reader, struct error *error) {
    struct described *all = alloc_zeroed(QUESTION_TENSORS, sizeof *all);
    status result = STATUS_OK;
    for (int i = 0; i < QUESTION_TENSORS && result == STATUS_OK; i++) {
        result = take_tensor(decoder, reader, &all[i], error);
        if (i && all[i].id) all->tensor.src[i - 1] = &all[i].tensor;
    }
    if (result == STATUS_OK) result = flatten_question(&decoder->flattener, &all->tensor, error);
    free(all);
    return result;
}

// The tensors of a graph, and an index of them by id. It is sorted: a client could choose ids that collide.
struct directory {
    struct described *all;
    struct listed {
        uint64_t id;
        struct described *described;
    } *by_id;
    size_t count;
};

static int compare_ids(const void *a, const void *b) {
    uint64_t first = ((const struct listed *)a)->id;
    uint64_t second = ((const struct listed *)b)->id;
    return (first > second) - (first < second);
}

// An id of 0 is no tensor.
static status look_up(const struct directory *directory, uint64_t id, struct ggml_tensor **tensor,
                      struct error *error) {
    if (!id) return STATUS_OK;
    const struct listed *found =
        bsearch(&(struct listed){.id = id}, directory->by_id, directory->count, sizeof *found, compare_ids);
    if (!found) return FAIL(error, STATUS_INVALID, "a graph refers to a tensor that it does not describe");
    *tensor = &found->described->tensor;
    return STATUS_OK;
}

static status fill_directory(const struct stock_decoder *decoder, struct reader *reader,
                             const struct directory *directory, struct error *error) {
    for (size_t i = 0; i < directory->count; i++) {
        TRY(take_tensor(decoder, reader, &directory->all[i], error));
        directory->by_id[i] = (struct listed){directory->all[i].id, &directory->all[i]};
    }
    qsort(directory->by_id, directory->count, sizeof *directory->by_id, compare_ids);
    for (struct described *one = directory->all; one < directory->all + directory->count; one++) {
        TRY(look_up(directory, one->origin_id, &one->tensor.view_src, error));
        for (int i = 0; i < GGML_MAX_SRC; i++)
            TRY(look_up(directory, one->source_ids[i], &one->tensor.src[i], error));
    }
    return STATUS_OK;
}

static status list_nodes(const struct directory *directory, struct reader *ids, struct ggml_cgraph *graph,
                         struct error *error) {
    while (ids->left) {
        struct ggml_tensor *node = NULL;
        TRY(look_up(directory, read_fixed(ids, ID_BYTES), &node, error));
        if (!node) continue;
        ggml_graph_add_node(graph, node);
        graph_set_use_count(graph, node, ((const struct described *)node)->use_count);
    }
    return STATUS_OK;
}

// The ids of the nodes, and then every tensor that they depend on, however far back and on whatever device.
static status take_graph(struct stock_decoder *decoder, struct reader *reader, struct error *error) {
    size_t node_count = read_fixed(reader, 4);
    struct reader ids = {.at = read_span(reader, node_count * ID_BYTES), .left = node_count * ID_BYTES};
    size_t count = read_fixed(reader, 4);
    if (reader->failed || reader->left != count * STOCK_TENSOR_BYTES || node_count > count)
        return FAIL(error, STATUS_INVALID, "malformed graph");
    struct directory directory = {alloc_zeroed(count, sizeof *directory.all),
                                  alloc_zeroed(count, sizeof *directory.by_id), count};
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = ggml_graph_overhead_custom(node_count, false), .no_alloc = true});
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, node_count, false);
    status result = fill_directory(decoder, reader, &directory, error);
    if (result == STATUS_OK) result = list_nodes(&directory, &ids, graph, error);
    if (result == STATUS_OK) result = flatten_graph(&decoder->flattener, graph, error);
    ggml_free(context);
    free(directory.by_id);
    free(directory.all);
    return result;
}

status stock_request_decode(struct stock_decoder *decoder, const struct stock_header *header,
                            const uint8_t *body, struct stock_request *request, struct error *error) {
    struct reader reader = {.at = body, .left = header->body_bytes};
    *request = (struct stock_request){.size = header->data_bytes, .graph = &decoder->flattener.graph};
    switch (header->command) {
    case STOCK_ALLOCATE:
        TRY(take_device(decoder, &reader, &request->place, error));
        request->size = read_fixed(&reader, 8);
        return STATUS_OK;
    case STOCK_ALIGNMENT:
    case STOCK_MAX_SIZE:
    case STOCK_MEMORY:
    case STOCK_RECOMPUTE:
        return take_device(decoder, &reader, &request->place, error);
    case STOCK_BASE:
    case STOCK_RELEASE:
    case STOCK_CLEAR:
        if (!find_buffer(decoder, read_fixed(&reader, ID_BYTES), &request->place))
            return no_such_buffer(error);
        if (header->command == STOCK_CLEAR) request->value = (uint8_t)read_fixed(&reader, 1);
        return STATUS_OK;
    case STOCK_WRITE:
        return take_start(decoder, &reader, &request->place, error);
    case STOCK_READ:
    case STOCK_FILL:
        TRY(take_start(decoder, &reader, &request->place, error));
        request->size = read_fixed(&reader, 8);
        if (header->command == STOCK_FILL) request->value = (uint8_t)read_fixed(&reader, 1);
        return STATUS_OK;
    case STOCK_COPY:
        return take_copy(decoder, &reader, request, error);
    case STOCK_INIT_TENSOR:
        return take_leaf(decoder, &reader, &request->place, error);
    case STOCK_ALLOC_SIZE:
        TRY(take_device(decoder, &reader, &request->place, error));
        return take_question(decoder, &reader, error);
    case STOCK_COMPUTE:
        TRY(take_device(decoder, &reader, &request->place, error));
        return take_graph(decoder, &reader, error);
    default:
        return STATUS_OK; // nothing in the rest matters
    }
}
