// A byte stream over a queue pair's sends and receives. It does no I/O of its own.
//
// Each direction has a circle of equal slots, and a frame fills at most one. A frame is sent only into a
// receive that the other end is known to have posted, and frames are numbered, so neither the fabric's
// flow control nor its acknowledgements are needed.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The frame's number (6 bytes), how many receives its sender has posted so far (6), its payload's size (4).
#define RING_HEADER_BYTES 16
#define RING_MIN_SLOTS 8

// A posted slot is on loan until the ring is told that it has completed. Each kind completes in order.
struct ring_queue {
    status (*send)(void *context, const uint8_t *frame, size_t size, struct error *error);
    status (*receive)(void *context, uint8_t *slot, size_t capacity, struct error *error);
    void *context;
};

// Set the first four fields, the same sizes on both ends, and zero the rest. All counts run from the start.
struct ring {
    struct ring_queue queue;
    uint8_t *memory; // 2 * slot_count slots
    size_t slot_bytes;
    size_t slot_count;

    uint64_t sent;
    uint64_t completed;
    uint64_t send_limit; // the other end's posted receives
    uint64_t received;
    uint64_t consumed; // and posted again
    uint64_t announced;
    size_t read_bytes; // of the first frame that is not consumed

    uint64_t credit_frames; // those sent with no payload
    uint64_t payload_bytes;
};

// Posts every receive. Neither end may write until both have started.
MUST_CHECK status ring_start(struct ring *ring, struct error *error);

// Completions. A frame that is out of sequence or malformed is STATUS_INVALID.
MUST_CHECK status ring_note_sent(struct ring *ring, struct error *error);
MUST_CHECK status ring_note_received(struct ring *ring, size_t size, struct error *error);

// As a link's. `count` holds also on failure.
MUST_CHECK status ring_read(struct ring *ring, void *bytes, size_t capacity, size_t *count,
                            struct error *error);
MUST_CHECK status ring_write(struct ring *ring, const void *bytes, size_t size, size_t *count,
                             struct error *error);

bool ring_can_read(const struct ring *ring);
bool ring_can_write(const struct ring *ring);

// The failure for a next frame that will never come.
MUST_CHECK status ring_report_loss(const struct ring *ring, struct error *error);
