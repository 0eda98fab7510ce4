// Messages: a type, a stream, a few numbers and a payload. docs/protocol.md gives each one's meaning.
#pragma once

#include "base/bytes.h"
#include "base/status.h"
#include "wire/limits.h"

// A place in a device's memory.
struct location {
    uint64_t buffer; // a handle that the client chose; 0 is none
    uint64_t offset;
};

// Each message is listed once: its type, its member of `struct message`, and whether it has a payload.
// The order is the wire's numbering. Commands, from ALLOCATE to SUM, run in order on one device.
#define MESSAGES(X)                                                                                          \
    X(FAILURE, none, true)                                                                                   \
    X(DESCRIPTION, none, true)                                                                               \
    X(OPEN, none, false)                                                                                     \
    X(TICKET, none, true)                                                                                    \
    X(FABRIC_OFFER, none, true)                                                                              \
    X(FABRIC_STEP, none, true)                                                                               \
    X(INQUIRY, inquiry, true)                                                                                \
    X(HEARTBEAT, heartbeat, false)                                                                           \
    X(RESUME, resume, false)                                                                                 \
    X(GOODBYE, none, true)                                                                                   \
    X(START, start, false)                                                                                   \
    X(QUERY, query, true)                                                                                    \
    X(ANSWER, answer, false)                                                                                 \
    X(DIAL, dial, true)                                                                                      \
    X(DIALED, dialed, true)                                                                                  \
    X(WELCOME, none, false)                                                                                  \
    X(ROUTE, route, true)                                                                                    \
    X(PEER_DATA, peer, true)                                                                                 \
    X(PEER_CREDIT, peer, false)                                                                              \
    X(CREDIT, credit, false)                                                                                 \
    X(REPLY, none, true)                                                                                     \
    X(UNPULLED, none, false)                                                                                 \
    X(WINDOW, none, true)                                                                                    \
    X(SPAN, span, false)                                                                                     \
    X(ALLOCATE, allocate, false)                                                                             \
    X(RELEASE, release, false)                                                                               \
    X(USAGE, usage, false)                                                                                   \
    X(INIT_TENSOR, query, true)                                                                              \
    X(MEMORY, none, false)                                                                                   \
    X(FENCE, none, false)                                                                                    \
    X(WRITE, rows, true)                                                                                     \
    X(WRITE_PACKED, packed, true)                                                                            \
    X(PULL, pull, false)                                                                                     \
    X(FILE, file, true)                                                                                      \
    X(OFFER, none, true)                                                                                     \
    X(KEEP, none, true)                                                                                      \
    X(LAY_OUT, query, true)                                                                                  \
    X(READ, rows, false)                                                                                     \
    X(FILL, fill, false)                                                                                     \
    X(COPY, copy, false)                                                                                     \
    X(GRAPH, graph, true)                                                                                    \
    X(DROP, kept, false)                                                                                     \
    X(RUN, kept, false)                                                                                      \
    X(SEND, transfer, false)                                                                                 \
    X(RECEIVE, transfer, false)                                                                              \
    X(SUM, sum, false)

#define MESSAGE_ENUMERATOR(name, member, has_payload) MESSAGE_##name,
enum message_type { MESSAGES(MESSAGE_ENUMERATOR) MESSAGE_TYPE_COUNT };

// clang-format off
struct message {
    enum message_type type;
    uint8_t device; // the worker's own numbering
    union {
        uint64_t fields[6];
        char none;
        struct { uint64_t topic; } inquiry;
        struct { uint64_t position, patience_ms; } heartbeat;
        struct { uint64_t position; } resume;
        struct { uint64_t first_rank, tracing; } start;
        struct { uint64_t tensor_count; } query;
        struct { uint64_t supported, alloc_size; } answer;
        struct { uint64_t rank, attempt, transport; } dial;
        struct { uint64_t rank, attempt, linked; } dialed;
        struct { uint64_t first_rank, rank_count, attempt; } route;
        struct { uint64_t from, to, credit_bytes, shadow; } peer;
        struct { uint64_t bytes; } credit;
        struct { uint64_t type, start_ns, duration_ns; } span;
        struct { uint64_t buffer, size; } allocate;
        struct { uint64_t buffer; } release;
        struct { uint64_t buffer, usage; } usage;
        struct { struct location at; uint64_t size, count, stride; } rows;
        struct { struct location at; uint64_t size, count, stride, window; } pull; // starts as `rows`
        struct { struct location at; uint64_t size, shadow; } packed;
        struct { uint64_t number, device, inode, size, modified_ns, changed_ns; } file;
        struct { struct location at; uint64_t size, value; } fill;
        struct { struct location from, to; uint64_t size; } copy;
        struct { uint64_t slot, base, tensor_count; } graph;
        struct { uint64_t slot; } kept;
        struct { struct location at; uint64_t size, rank, wire_type, packed; } transfer;
        struct { struct location at; uint64_t size, rank_mask, wire_type, contributes; } sum;
    };
    const uint8_t *payload; // borrowed
    size_t payload_size;
};
// clang-format on

// A frame is a 4-byte length and then that many bytes of body.
#define FRAME_HEADER_BYTES 4

// ALLOCATE, MEMORY, FENCE, PULL and FILE are answered with two 8-byte numbers.
#define NUMBERS_REPLY_BYTES 16

// Appends a frame and returns its payload's place, which the caller fills if `payload` is NULL.
uint8_t *message_encode(const struct message *message, struct writer *frames);

// The message borrows from `body`.
MUST_CHECK status message_decode(const uint8_t *body, size_t size, struct message *message,
                                 struct error *error);

const char *message_name(enum message_type type);

static inline bool message_is_command(enum message_type type) {
    return type >= MESSAGE_ALLOCATE;
}

// What a message costs in credit: its payload, and its place in a queue.
static inline size_t message_cost(const struct message *message) {
    return message->payload_size + 256;
}

// The payload as a terminated text, cut to fit.
void message_text(const struct message *message, char *text, size_t capacity);

// A message whose payload borrows `text`.
struct message message_with_text(enum message_type type, const char *text);
