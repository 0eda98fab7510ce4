#include "wire/packing.h"

#include "base/alloc.h"

#include <string.h>

// Shorter runs cost more than their literals, and looking for them at this step finds every longer one.
#define PROBE_WORDS 4

enum run_kind { RUN_LITERAL, RUN_REPEAT, RUN_UNCHANGED };

static bool words_equal(const uint8_t *a, size_t i, const uint8_t *b, size_t j) {
    return memcmp(a + i * PACKING_WORD_BYTES, b + j * PACKING_WORD_BYTES, PACKING_WORD_BYTES) == 0;
}

// How many words from `first` on, and before `end`, equal those of `other`.
static size_t match_length(const uint8_t *data, const uint8_t *other, size_t first, size_t end) {
    const size_t stride = 64;
    size_t at = first;
    while (at + stride <= end && memcmp(data + at * PACKING_WORD_BYTES, other + at * PACKING_WORD_BYTES,
                                        stride * PACKING_WORD_BYTES) == 0) {
        at += stride;
    }
    while (at < end && words_equal(data, at, other, at)) at++;
    return at - first;
}

static size_t stored_bytes(enum run_kind kind, size_t length) {
    if (kind == RUN_UNCHANGED) return 0;
    return (kind == RUN_REPEAT ? 1 : length) * PACKING_WORD_BYTES;
}

static void write_run(struct writer *writer, enum run_kind kind, const uint8_t *data, size_t first,
                      size_t length) {
    if (!length) return;
    write_varint(writer, length << 2 | kind);
    write_bytes(writer, data + first * PACKING_WORD_BYTES, stored_bytes(kind, length));
}

void pack(const uint8_t *data, size_t size, const uint8_t *shadow, size_t shadow_size,
          struct writer *writer) {
    size_t count = size / PACKING_WORD_BYTES;
    size_t shadowed = MIN(size, shadow_size) / PACKING_WORD_BYTES;
    size_t literal_start = 0;
    for (size_t at = 0; at + 1 < count;) {
        size_t unchanged = at < shadowed ? match_length(data, shadow, at, shadowed) : 0;
        size_t repeated = 1 + match_length(data, data + PACKING_WORD_BYTES, at, count - 1);
        size_t length = MAX(unchanged, repeated);
        if (length < PROBE_WORDS) {
            at += PROBE_WORDS;
            continue;
        }
        write_run(writer, RUN_LITERAL, data, literal_start, at - literal_start);
        write_run(writer, unchanged >= repeated ? RUN_UNCHANGED : RUN_REPEAT, data, at, length);
        literal_start = at += length;
    }
    write_run(writer, RUN_LITERAL, data, literal_start, count - literal_start);
}

status unpack(const uint8_t *packed, size_t packed_size, uint8_t *data, size_t size, size_t shadow_size,
              struct error *error) {
    struct reader reader = {.at = packed, .left = packed_size};
    size_t at = 0;
    while (reader.left) {
        uint64_t header = read_varint(&reader);
        uint64_t length = header >> 2;
        if ((header & 3) > RUN_UNCHANGED || length > (size - at) / PACKING_WORD_BYTES) reader.failed = true;
        enum run_kind kind = (enum run_kind)(header & 3);
        size_t bytes = length * PACKING_WORD_BYTES;
        if (kind == RUN_UNCHANGED && at + bytes > shadow_size) reader.failed = true;
        const uint8_t *stored = read_span(&reader, stored_bytes(kind, length));
        if (!stored) break;
        if (kind == RUN_LITERAL) memcpy(data + at, stored, bytes);
        if (kind == RUN_REPEAT) {
            uint32_t word = 0;
            memcpy(&word, stored, sizeof word);
            for (size_t i = 0; i < bytes; i += sizeof word) memcpy(data + at + i, &word, sizeof word);
        }
        at += bytes;
    }
    if (reader_finished(&reader) && at == size) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "malformed packed write");
}
