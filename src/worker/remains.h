// What is left of a released buffer for the keeper to store. It lies in RAM that counts as free: the system
// takes it back when anything else wants it, and it then reads as zeros. Calls need the device's lock.
#pragma once

#include "worker/device.h"

struct remains {
    uint8_t *pages;
    size_t size;
    struct engine *engine; // which may have laid weights out in them; or NULL
    size_t saved_bytes;    // since they were last given up
};

// For a buffer that is about to be released. It takes over the buffer's RAM, if it has any. False on failure.
bool remains_open(struct device *device, uint64_t buffer, struct remains *remains);

// Copies rows from the GPU, where they lie there.
void remains_save(struct device *device, uint64_t buffer, struct remains *remains, struct extent rows);

// Lets the system have the pages. Call it after the last save.
void remains_give_up(struct remains *remains);

void remains_read(const struct remains *remains, struct extent rows, uint8_t *bytes);
void remains_close(const struct remains *remains);
