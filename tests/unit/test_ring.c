// Two rings on a simulated fabric that completes work at random moments, and refuses what Apple's refuses.
#include "base/alloc.h"
#include "base/bytes.h"
#include "check.h"
#include "link/rdma/ring.h"

#include <string.h>

#define MAX_SLOTS 256

struct end {
    struct ring ring;
    struct end *other;
    struct {
        const uint8_t *bytes;
        size_t size;
    } sends[MAX_SLOTS];
    uint8_t *receives[MAX_SLOTS];
    size_t arrived_sizes[MAX_SLOTS];
    uint64_t posted_sends, carried_sends, posted_receives, filled_receives;
    size_t written_bytes, read_bytes;
};

static struct error error;
static struct end ends[2];

static status post_send(void *context, const uint8_t *frame, size_t size, struct error *unused) {
    (void)unused;
    struct end *end = context;
    CHECK(size <= end->ring.slot_bytes && end->posted_sends - end->ring.completed < end->ring.slot_count);
    CHECK_THAT(end->posted_sends < end->other->posted_receives, "a send has no receive waiting for it");
    end->sends[end->posted_sends % MAX_SLOTS].bytes = frame;
    end->sends[end->posted_sends++ % MAX_SLOTS].size = size;
    return STATUS_OK;
}

static status post_receive(void *context, uint8_t *slot, size_t capacity, struct error *unused) {
    (void)unused;
    struct end *end = context;
    CHECK(capacity == end->ring.slot_bytes &&
          end->posted_receives - end->ring.received < end->ring.slot_count);
    end->receives[end->posted_receives++ % MAX_SLOTS] = slot;
    return STATUS_OK;
}

static void start(size_t slot_count, size_t slot_bytes) {
    for (int i = 0; i < 2; i++) {
        free(ends[i].ring.memory);
        ends[i] = (struct end){.other = &ends[!i],
                               .ring = {.queue = {post_send, post_receive, &ends[i]},
                                        .memory = alloc_zeroed(2 * slot_count, slot_bytes),
                                        .slot_bytes = slot_bytes,
                                        .slot_count = slot_count}};
        CHECK_OK(ring_start(&ends[i].ring, &error));
    }
}

// A slot is read only now, so one that was reused while on loan shows. Returns where the frame landed.
static uint8_t *carry(struct end *from) {
    if (from->carried_sends == from->posted_sends) return NULL;
    size_t source = from->carried_sends++ % MAX_SLOTS;
    size_t target = from->other->filled_receives++ % MAX_SLOTS;
    from->other->arrived_sizes[target] = from->sends[source].size;
    return memcpy(from->other->receives[target], from->sends[source].bytes, from->sends[source].size);
}

static bool complete_send(struct end *end) {
    if (end->ring.completed == end->carried_sends) return false;
    CHECK_OK(ring_note_sent(&end->ring, &error));
    return true;
}

static status note_arrival(struct end *end) {
    return ring_note_received(&end->ring, end->arrived_sizes[end->ring.received % MAX_SLOTS], &error);
}

static bool complete_receive(struct end *end) {
    if (end->ring.received == end->filled_receives) return false;
    CHECK_OK(note_arrival(end));
    return true;
}

static uint8_t byte_at(size_t position) {
    return (uint8_t)(position * 131 + (position >> 8));
}

static bool write_some(struct end *end, size_t size) {
    static uint8_t bytes[MIB];
    for (size_t i = 0; i < size; i++) bytes[i] = byte_at(end->written_bytes + i);
    size_t count = 0;
    bool was_able = ring_can_write(&end->ring);
    CHECK_OK(ring_write(&end->ring, bytes, size, &count, &error));
    CHECK((count > 0) == (was_able && size));
    end->written_bytes += count;
    return count;
}

static bool read_some(struct end *end, size_t capacity) {
    static uint8_t bytes[MIB];
    size_t count = 0;
    bool was_able = ring_can_read(&end->ring);
    CHECK_OK(ring_read(&end->ring, bytes, capacity, &count, &error));
    CHECK((count > 0) == was_able);
    for (size_t i = 0; i < count; i++) CHECK(bytes[i] == byte_at(end->read_bytes++));
    return count;
}

// Ends once nothing moves, so endless trading of credit fails it too.
static void settle(void) {
    for (int moved = 1, turns = 0; moved; turns++) {
        CHECK(turns < 10000);
        moved = 0;
        for (struct end *end = ends; end < ends + 2; end++)
            moved += !!carry(end) + complete_send(end) + complete_receive(end) + read_some(end, MIB);
    }
}

// Each seed favours other events, so that either end can fall far behind.
static void test_any_schedule(uint64_t seed) {
    start((size_t)random_between(&seed, RING_MIN_SLOTS, 21), RING_HEADER_BYTES + 24);
    int64_t odds[10];
    for (size_t i = 0; i < COUNT_OF(odds); i++) odds[i] = (int64_t)1 << random_between(&seed, 0, 4);
    for (int step = 0; step < 10000; step++) {
        int64_t event = random_between(&seed, 0, COUNT_OF(odds) - 1);
        if (random_between(&seed, 1, odds[event]) != 1) continue;
        struct end *end = &ends[event % 2];
        size_t size = (size_t)random_between(&seed, 1, 100);
        if (event / 2 == 0) write_some(end, size);
        if (event / 2 == 1) read_some(end, size);
        if (event / 2 == 2) carry(end);
        if (event / 2 == 3) complete_send(end);
        if (event / 2 == 4) complete_receive(end);
    }
    settle();
    for (struct end *end = ends; end < ends + 2; end++)
        CHECK(end->written_bytes && end->other->read_bytes == end->written_bytes &&
              ring_can_write(&end->ring));
}

// The figures in docs/rdma.md.
static void test_costs(size_t slot_count, size_t slot_bytes, uint64_t frames_for_chunk) {
    start(slot_count, slot_bytes);
    for (int trip = 0; trip < 1000; trip++) {
        CHECK(write_some(&ends[trip % 2], 100));
        settle();
    }
    CHECK(ends[0].posted_sends == 500 && ends[1].posted_sends == 500);
    CHECK(ends[0].sends[0].size == RING_HEADER_BYTES + 100);
    start(slot_count, slot_bytes);
    write_some(&ends[0], 256 * KIB);
    CHECK(ends[0].written_bytes == 256 * KIB && ends[0].posted_sends == frames_for_chunk);
    settle();
    CHECK(ends[1].posted_sends == 1 && ends[1].ring.credit_frames == 1);
}

static void test_a_gap_delivers_nothing_after_it(void) {
    start(8, 64);
    for (int i = 0; i < 3; i++) write_some(&ends[0], 10);
    carry(&ends[0]);
    ends[0].carried_sends++;
    carry(&ends[0]);
    CHECK(complete_receive(&ends[1]));
    CHECK(note_arrival(&ends[1]) == STATUS_INVALID && strstr(error.text, "frame 1 was lost"));
    read_some(&ends[1], MIB);
    CHECK(ends[1].read_bytes == 10);
}

static void test_malformed_frames(void) {
    static const struct {
        size_t at, width;
        uint64_t value;
    } damages[] = {{6, 6, 7}, {6, 6, 9}, {12, 4, 11}, {12, 4, UINT32_MAX}};
    for (size_t i = 0; i < COUNT_OF(damages); i++) {
        start(8, 64);
        write_some(&ends[0], 10);
        store_fixed(carry(&ends[0]) + damages[i].at, damages[i].value, damages[i].width);
        CHECK(note_arrival(&ends[1]) == STATUS_INVALID && strstr(error.text, "malformed"));
        CHECK(!ring_can_read(&ends[1].ring));
    }
}

int main(void) {
    for (uint64_t seed = 0; seed < 1000; seed++) test_any_schedule(seed);
    test_costs(64, 16 * KIB, 17);
    test_costs(256, 4 * KIB, 65);
    test_a_gap_delivers_nothing_after_it();
    test_malformed_frames();
    return 0;
}
