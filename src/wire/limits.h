// The protocol's version and limits. docs/protocol.md explains them.
#pragma once

#include "base/alloc.h"

#define PROTOCOL_VERSION 1
#define DEFAULT_PORT 50052

#define MAX_DEVICES 16 // ggml's scheduler takes no more
#define MAX_BUFFERS 65536
#define MAX_BUFFER_BYTES ((uint64_t)1 << 40)
#define MAX_MESSAGE_BYTES (64 * MIB)
#define MAX_GRAPH_TENSORS ((size_t)1 << 18)
#define MAX_KEPT_GRAPHS 2048
#define MAX_KEPT_TENSORS ((size_t)1 << 20)
#define MAX_ANNOUNCED_ADDRESSES 16

// How long one worker tries to reach another.
#define PEER_DIAL_SECONDS 2

// How much longer setting a link up may take when both ends have RDMA ports to try.
#define UPGRADE_SECONDS 5

// Tensor data travels in pieces of at most this size, which stay in a core's cache from copy to cipher.
#define CHUNK_BYTES (256 * KIB)

// Bytes in flight: from a client to one device, and from one device to another.
#define COMMAND_WINDOW_BYTES (16 * MIB)
#define PEER_WINDOW_BYTES (8 * MIB)

// A receiver returns credit once it has consumed this share of a window.
#define CREDIT_FRACTION 4
