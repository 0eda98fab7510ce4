// Both ends' copies of a stream's shadows (packing.h): the last write to each of a few places. The sender
// chooses which to use.
#pragma once

#include "wire/message.h"
#include "wire/packing.h"

#include <ggml.h>

// Starts zeroed.
struct shadows {
    struct shadow {
        struct location at;
        struct writer bytes;
        uint64_t last_used;
    } entries[SHADOW_COUNT];
    uint64_t uses;
    struct writer unshadowed;
};

// Whether data of this type and size may pack well.
bool shadows_suit(enum ggml_type type, size_t size);

// Packs one chunk of a write of `total_size` against the last chunk written to the same place, and takes it
// as that place's new shadow. Returns the shadow's number.
uint64_t shadows_pack(struct shadows *shadows, struct location at, const uint8_t *bytes, size_t size,
                      size_t total_size, struct writer *packed);

// `*bytes` is valid until the next call.
MUST_CHECK status shadows_unpack(struct shadows *shadows, uint64_t number, const struct message *packed,
                                 uint64_t size, const uint8_t **bytes, struct error *error);

void shadows_clear(struct shadows *shadows);
