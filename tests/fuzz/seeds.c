// Usage: fuzz_seeds FOLDER
// Writes valid inputs, made by Caravan's own encoders, to the existing FOLDER/TARGET of each fuzz target.
#include "fuzz/scene.h"
#include "fuzz/stock_requests.h"
#include "wire/description.h"
#include "wire/fabric.h"
#include "wire/flatten.h"
#include "wire/piece.h"
#include "wire/shadows.h"

#include <unistd.h>

static struct error error;
static struct writer seed;
static struct writer payload;

static void save(const char *target) {
    static int count;
    char path[64];
    snprintf(path, sizeof path, "%s/seed-%d", target, count++);
    FILE *file = fopen(path, "wb");
    CHECK_THAT(file && fwrite(seed.data, seed.size, 1, file) == 1 && fclose(file) == 0, "cannot write %s",
               path);
    seed.size = 0;
}

static void add_frame(struct message message) {
    if (!seed.size) write_fixed(&seed, INPUT_FRAMES, 1);
    message.payload = payload.data;
    message.payload_size = payload.size;
    message_encode(&message, &seed);
    payload.size = 0;
}

static void save_message(enum message_type type) {
    add_frame((struct message){.type = type, .fields = {1, 4, 300, 1, 0, 1}});
    save("message");
}

static void seed_payloads(void) {
    static const struct description description = {.device_count = 1,
                                                   .devices = {{.name = "CPU", .alignment = 32}}};
    description_encode(&description, &payload);
    save_message(MESSAGE_DESCRIPTION);
    static const struct ticket ticket = {.whereabouts = {"local", 1, {{"192.0.2.7", DEFAULT_PORT}}}};
    ticket_encode(&ticket, &payload);
    save_message(MESSAGE_TICKET);
    fabric_offer_encode(&(struct fabric_offer){.state = FABRIC_PRESENT, .port_count = 2}, &payload);
    save_message(MESSAGE_FABRIC_OFFER);
    fabric_step_encode(&(struct fabric_step){.ring.count = 1, .lanes.count = 2}, &payload);
    save_message(MESSAGE_FABRIC_STEP);
    piece_write(&payload, &(struct piece){1, {0, 64, 2, 128}, 0, {0, 64, 2, 64}, "weight", true, {{1}}});
    save_message(MESSAGE_OFFER);
    write_bytes(&payload, description.devices, 64);
    save_message(MESSAGE_PEER_DATA);
}

static void seed_packed_writes(void) {
    struct shadows shadows = {0};
    uint32_t words[64] = {1, 2, 3, 4, 5, 6, 7, 8};
    for (int i = 0; i < 2; i++) {
        words[20 + i] = 9;
        uint64_t shadow = shadows_pack(&shadows, (struct location){1, 0}, (const uint8_t *)words,
                                       sizeof words, sizeof words, &payload);
        add_frame((struct message){.type = MESSAGE_WRITE_PACKED, .packed = {{1, 0}, sizeof words, shadow}});
    }
    save("message");
    shadows_clear(&shadows);
}

static void seed_messages(void) {
    for (enum message_type type = 0; type < MESSAGE_TYPE_COUNT; type++) save_message(type);
    seed_payloads();
    seed_packed_writes();
    write_fixed(&seed, INPUT_PREAMBLE, 1);
    preamble_encode(&(struct preamble){.purpose = PURPOSE_PEER}, write_span(&seed, PREAMBLE_BYTES));
    save("message");
    write_fixed(&seed, INPUT_VERDICT, 1);
    verdict_encode(VERDICT_PROCEED, write_span(&seed, VERDICT_BYTES));
    save("message");
}

static bool locate(const struct ggml_tensor *tensor, const void *context, struct location *location) {
    (void)context;
    *location = (struct location){1, (uintptr_t)tensor->data -
                                         (uintptr_t)ggml_backend_buffer_get_base(tensor->buffer)};
    return true;
}

static void seed_graph(const struct flat_graph *graph, bool patched) {
    flat_graph_encode(graph, NULL, &payload);
    write_varint(&seed, graph->count);
    write_varint(&seed, payload.size);
    write_bytes(&seed, payload.data, payload.size);
    payload.size = 0;
    struct flat_graph moved = flat_graph_copy(graph);
    if (patched) moved.records[moved.count - 1].at.offset += 64;
    flat_graph_encode(&moved, graph, &seed);
    flat_graph_free(&moved);
    save("graph");
}

static void seed_graphs(void) {
    struct vocabulary vocabulary;
    vocabulary_write(&payload);
    vocabulary_read(&(struct reader){.at = payload.data, .left = payload.size}, &vocabulary);
    payload.size = 0;
    struct flattener flattener = {.vocabulary = &vocabulary, .locate = locate};
    for (int number = 0; number < SCENE_GRAPHS; number++) {
        struct ggml_context *context = NULL;
        CHECK_OK(flatten_graph(&flattener, scene_graph(number, &context), &error));
        seed_graph(&flattener.graph, false);
        seed_graph(&flattener.graph, true);
        ggml_free(context);
    }
    flattener_free(&flattener);
}

// Each command with each length of one body, of which the decoder says which are right.
static void seed_stock_requests(struct stock_decoder *decoder) {
    for (enum stock_command command = 0; command < STOCK_COMMAND_COUNT; command++) {
        for (size_t size = 0; size <= payload.size; size++) {
            size_t start = stock_begin(&seed, command);
            write_bytes(&seed, payload.data, size);
            stock_end(&seed, start);
            struct stock_header header;
            struct stock_request request;
            if (stock_header_decode(seed.data, &header, &error) == STATUS_OK && !header.data_bytes &&
                stock_request_decode(decoder, &header, payload.data, &request, &error) == STATUS_OK) {
                save("stock");
            }
            seed.size = 0;
        }
    }
    payload.size = 0;
}

static void seed_stock(void) {
    struct stock_decoder decoder;
    stock_decoder_init(&decoder, SCENE_DEVICES, SCENE_TAG);
    struct stock_buffer buffer = {stock_buffer_id(&decoder, 0, 1), stock_buffer_base(0, 1)};
    for (int number = 0; number < SCENE_GRAPHS; number++) {
        struct ggml_context *context = NULL;
        struct ggml_cgraph *graph = scene_graph(number, &context);
        size_t start = stock_begin(&seed, STOCK_COMPUTE);
        stock_write_graph(&seed, graph, buffer);
        stock_end(&seed, start);
        save("stock");
        start = stock_begin(&seed, STOCK_ALLOC_SIZE);
        stock_write_question(&seed, ggml_graph_node(graph, -1), buffer);
        stock_end(&seed, start);
        save("stock");
        for (int i = 0; number == 0 && i < 2; i++) stock_write_tensor(&payload, graph->leaves[i], buffer);
        ggml_free(context);
    }
    seed_stock_requests(&decoder);
    write_fixed(&payload, buffer.id, 8);
    write_fixed(&payload, 0, 1);
    seed_stock_requests(&decoder);
    write_fixed(&payload, 1, 4);
    write_fixed(&payload, 64, 8);
    seed_stock_requests(&decoder);
    stock_decoder_free(&decoder);
}

int main(int count, char **arguments) {
    CHECK_THAT(count == 2 && chdir(arguments[1]) == 0, "usage: fuzz_seeds FOLDER");
    seed_messages();
    seed_graphs();
    seed_stock();
    return 0;
}
