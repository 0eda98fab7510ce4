// The bounded reader and the growing writer behind every encoding. Fixed-width integers are little-endian.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A read past the end, or of a malformed value, yields zeros and sets `failed` for good, so a decoder checks
// once, before it trusts what it read.
struct reader {
    const uint8_t *at;
    size_t left;
    bool failed;
};

// NULL on failure.
const uint8_t *read_span(struct reader *reader, size_t size);
void read_bytes(struct reader *reader, void *bytes, size_t size);
uint64_t read_fixed(struct reader *reader, size_t width);
uint64_t read_varint(struct reader *reader);
uint64_t read_at_most(struct reader *reader, uint64_t limit);

// Fails unless the text and its terminator fit.
void read_text(struct reader *reader, char *text, size_t capacity);

static inline bool reader_finished(const struct reader *reader) {
    return !reader->failed && reader->left == 0;
}

// Starts zeroed.
struct writer {
    uint8_t *data;
    size_t size;
    size_t capacity;
};

// The result is valid until the next write.
uint8_t *write_span(struct writer *writer, size_t size);
void write_bytes(struct writer *writer, const void *bytes, size_t size);
void write_fixed(struct writer *writer, uint64_t value, size_t width);
void write_varint(struct writer *writer, uint64_t value);
void write_text(struct writer *writer, const char *text);
void writer_free(struct writer *writer);

// Appends the pointers of a list such as `environ`, with the NULL that ends it.
void write_pointers(struct writer *writer, const char *const *list);

static inline void store_fixed(uint8_t *bytes, uint64_t value, size_t width) {
    for (size_t i = 0; i < width; i++) bytes[i] = (uint8_t)(value >> 8 * i);
}

static inline uint64_t load_fixed(const uint8_t *bytes, size_t width) {
    uint64_t value = 0;
    for (size_t i = 0; i < width; i++) value |= (uint64_t)bytes[i] << 8 * i;
    return value;
}

// A quick hash for tables in this process. Not collision-resistant: compare the keys too.
uint64_t hash_words(const uint64_t *words, size_t count);
