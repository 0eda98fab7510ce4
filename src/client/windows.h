// Weights that a worker pulls over a trusted fabric. Each window is exposed from just before its PULL is sent
// until that is answered. For one device's sending thread.
#pragma once

#include "client/cluster.h"
#include "link/rdma/lanes.h"

// The next window is registered while the worker reads the last.
#define OPEN_WINDOWS 3

struct open_window {
    struct window window;
    void *mapping; // of the model file; or NULL
    size_t mapping_bytes;
    uint8_t *gathered; // rows that lie apart in the file; or NULL
    uint64_t ticket;
    uint8_t reply[NUMBERS_REPLY_BYTES];
};

struct windows {
    struct remote_device *device;
    struct lanes *lanes; // NULL if weights must be sent
    struct open_window open[OPEN_WINDOWS];
    size_t opened_count;
    size_t closed_count;
};

void windows_begin(struct windows *windows, struct remote_device *device);

// Has the worker pull a piece from `bytes`, or from the origin's file if that is NULL. `pulled` is false if
// the piece must be sent after all.
MUST_CHECK status windows_offer(struct windows *windows, const struct piece *piece,
                                const struct origin *origin, const uint8_t *bytes, bool *pulled,
                                struct error *error);

// Waits until everything has been pulled.
void windows_end(struct windows *windows);
