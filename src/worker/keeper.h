// Copies weights from a device into the store, in the background and at low priority. It queues no data, only
// places, so a slow disk never holds a load up: the keeper just goes on while the model is in use.
//
// Calls need the device's lock, which the keeper's thread takes while it copies a piece out.
#pragma once

#include "store/store.h"
#include "worker/device.h"

// Set `device` and zero the rest.
struct keeper {
    struct device *device;
    struct chore *first;
    struct chore *last;
    size_t queued_count;
    bool running;
    bool given_up;
    struct store store;
};

void keeper_add(struct keeper *keeper, const struct piece *piece, const char *label);

// Before a buffer is released: what is left to store of it is set aside (remains.h).
void keeper_release(struct keeper *keeper, uint64_t buffer);

// At the session's end, with the hub's lock and no other. If pieces are left, it releases every buffer, tells
// the supervisor that their memory is free, and waits for the pieces to be stored.
void keepers_finish(void);
