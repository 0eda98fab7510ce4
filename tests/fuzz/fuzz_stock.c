// One request of a stock llama.cpp client, as far as the validation of its graph.
#include "fuzz/scene.h"
#include "wire/stock.h"

static struct error error;

static void try_graph(const struct flat_graph *graph, bool placed) {
    struct inflated_graph inflated = {0};
    if (!graph->count || inflate_graph(graph, scene_buffers(), placed, &inflated, &error) != STATUS_OK)
        return;
    scene_check(&inflated, placed);
    inflated_graph_free(&inflated);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct stock_decoder decoder;
    if (!decoder.device_count) stock_decoder_init(&decoder, SCENE_DEVICES, SCENE_TAG);
    struct reader reader = {.at = data, .left = size};
    const uint8_t *header_bytes = read_span(&reader, STOCK_HEADER_BYTES);
    struct stock_header header;
    if (!header_bytes || stock_header_decode(header_bytes, &header, &error) != STATUS_OK) return 0;
    HOLDS(header.body_bytes <= MAX_MESSAGE_BYTES && header.data_bytes <= MAX_BUFFER_BYTES);
    // So that a graph stays whole when a mutation changes its length.
    if (header.command == STOCK_COMPUTE) header.body_bytes = reader.left;
    if (reader.left < header.body_bytes) return 0;
    uint8_t *body = alloc_resized(NULL, header.body_bytes);
    read_bytes(&reader, body, header.body_bytes);
    struct stock_request request;
    if (stock_request_decode(&decoder, &header, body, &request, &error) == STATUS_OK) {
        HOLDS(request.place.device < SCENE_DEVICES && request.destination.device < SCENE_DEVICES);
        if (header.command == STOCK_COMPUTE || header.command == STOCK_INIT_TENSOR)
            try_graph(request.graph, true);
        if (header.command == STOCK_ALLOC_SIZE) try_graph(request.graph, false);
    }
    free(body);
    return 0;
}
