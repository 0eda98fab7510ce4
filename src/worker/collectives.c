#include "worker/collectives.h"

#include "base/clock.h"
#include "worker/peers.h"
#include "worker/session.h"

#include <string.h>

// A rank sends a whole segment before it receives one. No rank gets two steps ahead of another, so at this
// size the credits never run out, and a sum cannot deadlock.
#define SEGMENT_BYTES (PEER_WINDOW_BYTES / CREDIT_FRACTION)

// Sending the whole tensor to everyone takes one hop. Splitting it takes two, and fewer bytes; it pays once
// it saves a rank more bytes than a fast link carries during a hop.
#define HOP_BYTES (48 * KIB)

// Ranks reach a sum at nearly the same moment, and a sleep would cost more than the wait.
#define SUM_SPIN_NS (2 * MILLISECOND_NS)

static status check_wire_type(uint64_t wire_type, struct location at, uint64_t size, bool of_floats,
                              struct error *error) {
    bool whole_floats = size % sizeof(float) == 0 && at.offset % sizeof(float) == 0;
    if (wire_type < WIRE_TYPE_COUNT && (whole_floats || (wire_type == WIRE_EXACT && !of_floats)))
        return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "the wire type does not suit the data");
}

static status transfer_chunk(struct lane lane, const struct message *command, size_t offset, uint8_t *bytes,
                             size_t size, struct error *error) {
    bool packed = command->transfer.packed;
    if (command->type == MESSAGE_RECEIVE)
        return (packed ? lane_receive_packed : lane_receive)(lane, bytes, size, error);
    struct location at = {command->transfer.at.buffer, command->transfer.at.offset + offset};
    return packed ? lane_send_packed(lane, at, bytes, size, command->transfer.size, error)
                  : lane_send(lane, bytes, size, error);
}

status collective_transfer(struct device *device, const struct message *command, struct error *error) {
    TRY(check_wire_type(command->transfer.wire_type, command->transfer.at, command->transfer.size, false,
                        error));
    if (command->transfer.packed && command->transfer.wire_type != WIRE_EXACT) {
        return FAIL(error, STATUS_INVALID, "packed data cannot be narrowed");
    }
    struct lane lane = {.own_rank = session.first_rank + (unsigned)device->index,
                        .other_rank = (unsigned)command->transfer.rank,
                        .wire_type = (enum wire_type)command->transfer.wire_type};
    if (command->transfer.rank >= MAX_DEVICES || lane.other_rank == lane.own_rank) {
        return FAIL(error, STATUS_INVALID, "a transfer names an impossible rank");
    }
    struct region whole;
    TRY(device_region(device, command->transfer.at, command->transfer.size, &whole, error));
    bool sending = command->type == MESSAGE_SEND;
    for (size_t start = 0; start < whole.size; start += SEGMENT_BYTES) {
        struct region segment = region_part(whole, start, MIN(whole.size - start, SEGMENT_BYTES));
        uint8_t *bytes = region_map(segment, sending);
        for (size_t at = 0; at < segment.size; at += CHUNK_BYTES) {
            TRY(transfer_chunk(lane, command, start + at, bytes + at, MIN(segment.size - at, CHUNK_BYTES),
                               error));
        }
        if (!sending) region_commit(segment);
    }
    return STATUS_OK;
}

// One segment of a sum, as one rank sees it.
struct sum {
    struct lane lanes[MAX_DEVICES]; // in rank order; our own is a placeholder
    size_t count;
    size_t own;
    uint8_t *bytes;
    size_t size;
    size_t share_bytes; // each rank adds up one share of the segment; 0 if each adds up all of it
    float *total;       // three chunks of scratch
    float *term;
    uint8_t *narrowed;
};

// The chunk at `offset` within a rank's share; its size is 0 past the end.
static uint8_t *chunk_of(const struct sum *sum, size_t rank, size_t offset, size_t *size) {
    size_t end = sum->share_bytes ? MIN((rank + 1) * sum->share_bytes, sum->size) : sum->size;
    size_t start = MIN(rank * sum->share_bytes + offset, end);
    *size = MIN(end - start, CHUNK_BYTES);
    return sum->bytes + start;
}

// Our own values, rounded as the other ranks receive them.
static void as_received(const struct sum *sum, const void *values, size_t size, void *result) {
    enum wire_type wire_type = sum->lanes[0].wire_type;
    if (wire_type != WIRE_EXACT) narrow(wire_type, values, size, sum->narrowed);
    widen(wire_type, wire_type == WIRE_EXACT ? values : sum->narrowed, size, result);
}

static void accumulate(float *restrict total, const float *restrict term, size_t count) {
    for (size_t i = 0; i < count; i++) total[i] += term[i];
}

static status add_up_chunk(const struct sum *sum, uint8_t *chunk, size_t size, struct error *error) {
    for (size_t rank = 0; rank < sum->count; rank++) {
        float *values = rank ? sum->term : sum->total;
        if (rank == sum->own) {
            as_received(sum, chunk, size, values);
        } else {
            TRY(lane_receive(sum->lanes[rank], values, size, error));
        }
        if (rank) accumulate(sum->total, sum->term, size / sizeof(float));
    }
    if (!sum->share_bytes) {
        memcpy(chunk, sum->total, size);
        return STATUS_OK;
    }
    for (size_t step = 1; step < sum->count; step++) {
        TRY(lane_send(sum->lanes[(sum->own + step) % sum->count], sum->total, size, error));
    }
    as_received(sum, sum->total, size, chunk);
    return STATUS_OK;
}

// Each rank starts with its next neighbour, so that no link is everyone's first.
static status exchange_shares(const struct sum *sum, bool sending, struct error *error) {
    for (size_t offset = 0; offset < (sum->share_bytes ? sum->share_bytes : sum->size);
         offset += CHUNK_BYTES) {
        for (size_t step = 1; step < sum->count; step++) {
            size_t rank = (sum->own + step) % sum->count;
            size_t size = 0;
            uint8_t *chunk = chunk_of(sum, rank, offset, &size);
            if (!size) continue;
            TRY(sending ? lane_send(sum->lanes[rank], chunk, size, error)
                        : lane_receive(sum->lanes[rank], chunk, size, error));
        }
    }
    return STATUS_OK;
}

static status sum_segment(struct sum *sum, struct error *error) {
    size_t saved_bytes = sum->size * (sum->count - 1) * (sum->count - 2) / sum->count;
    sum->share_bytes = saved_bytes > HOP_BYTES ? GGML_PAD(sum->size / sum->count + 1, KIB) : 0;
    TRY(exchange_shares(sum, true, error));
    for (size_t offset = 0;; offset += CHUNK_BYTES) {
        size_t size = 0;
        uint8_t *chunk = chunk_of(sum, sum->own, offset, &size);
        if (!size) break;
        TRY(add_up_chunk(sum, chunk, size, error));
    }
    return sum->share_bytes ? exchange_shares(sum, false, error) : STATUS_OK;
}

status collective_sum(struct device *device, const struct message *command, struct writer *scratch,
                      struct error *error) {
    TRY(check_wire_type(command->sum.wire_type, command->sum.at, command->sum.size, true, error));
    unsigned own_rank = session.first_rank + (unsigned)device->index;
    uint64_t mask = command->sum.rank_mask;
    if (mask >> MAX_DEVICES || !(mask >> own_rank & 1) || mask == 1u << own_rank) {
        return FAIL(error, STATUS_INVALID, "a sum names impossible ranks");
    }
    struct sum sum = {0};
    for (unsigned rank = 0; rank < MAX_DEVICES; rank++) {
        if (rank == own_rank) sum.own = sum.count;
        if (mask >> rank & 1) {
            sum.lanes[sum.count++] =
                (struct lane){own_rank, rank, (enum wire_type)command->sum.wire_type, SUM_SPIN_NS};
        }
    }
    scratch->size = 0;
    sum.total = (float *)write_span(scratch, 3 * CHUNK_BYTES);
    sum.term = (float *)(scratch->data + CHUNK_BYTES);
    sum.narrowed = scratch->data + 2 * CHUNK_BYTES;
    struct region whole;
    TRY(device_region(device, command->sum.at, command->sum.size, &whole, error));
    for (size_t start = 0; start < whole.size; start += SEGMENT_BYTES) {
        struct region segment = region_part(whole, start, MIN(whole.size - start, SEGMENT_BYTES));
        sum.size = segment.size;
        sum.bytes = region_map(segment, command->sum.contributes);
        // A rank whose slice is empty computed nothing, whatever its memory holds.
        if (!command->sum.contributes) memset(sum.bytes, 0, sum.size);
        TRY(sum_segment(&sum, error));
        region_commit(segment);
    }
    return STATUS_OK;
}
