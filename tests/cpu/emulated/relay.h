// Lends this machine's ggml to a test that runs on an emulated processor. The lender first sends a
// struct lent_type for every type. Then it answers each struct relay_request, and the blocks that follow it,
// with their values as floats. Both ends are 64-bit and little-endian.
#pragma once

#include "check.h"

#include <ggml.h>

#include <sys/socket.h>

#define RELAY_DESCRIPTOR 9 // in the test

struct lent_type {
    char name[32];
    int64_t block_size;
    size_t block_bytes;
    bool is_quantized;
    bool holds_numbers;
};

struct relay_request {
    int64_t type;
    int64_t count;
};

static inline void relay_send(int descriptor, const void *bytes, size_t size) {
    CHECK(send(descriptor, bytes, size, 0) == (ssize_t)size);
}

// False if the other end has gone.
static inline bool relay_receive(int descriptor, void *bytes, size_t size) {
    return recv(descriptor, bytes, size, MSG_WAITALL) == (ssize_t)size;
}
