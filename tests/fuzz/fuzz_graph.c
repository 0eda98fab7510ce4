// The graph codec, its validation, and the CPU engine on what passes. An input is a count of tensors, the
// size of a graph, that graph, and a patch on it.
#include "fuzz/execution.h"
#include "fuzz/scene.h"

#include <string.h>

static struct error error;

static void check_round_trip(const struct flat_graph *graph, const struct flat_graph *base) {
    struct writer bytes = {0};
    struct flat_graph again = {0};
    flat_graph_encode(graph, base, &bytes);
    HOLDS(flat_graph_decode(bytes.data, bytes.size, graph->count, base, &again, &error) == STATUS_OK);
    HOLDS(memcmp(graph->records, again.records, graph->count * sizeof *graph->records) == 0);
    flat_graph_free(&again);
    writer_free(&bytes);
}

static void try_graph(const struct flat_graph *graph, const struct flat_graph *base) {
    check_round_trip(graph, base);
    for (int placed = 0; placed < 2; placed++) {
        struct inflated_graph inflated = {0};
        if (inflate_graph(graph, scene_buffers(), placed, &inflated, &error) != STATUS_OK) continue;
        scene_check(&inflated, placed);
        for (int with_noise = 0; placed && with_noise < 2; with_noise++)
            execute_on_engine(&inflated, with_noise);
        inflated_graph_free(&inflated);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct reader reader = {.at = data, .left = size};
    uint64_t count = read_varint(&reader);
    size_t base_size = read_varint(&reader);
    const uint8_t *base_bytes = read_span(&reader, base_size);
    if (!base_bytes || (count > MOST_FUZZED_TENSORS && count <= MAX_GRAPH_TENSORS)) return 0;
    struct flat_graph base = {0};
    struct flat_graph patched = {0};
    if (flat_graph_decode(base_bytes, base_size, count, NULL, &base, &error) != STATUS_OK) return 0;
    if (!reader.left) {
        try_graph(&base, NULL);
    } else if (flat_graph_decode(reader.at, reader.left, count, &base, &patched, &error) == STATUS_OK) {
        try_graph(&patched, &base);
    }
    flat_graph_free(&patched);
    flat_graph_free(&base);
    return 0;
}
