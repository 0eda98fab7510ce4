#include "link/rdma/rdma_link.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/watch.h"
#include "link/rdma/endpoint.h"
#include "link/rdma/ring.h"
#include "link/rdma/tally.h"

#include <inttypes.h>
#include <stdlib.h>

#define POLL_BATCH 32
#define FAREWELL_NS (200 * MILLISECOND_NS)

// A device without completion events is looked at after this share of the time for which it has been quiet.
#define NAP_FRACTION 32
#define SHORTEST_NAP_NS (20 * MICROSECOND_NS)
#define LONGEST_NAP_NS (20 * MILLISECOND_NS)

enum { WORK_SEND, WORK_RECEIVE };

struct rdma_link {
    struct link link;
    struct endpoint *endpoint;
    struct ring ring;
    struct tally tally; // it has no connection at first
    struct watch *watch;
    int connection_descriptor;
    int64_t alarm_ns;
    uint64_t frame_count; // in both directions, as of `active_ns`
    int64_t active_ns;
    status ending; // the first failure, which is permanent
    struct error cause;
};

static struct ibv_sge piece_of(const struct rdma_link *self, const uint8_t *bytes, size_t size) {
    return (struct ibv_sge){(uintptr_t)bytes, (uint32_t)size, self->endpoint->regions[0]->lkey};
}

static status post_send(void *context, const uint8_t *frame, size_t size, struct error *error) {
    struct rdma_link *self = context;
    struct ibv_sge piece = piece_of(self, frame, size);
    struct ibv_send_wr work = {.wr_id = WORK_SEND,
                               .sg_list = &piece,
                               .num_sge = 1,
                               .opcode = IBV_WR_SEND,
                               .send_flags = IBV_SEND_SIGNALED};
    struct ibv_send_wr *refused = NULL;
    int failure = ibv_post_send(self->endpoint->queues[0], &work, &refused);
    return failure ? verbs_failure("send over RDMA", failure, error) : STATUS_OK;
}

static status post_receive(void *context, uint8_t *slot, size_t capacity, struct error *error) {
    struct rdma_link *self = context;
    struct ibv_sge piece = piece_of(self, slot, capacity);
    struct ibv_recv_wr work = {.wr_id = WORK_RECEIVE, .sg_list = &piece, .num_sge = 1};
    struct ibv_recv_wr *refused = NULL;
    int failure = ibv_post_recv(self->endpoint->queues[0], &work, &refused);
    return failure ? verbs_failure("receive over RDMA", failure, error) : STATUS_OK;
}

static void note_outcome(struct rdma_link *self, status result, const struct error *error) {
    if (result == STATUS_OK || self->ending != STATUS_OK) return;
    self->ending = result;
    self->cause = *error;
}

static status take_completions(struct rdma_link *self, struct error *error) {
    for (int count = POLL_BATCH; count == POLL_BATCH;) {
        struct ibv_wc done[POLL_BATCH];
        status polled = endpoint_poll(self->endpoint, done, POLL_BATCH, &count, error);
        for (int i = 0; i < count; i++) {
            TRY(done[i].wr_id == WORK_SEND ? ring_note_sent(&self->ring, error)
                                           : ring_note_received(&self->ring, done[i].byte_len, error));
        }
        TRY(polled);
    }
    return STATUS_OK;
}

static void collect(struct rdma_link *self) {
    struct error error;
    if (self->ending != STATUS_OK) return;
    status result = take_completions(self, &error);
    // Sends fail as a matter of course once the other end has gone.
    note_outcome(self, result == STATUS_SYSTEM && self->tally.peer_gone ? STATUS_CLOSED : result, &error);
}

static int64_t next_alarm_ns(struct rdma_link *self, int64_t now_ns) {
    uint64_t frame_count = self->ring.sent + self->ring.received;
    if (frame_count != self->frame_count) self->active_ns = now_ns;
    self->frame_count = frame_count;
    int64_t nap_ns = MIN(MAX((now_ns - self->active_ns) / NAP_FRACTION, SHORTEST_NAP_NS), LONGEST_NAP_NS);
    int64_t alarm_ns = self->endpoint->armed ? NEVER_NS : now_ns + nap_ns;
    if (!self->tally.connection) return alarm_ns;
    tally_note_sent(&self->tally, self->ring.sent, now_ns);
    return MIN(alarm_ns, tally_due_ns(&self->tally));
}

// Another thread may be asleep on the link, with an alarm that knows nothing of what was just sent.
static status finish_call(struct rdma_link *self, bool reports_failure, struct error *error) {
    if (self->ring.sent + self->ring.received != self->frame_count) {
        int64_t alarm_ns = next_alarm_ns(self, clock_now_ns());
        if (alarm_ns < self->alarm_ns) watch_prepare(self->watch, self->alarm_ns = alarm_ns);
    }
    endpoint_leave(self->endpoint);
    if (!reports_failure || self->ending == STATUS_OK) return STATUS_OK;
    *error = self->cause;
    return self->ending;
}

// What arrived in sequence is delivered before any failure.
static status rdma_read(struct link *link, void *bytes, size_t capacity, size_t *count, struct error *error) {
    struct rdma_link *self = (struct rdma_link *)link;
    *count = 0;
    TRY(endpoint_enter(self->endpoint, error));
    if (!ring_can_read(&self->ring)) collect(self);
    note_outcome(self, ring_read(&self->ring, bytes, capacity, count, error), error);
    return finish_call(self, !*count, error);
}

static status rdma_write(struct link *link, const void *bytes, size_t size, size_t *count,
                         struct error *error) {
    struct rdma_link *self = (struct rdma_link *)link;
    *count = 0;
    TRY(endpoint_enter(self->endpoint, error));
    collect(self);
    if (self->ending == STATUS_OK)
        note_outcome(self, ring_write(&self->ring, bytes, size, count, error), error);
    return finish_call(self, true, error);
}

static void keep_tally(struct rdma_link *self, int64_t now_ns) {
    bool was_gone = self->tally.peer_gone;
    tally_exchange(&self->tally, self->ring.sent, now_ns);
    if (self->tally.peer_gone && !was_gone) watch_remove(self->watch, self->connection_descriptor);
    collect(self);
    struct error error;
    enum tally_verdict verdict = tally_judge(&self->tally, self->ring.received, now_ns);
    if (verdict == TALLY_FRAME_LOST) note_outcome(self, ring_report_loss(&self->ring, &error), &error);
    if (verdict == TALLY_ENDED)
        note_outcome(self, FAIL(&error, STATUS_CLOSED, "the connection closed"), &error);
}

static bool rdma_arm(struct link *link, short events, struct pollfd *watch) {
    struct rdma_link *self = (struct rdma_link *)link;
    struct error ignored;
    *watch = (struct pollfd){.fd = -1};
    if (endpoint_enter(self->endpoint, &ignored) != STATUS_OK) return true;
    int64_t now_ns = clock_now_ns();
    endpoint_arm(self->endpoint);
    if (self->tally.connection) {
        keep_tally(self, now_ns);
    } else {
        collect(self);
    }
    self->alarm_ns = next_alarm_ns(self, now_ns);
    *watch = (struct pollfd){.fd = watch_prepare(self->watch, self->alarm_ns), .events = POLLIN};
    endpoint_leave(self->endpoint);
    return self->ending != STATUS_OK || (events & POLLIN && ring_can_read(&self->ring)) ||
           (events & POLLOUT && ring_can_write(&self->ring));
}

// Unlike a socket, a queue pair drops what it has not yet sent when it is closed.
static void rdma_linger(struct link *link) {
    struct rdma_link *self = (struct rdma_link *)link;
    const struct ring *ring = &self->ring;
    int64_t deadline_ns = clock_now_ns() + FAREWELL_NS;
    struct pollfd watch;
    while (!rdma_arm(&self->link, 0, &watch) && ring->completed < ring->sent && clock_now_ns() < deadline_ns)
        descriptor_wait(watch.fd, watch.events, deadline_ns);
    tally_tell(&self->tally, ring->completed);
}

static void take_leave(struct rdma_link *self) {
    const struct ring *ring = &self->ring;
    rdma_linger(&self->link);
    LOG_DEBUG("an RDMA link sent %" PRIu64 " bytes in %" PRIu64 " frames, %" PRIu64
              " of them only for credit",
              ring->payload_bytes, ring->sent, ring->credit_frames);
}

static void rdma_close(struct link *link) {
    struct rdma_link *self = (struct rdma_link *)link;
    if (self->tally.connection) take_leave(self);
    watch_close(self->watch);
    endpoint_close(self->endpoint);
    link_close(self->tally.connection);
    free(self);
}

static status assemble(struct rdma_link *self, const struct port *port, struct error *error) {
    TRY(watch_open(&self->watch, error));
    struct endpoint_plan plan = {.queue_count = 1, .depth = port_rules(port)->slot_count};
    TRY(endpoint_open(port, plan, &self->endpoint, error));
    return self->endpoint->events ? watch_add(self->watch, self->endpoint->events->fd, error) : STATUS_OK;
}

status rdma_link_open(const struct port *port, struct fabric_queues *own, struct link **link,
                      struct error *error) {
    static const struct link_methods methods = {rdma_read, rdma_write, rdma_arm, rdma_close, rdma_linger};
    struct rdma_link *self = alloc_zeroed(1, sizeof *self);
    self->link = (struct link){.methods = &methods, .name = "rdma"};
    self->alarm_ns = NEVER_NS;
    self->active_ns = clock_now_ns();
    status result = assemble(self, port, error);
    if (result == STATUS_OK) {
        *own = self->endpoint->own;
        *link = &self->link;
    } else {
        rdma_close(&self->link);
    }
    return result;
}

static status start_ring(struct rdma_link *self, const struct fabric_port *peer,
                         const struct fabric_queues *queues, struct error *error) {
    struct endpoint *endpoint = self->endpoint;
    size_t slot_bytes = port_rules(&endpoint->port)->slot_bytes;
    size_t slot_count = MIN(endpoint->own.depth, queues->depth);
    if (slot_count < RING_MIN_SLOTS)
        return FAIL(error, STATUS_UNSUPPORTED, "a queue of %zu work requests is too short", slot_count);
    TRY(endpoint_map(endpoint, 2 * slot_count * slot_bytes, error));
    TRY(endpoint_connect(endpoint, peer, queues, error));
    self->ring = (struct ring){.queue = {post_send, post_receive, self},
                               .memory = endpoint->memory,
                               .slot_bytes = slot_bytes,
                               .slot_count = slot_count};
    return ring_start(&self->ring, error);
}

status rdma_link_connect(struct link *link, const struct fabric_port *peer,
                         const struct fabric_queues *queues, struct error *error) {
    struct rdma_link *self = (struct rdma_link *)link;
    TRY(endpoint_enter(self->endpoint, error));
    status result = start_ring(self, peer, queues, error);
    endpoint_leave(self->endpoint);
    return result;
}

void rdma_link_adopt(struct link *link, struct link *connection) {
    struct rdma_link *self = (struct rdma_link *)link;
    self->tally = tally_start(connection, port_rules(&self->endpoint->port)->patience_ns);
    struct pollfd watch;
    connection->methods->arm(connection, POLLIN, &watch);
    self->connection_descriptor = watch.fd;
    struct error error;
    note_outcome(self, watch_add(self->watch, watch.fd, &error), &error);
}
