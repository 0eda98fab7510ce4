#include "base/bytes.h"

#include "base/alloc.h"

#include <stdlib.h>
#include <string.h>

static uint64_t reader_fail(struct reader *reader) {
    reader->failed = true;
    reader->left = 0;
    return 0;
}

const uint8_t *read_span(struct reader *reader, size_t size) {
    if (size > reader->left) reader_fail(reader);
    if (reader->failed) return NULL;
    const uint8_t *span = reader->at;
    if (size) reader->at += size;
    reader->left -= size;
    return span;
}

void read_bytes(struct reader *reader, void *bytes, size_t size) {
    const uint8_t *span = read_span(reader, size);
    if (span) {
        memcpy(bytes, span, size);
    } else {
        memset(bytes, 0, size);
    }
}

uint64_t read_fixed(struct reader *reader, size_t width) {
    const uint8_t *span = read_span(reader, width);
    return span ? load_fixed(span, width) : 0;
}

uint64_t read_varint(struct reader *reader) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        uint64_t byte = read_fixed(reader, 1);
        if (reader->failed || (shift == 63 && byte > 1)) break;
        value |= (byte & 0x7f) << shift;
        if (byte < 0x80) return value;
    }
    return reader_fail(reader);
}

uint64_t read_at_most(struct reader *reader, uint64_t limit) {
    uint64_t value = read_varint(reader);
    return value <= limit ? value : reader_fail(reader);
}

void read_text(struct reader *reader, char *text, size_t capacity) {
    size_t length = read_at_most(reader, capacity - 1);
    read_bytes(reader, text, length);
    text[length] = '\0';
}

uint8_t *write_span(struct writer *writer, size_t size) {
    if (!writer->data || size > writer->capacity - writer->size) {
        writer->capacity = MAX(writer->size + size, 2 * writer->capacity + 256);
        writer->data = alloc_resized(writer->data, writer->capacity);
    }
    writer->size += size;
    return writer->data + writer->size - size;
}

void write_bytes(struct writer *writer, const void *bytes, size_t size) {
    if (size) memcpy(write_span(writer, size), bytes, size);
}

void write_fixed(struct writer *writer, uint64_t value, size_t width) {
    store_fixed(write_span(writer, width), value, width);
}

void write_varint(struct writer *writer, uint64_t value) {
    for (; value >= 0x80; value >>= 7) write_fixed(writer, value | 0x80, 1);
    write_fixed(writer, value, 1);
}

void write_text(struct writer *writer, const char *text) {
    write_varint(writer, strlen(text));
    write_bytes(writer, text, strlen(text));
}

void write_pointers(struct writer *writer, const char *const *list) {
    do {
        write_bytes(writer, (const void *)list, sizeof *list);
    } while (*list++);
}

void writer_free(struct writer *writer) {
    free(writer->data);
    *writer = (struct writer){0};
}

uint64_t hash_words(const uint64_t *words, size_t count) {
    uint64_t hash = count;
    for (size_t i = 0; i < count; i++)
        hash = (((hash << 23) | (hash >> 41)) ^ words[i]) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 32;
}
