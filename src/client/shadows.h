// The client's copies of a device's shadows (wire/packing.h): the last write to each of a few places.
#pragma once

#include "wire/message.h"
#include "wire/packing.h"

// Starts zeroed.
struct shadows {
    struct shadow {
        struct location at;
        struct writer bytes;
        uint64_t last_used;
    } entries[SHADOW_COUNT];
    uint64_t uses;
};

// Packs `bytes` against the last write to the same place, and takes them as that place's new shadow.
// Returns the shadow's number.
uint64_t shadows_pack(struct shadows *shadows, struct location at, const uint8_t *bytes, size_t size,
                      struct writer *packed);

void shadows_clear(struct shadows *shadows);
