#include "link/rdma/lanes.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "link/rdma/endpoint.h"
#include "wire/limits.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define READS_PER_LANE 4
#define READ_BYTES CHUNK_BYTES
#define SMALLEST_TARGET_BYTES (16 * KIB)

struct lanes {
    struct endpoint *endpoint;
    atomic_size_t references;
    size_t next_lane;
};

status lanes_open(const struct port *port, bool exposes, struct fabric_queues *own, struct lanes **lanes,
                  struct error *error) {
    if (!verbs.reg_mr_iova || !verbs.create_comp_channel)
        return FAIL(error, STATUS_UNSUPPORTED, "the verbs library is too old; update rdma-core");
    struct endpoint *endpoint = NULL;
    TRY(endpoint_open(port, (struct endpoint_plan){MAX_QUEUE_PAIRS, READS_PER_LANE, exposes}, &endpoint,
                      error));
    if (!endpoint->events || !endpoint->own.read_depth) {
        endpoint_close(endpoint);
        return FAIL(error, STATUS_UNSUPPORTED, "%s has no READs or no completion events", port->device);
    }
    *own = endpoint->own;
    *lanes = alloc_zeroed(1, sizeof **lanes);
    (*lanes)->endpoint = endpoint;
    (*lanes)->references = 1;
    return STATUS_OK;
}

status lanes_connect(struct lanes *lanes, const struct fabric_port *peer, const struct fabric_queues *queues,
                     struct error *error) {
    TRY(endpoint_enter(lanes->endpoint, error));
    status result = endpoint_connect(lanes->endpoint, peer, queues, error);
    endpoint_leave(lanes->endpoint);
    return result;
}

struct lanes *lanes_retain(struct lanes *lanes) {
    if (lanes) lanes->references++;
    return lanes;
}

void lanes_release(struct lanes *lanes) {
    if (!lanes || --lanes->references) return;
    endpoint_close(lanes->endpoint);
    free(lanes);
}

void lanes_close(struct lanes *lanes) {
    struct error ignored;
    if (lanes && endpoint_enter(lanes->endpoint, &ignored) == STATUS_OK) {
        endpoint_release(lanes->endpoint);
        endpoint_leave(lanes->endpoint);
    }
    lanes_release(lanes);
}

// The other end addresses a window by its offset within its first page, which a region must preserve.
static status add_window(struct endpoint *endpoint, const void *bytes, size_t size, struct window *window,
                         struct error *error) {
    size_t place = 0;
    while (place < MAX_REGIONS && endpoint->regions[place]) place++;
    if (place == MAX_REGIONS) return FAIL(error, STATUS_TOO_LARGE, "too many windows are exposed");
    uint64_t start = (uintptr_t)bytes % (size_t)sysconf(_SC_PAGESIZE);
    struct ibv_mr *region =
        verbs.reg_mr_iova(endpoint->domain, (void *)bytes, size, start, IBV_ACCESS_REMOTE_READ);
    if (!region) return verbs_failure("register a window", errno, error);
    endpoint->regions[place] = region;
    *window = (struct window){start << 32 | region->rkey, place};
    return STATUS_OK;
}

status lanes_expose(struct lanes *lanes, const void *bytes, size_t size, struct window *window,
                    struct error *error) {
    TRY(endpoint_enter(lanes->endpoint, error));
    status result = add_window(lanes->endpoint, bytes, size, window, error);
    endpoint_leave(lanes->endpoint);
    return result;
}

static void remove_region(struct endpoint *endpoint, size_t place) {
    verbs.dereg_mr(endpoint->regions[place]);
    endpoint->regions[place] = NULL;
}

void lanes_withdraw(struct lanes *lanes, struct window window) {
    struct error ignored;
    if (endpoint_enter(lanes->endpoint, &ignored) != STATUS_OK) return;
    remove_region(lanes->endpoint, window.place);
    endpoint_leave(lanes->endpoint);
}

static status await_reads(struct endpoint *endpoint, size_t count, struct error *error) {
    int64_t deadline_ns = clock_now_ns() + port_rules(&endpoint->port)->patience_ns;
    for (int found = 0; count; count -= (size_t)found) {
        struct ibv_wc done[MAX_QUEUE_PAIRS * READS_PER_LANE];
        endpoint_arm(endpoint);
        TRY(endpoint_poll(endpoint, done, COUNT_OF(done), &found, error));
        if (!found && !descriptor_wait(endpoint->events->fd, POLLIN, deadline_ns))
            return FAIL(error, STATUS_TIMEOUT, "a one-sided READ did not finish in time");
    }
    return STATUS_OK;
}

// Fills the first region, which has room for no more READs than the lanes take at once.
static status read_region(struct lanes *self, uint64_t handle, size_t offset, struct error *error) {
    struct endpoint *endpoint = self->endpoint;
    const struct ibv_mr *target = endpoint->regions[0];
    size_t count = 0;
    for (size_t at = 0; at < target->length; at += READ_BYTES, count++) {
        struct ibv_sge piece = {(uintptr_t)target->addr + at, (uint32_t)MIN(target->length - at, READ_BYTES),
                                target->lkey};
        struct ibv_send_wr work = {.sg_list = &piece,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_RDMA_READ,
                                   .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma = {(handle >> 32) + offset + at, (uint32_t)handle}};
        struct ibv_send_wr *refused = NULL;
        int failure = ibv_post_send(endpoint->queues[self->next_lane++ % MAX_QUEUE_PAIRS], &work, &refused);
        if (failure) return verbs_failure("start a one-sided READ", failure, error);
    }
    LOG_DEBUG("pulling %zu bytes with %zu READs", target->length, count);
    return await_reads(endpoint, count, error);
}

// Where little memory may be locked, the target is registered in smaller parts.
static status pull(struct lanes *self, uint64_t handle, uint8_t *bytes, size_t size, struct error *error) {
    struct endpoint *endpoint = self->endpoint;
    size_t limit = MAX_QUEUE_PAIRS * READ_BYTES * endpoint->own.depth;
    for (size_t done = 0; done < size;) {
        size_t part = MIN(size - done, limit);
        endpoint->regions[0] = verbs.reg_mr(endpoint->domain, bytes + done, part, IBV_ACCESS_LOCAL_WRITE);
        if (endpoint->regions[0]) {
            TRY(read_region(self, handle, done, error));
            remove_region(endpoint, 0);
            done += part;
        } else if (part > SMALLEST_TARGET_BYTES) {
            limit = part / 2;
        } else {
            return verbs_failure("register memory for weights", errno, error);
        }
    }
    return STATUS_OK;
}

status lanes_pull(struct lanes *lanes, uint64_t handle, void *bytes, size_t size, struct error *error) {
    TRY(endpoint_enter(lanes->endpoint, error));
    status result = pull(lanes, handle, bytes, size, error);
    if (result != STATUS_OK) endpoint_release(lanes->endpoint); // READs may still be writing
    endpoint_leave(lanes->endpoint);
    return result;
}
