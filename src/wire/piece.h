// A piece is the unit in which weights are hashed, offered, found and stored: up to a few MiB of one tensor,
// or of one device's slice of it. The same weights are always cut the same way.
#pragma once

#include "base/alloc.h"
#include "wire/message.h"

#include <ggml.h>

#define PIECE_BYTES (4 * MIB)
#define MAX_OFFERED_PIECES 256
#define MAX_MODEL_FILES 64
#define DIGEST_BYTES 32

// SHA-256 of a piece's rows, packed together.
struct digest {
    uint8_t bytes[DIGEST_BYTES];
};

// `count` rows of `size` bytes, `stride` apart.
struct extent {
    uint64_t offset;
    uint64_t size;
    uint64_t count;
    uint64_t stride;
};

static inline uint64_t extent_bytes(struct extent extent) {
    return extent.size * extent.count;
}

// From its first byte to its last.
static inline uint64_t extent_span(struct extent extent) {
    return (extent.count - 1) * extent.stride + extent.size;
}

// The rows of `extent` that start `done_bytes` into it and fill at most `limit` bytes; or part of one row.
static inline struct extent extent_part(struct extent extent, uint64_t done_bytes, uint64_t limit) {
    uint64_t row = done_bytes / extent.size;
    uint64_t column = done_bytes % extent.size;
    uint64_t count = column ? 1 : MIN(MAX(limit / extent.size, 1), extent.count - row);
    return (struct extent){extent.offset + row * extent.stride + column, MIN(extent.size - column, limit),
                           count, count > 1 ? extent.stride : 0};
}

struct piece {
    uint64_t buffer;
    struct extent target; // in the buffer
    uint64_t file;        // the number given in a FILE message
    struct extent source; // in that file; or, if `tensor` is set, in the tensor of that name in any model
    char tensor[GGML_MAX_NAME];
    bool has_digest;
    struct digest digest;
};

// An OFFER is answered with one of these bytes for each piece.
enum piece_fate { PIECE_SEND, PIECE_SEND_AND_KEEP, PIECE_LOADED };

void piece_write(struct writer *writer, const struct piece *piece);

// Fails the reader unless the piece is within the limits, so that its spans cannot overflow.
void piece_read(struct reader *reader, struct piece *piece);
