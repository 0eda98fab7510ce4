#include "wire/graph.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void flat_graph_free(struct flat_graph *graph) {
    free(graph->records);
    *graph = (struct flat_graph){0};
}

struct flat_graph flat_graph_copy(const struct flat_graph *graph) {
    size_t size = graph->count * sizeof *graph->records;
    return (struct flat_graph){memcpy(alloc_resized(NULL, size), graph->records, size), graph->count};
}

bool flat_graph_uses_buffer(const struct flat_graph *graph, uint64_t buffer) {
    for (size_t i = 0; i < graph->count; i++) {
        if (graph->records[i].at.buffer == buffer) return true;
    }
    return false;
}

size_t flat_graph_distance(const struct flat_graph *a, const struct flat_graph *b, size_t limit) {
    size_t distance = 0;
    for (size_t i = 0; i < a->count * RECORD_WORDS && distance < limit; i++) {
        distance += flat_graph_words(a)[i] != flat_graph_words(b)[i];
    }
    return distance;
}

// Each changed word is the count of unchanged words before it, then its change with the sign in the low bit.
void flat_graph_encode(const struct flat_graph *graph, const struct flat_graph *base, struct writer *writer) {
    size_t next = 0;
    for (size_t i = 0; i < graph->count * RECORD_WORDS; i++) {
        uint64_t change = flat_graph_words(graph)[i] - (base ? flat_graph_words(base)[i] : 0);
        if (!change) continue;
        write_varint(writer, i - next);
        write_varint(writer, change << 1 ^ -(change >> 63));
        next = i + 1;
    }
}

struct message flat_graph_message(enum message_type type, const struct flat_graph *graph,
                                  struct writer *storage) {
    storage->size = 0;
    flat_graph_encode(graph, NULL, storage);
    return (struct message){
        .type = type, .query = {graph->count}, .payload = storage->data, .payload_size = storage->size};
}

status flat_graph_decode(const uint8_t *bytes, size_t size, uint64_t count, const struct flat_graph *base,
                         struct flat_graph *graph, struct error *error) {
    if (count == 0 || count > MAX_GRAPH_TENSORS) {
        return FAIL(error, STATUS_TOO_LARGE, "a graph has %" PRIu64 " tensors; it may have 1 to %zu", count,
                    MAX_GRAPH_TENSORS);
    }
    if (base && base->count != count)
        return FAIL(error, STATUS_INVALID, "a patch does not fit its base graph");
    *graph = base ? flat_graph_copy(base)
                  : (struct flat_graph){alloc_zeroed(count, sizeof(struct tensor_record)), count};
    uint64_t *words = (uint64_t *)graph->records;
    size_t word_count = count * RECORD_WORDS;
    struct reader reader = {.at = bytes, .left = size};
    for (size_t i = 0; reader.left && i < word_count; i++) {
        i += read_at_most(&reader, word_count - 1 - i);
        uint64_t change = read_varint(&reader);
        words[i] += change >> 1 ^ -(change & 1);
    }
    if (reader_finished(&reader)) return STATUS_OK;
    flat_graph_free(graph);
    return FAIL(error, STATUS_INVALID, "malformed graph");
}
