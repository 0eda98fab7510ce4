// The protocol of llama.cpp's own RPC backend, read into Caravan's terms: its buffer ids and addresses become
// locations, and its graphs flat graphs, which a session then checks like any other. docs/stock-clients.md
// has the layouts.
#pragma once

#include "wire/flatten.h"

#include <ggml-rpc.h> // only for the version that this ggml speaks

enum stock_command {
    STOCK_ALLOCATE,
    STOCK_ALIGNMENT,
    STOCK_MAX_SIZE,
    STOCK_BASE,
    STOCK_RELEASE,
    STOCK_CLEAR,
    STOCK_WRITE,
    STOCK_WRITE_BY_HASH,
    STOCK_READ,
    STOCK_COPY,
    STOCK_COMPUTE,
    STOCK_MEMORY,
    STOCK_INIT_TENSOR,
    STOCK_ALLOC_SIZE,
    STOCK_HELLO,
    STOCK_DEVICE_COUNT,
    STOCK_RECOMPUTE,
    STOCK_FILL, // from version 5
    STOCK_COMMAND_COUNT
};

#define STOCK_VERSION_IS_KNOWN                                                                               \
    (RPC_PROTO_MAJOR_VERSION == 4 || (RPC_PROTO_MAJOR_VERSION == 5 && RPC_PROTO_MINOR_VERSION <= 1))
#define STOCK_VERSION_FORMAT "%d.%d.%d"
#define STOCK_VERSION RPC_PROTO_MAJOR_VERSION, RPC_PROTO_MINOR_VERSION, RPC_PROTO_PATCH_VERSION

// A request starts with its command and the size of its body, and a reply with its size.
#define STOCK_HEADER_BYTES 9
#define STOCK_SIZE_BYTES 8
#define STOCK_TENSOR_BYTES ((size_t)296)
#define STOCK_HELLO_BYTES 24

struct stock_header {
    enum stock_command command;
    size_t body_bytes;   // to be read before decoding
    uint64_t data_bytes; // those of a WRITE, which follow
};

// Refuses an unknown command, and a size that the command cannot have.
MUST_CHECK status stock_header_decode(const uint8_t bytes[STOCK_HEADER_BYTES], struct stock_header *header,
                                      struct error *error);

// Appends the reply to a HELLO. Before version 4 that request was empty, and its reply shorter.
void stock_hello_reply(bool to_empty_request, struct writer *writer);

struct stock_place {
    size_t device;
    struct location at;
};

// Only the members that the command has are set.
struct stock_request {
    struct stock_place place;       // a device, a buffer or a stretch of one
    struct stock_place destination; // of a COPY
    uint64_t size;
    uint8_t value;
    const struct flat_graph *graph; // valid until the next request; that of a COMPUTE may be empty
};

struct stock_decoder {
    size_t device_count;
    uint64_t tag;
    size_t device; // of the request in hand
    struct vocabulary vocabulary;
    struct flattener flattener;
};

// `random` goes into every buffer's id: a graph can name buffers on a client's other servers too, and those
// must not pass for ours. The decoder must not move.
void stock_decoder_init(struct stock_decoder *decoder, size_t device_count, uint64_t random);
void stock_decoder_free(struct stock_decoder *decoder);

// Every device in the result exists. Whether its buffers do, and are large enough, is for the session to
// check.
MUST_CHECK status stock_request_decode(struct stock_decoder *decoder, const struct stock_header *header,
                                       const uint8_t *body, struct stock_request *request,
                                       struct error *error);

// What the client takes for a buffer's two pointers. Both are made up.
uint64_t stock_buffer_id(const struct stock_decoder *decoder, size_t device, uint64_t handle);
uint64_t stock_buffer_base(size_t device, uint64_t handle);
