#include "link/rdma/ring.h"

#include "base/alloc.h"
#include "base/bytes.h"
#include "wire/limits.h"

#include <inttypes.h>
#include <string.h>

enum { NUMBER_AT = 0, LIMIT_AT = 6, SIZE_AT = 12, COUNT_BYTES = 6, SIZE_BYTES = 4 };

static uint8_t *receive_slot(const struct ring *ring, uint64_t number) {
    return ring->memory + number % ring->slot_count * ring->slot_bytes;
}

static uint8_t *send_slot(const struct ring *ring, uint64_t number) {
    return receive_slot(ring, number) + ring->slot_count * ring->slot_bytes;
}

static size_t slot_capacity(const struct ring *ring) {
    return ring->slot_bytes - RING_HEADER_BYTES;
}

static size_t next_payload_size(const struct ring *ring) {
    return MIN(load_fixed(receive_slot(ring, ring->consumed) + SIZE_AT, SIZE_BYTES), slot_capacity(ring));
}

status ring_start(struct ring *ring, struct error *error) {
    ring->send_limit = ring->slot_count;
    for (size_t i = 0; i < ring->slot_count; i++)
        TRY(ring->queue.receive(ring->queue.context, receive_slot(ring, i), ring->slot_bytes, error));
    return STATUS_OK;
}

static bool can_send(const struct ring *ring, uint64_t spared_credit) {
    return ring->sent + spared_credit < ring->send_limit && ring->sent - ring->completed < ring->slot_count;
}

// Data never takes the last credit. Otherwise both ends could be out of it, each unable to give the other
// any.
bool ring_can_write(const struct ring *ring) {
    return can_send(ring, 1);
}

bool ring_can_read(const struct ring *ring) {
    return ring->consumed < ring->received;
}

static status send_frame(struct ring *ring, const uint8_t *payload, size_t size, struct error *error) {
    uint8_t *frame = send_slot(ring, ring->sent);
    store_fixed(frame + NUMBER_AT, ring->sent, COUNT_BYTES);
    store_fixed(frame + LIMIT_AT, ring->consumed + ring->slot_count, COUNT_BYTES);
    store_fixed(frame + SIZE_AT, size, SIZE_BYTES);
    if (size) memcpy(frame + RING_HEADER_BYTES, payload, size);
    TRY(ring->queue.send(ring->queue.context, frame, RING_HEADER_BYTES + size, error));
    ring->sent++;
    ring->announced = ring->consumed;
    ring->credit_frames += !size;
    ring->payload_bytes += size;
    return STATUS_OK;
}

// Posts again the slots that have been read to their end. Credit travels alone only when much has piled up.
static status recycle(struct ring *ring, struct error *error) {
    while (ring->consumed < ring->received && ring->read_bytes >= next_payload_size(ring)) {
        ring->read_bytes = 0;
        uint8_t *slot = receive_slot(ring, ring->consumed++);
        TRY(ring->queue.receive(ring->queue.context, slot, ring->slot_bytes, error));
    }
    bool owes_credit = ring->consumed - ring->announced >= ring->slot_count / CREDIT_FRACTION;
    return owes_credit && can_send(ring, 0) ? send_frame(ring, NULL, 0, error) : STATUS_OK;
}

status ring_note_sent(struct ring *ring, struct error *error) {
    ring->completed++;
    return recycle(ring, error);
}

status ring_note_received(struct ring *ring, size_t size, struct error *error) {
    const uint8_t *frame = receive_slot(ring, ring->received);
    uint64_t number = load_fixed(frame + NUMBER_AT, COUNT_BYTES);
    uint64_t limit = load_fixed(frame + LIMIT_AT, COUNT_BYTES);
    if (size > ring->slot_bytes || size < RING_HEADER_BYTES + load_fixed(frame + SIZE_AT, SIZE_BYTES) ||
        limit < ring->send_limit || limit > ring->sent + ring->slot_count) {
        return FAIL(error, STATUS_INVALID, "RDMA frame %" PRIu64 " is malformed", ring->received);
    }
    if (number != ring->received) return ring_report_loss(ring, error);
    ring->received++;
    ring->send_limit = limit;
    return recycle(ring, error);
}

status ring_report_loss(const struct ring *ring, struct error *error) {
    return FAIL(error, STATUS_INVALID,
                "RDMA frame %" PRIu64 " was lost; check the cable, or set CARAVAN_TRANSPORT=tcp",
                ring->received);
}

status ring_read(struct ring *ring, void *bytes, size_t capacity, size_t *count, struct error *error) {
    for (*count = 0; *count < capacity && ring_can_read(ring);) {
        size_t size = MIN(capacity - *count, next_payload_size(ring) - ring->read_bytes);
        const uint8_t *payload = receive_slot(ring, ring->consumed) + RING_HEADER_BYTES;
        memcpy((uint8_t *)bytes + *count, payload + ring->read_bytes, size);
        ring->read_bytes += size;
        *count += size;
        TRY(recycle(ring, error));
    }
    return STATUS_OK;
}

status ring_write(struct ring *ring, const void *bytes, size_t size, size_t *count, struct error *error) {
    for (*count = 0; *count < size && ring_can_write(ring);) {
        size_t part = MIN(size - *count, slot_capacity(ring));
        TRY(send_frame(ring, (const uint8_t *)bytes + *count, part, error));
        *count += part;
    }
    return STATUS_OK;
}
