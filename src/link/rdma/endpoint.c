#include "link/rdma/endpoint.h"

#include "base/alloc.h"
#include "base/descriptor.h"
#include "link/key.h"
#include "link/rdma/apple.h"
#include "link/rdma/teardown.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_READ_DEPTH 16
#define HOP_LIMIT 64

// RC tries a packet 7 times, 4.096 µs * 2^17 apart, and so gives up after about four seconds. Soft-RoCE never
// gives up if it is allowed one more.
#define ACK_TIMEOUT_EXPONENT 17
#define RETRIES 6
#define RECEIVER_NOT_READY_TIMER 12 // 0.64 ms; with credits it never runs

static status create_queue(struct endpoint *self, size_t index, const struct ibv_device_attr *limits,
                           struct error *error) {
    const struct fabric_rules *rules = port_rules(&self->port);
    uint32_t depth = self->own.depth;
    struct ibv_qp_init_attr wishes = {
        .send_cq = self->completions,
        .recv_cq = self->completions,
        .cap = {.max_send_wr = depth, .max_recv_wr = depth, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = rules->is_reliable ? IBV_QPT_RC : IBV_QPT_UC,
    };
    self->queues[index] = verbs.create_qp(self->domain, &wishes);
    if (!self->queues[index]) {
        status result = verbs_failure("make a queue pair", errno, error);
        if (result == STATUS_NO_MEMORY) return result;
        return FAIL(error, result, "%s, of which it has %d; %s", error->text, limits->max_qp,
                    rules->shortage_advice);
    }
    self->own.numbers[index] = self->queues[index]->qp_num;
    self->own.depth = MIN(depth, MIN(wishes.cap.max_send_wr, wishes.cap.max_recv_wr));
    return STATUS_OK;
}

static status create_objects(struct endpoint *self, struct error *error) {
    TRY(port_open_device(&self->port, &self->context, error));
    struct ibv_device_attr limits = {0};
    int failure = verbs.query_device(self->context, &limits);
    if (failure) return verbs_failure("query the device", failure, error);
    self->own.count = self->plan.queue_count;
    self->own.depth = MIN(self->plan.depth, (uint32_t)limits.max_qp_wr);
    self->own.read_depth =
        (uint8_t)MIN(MIN(limits.max_qp_rd_atom, limits.max_qp_init_rd_atom), MAX_READ_DEPTH);
    random_fill(&self->own.first_packet, sizeof self->own.first_packet);
    self->own.first_packet &= QUEUE_NUMBER_MASK;
    self->domain = verbs.alloc_pd(self->context);
    if (!self->domain) return verbs_failure("make a protection domain", errno, error);
    if (verbs.create_comp_channel) self->events = verbs.create_comp_channel(self->context);
    if (self->events) descriptor_set_nonblocking(self->events->fd);
    int capacity = (int)(2 * self->own.count * self->own.depth);
    self->completions = verbs.create_cq(self->context, capacity, NULL, self->events, 0);
    if (!self->completions) return verbs_failure("make a completion queue", errno, error);
    for (size_t i = 0; i < self->own.count; i++) TRY(create_queue(self, i, &limits, error));
    return STATUS_OK;
}

status endpoint_open(const struct port *port, struct endpoint_plan plan, struct endpoint **endpoint,
                     struct error *error) {
    struct endpoint *self = alloc_zeroed(1, sizeof *self);
    self->port = *port;
    self->plan = plan;
    pthread_mutex_init(&self->lock, NULL);
    teardown_enrol(self);
    status result = endpoint_enter(self, error);
    if (result == STATUS_OK) {
        result = create_objects(self, error);
        endpoint_leave(self);
    }
    if (result == STATUS_OK) {
        *endpoint = self;
    } else {
        endpoint_close(self);
    }
    return result;
}

static status connect_queue(struct endpoint *self, size_t index, const struct fabric_port *peer,
                            const struct fabric_queues *queues, struct error *error) {
    const struct port *port = &self->port;
    uint8_t read_depth = MIN(self->own.read_depth, queues->read_depth);
    struct ibv_qp_attr settings = {
        .port_num = port->number,
        .qp_access_flags = self->plan.serves_reads ? IBV_ACCESS_REMOTE_READ : 0,
        .path_mtu = (enum ibv_mtu)MIN(port->public.mtu, peer->mtu),
        .dest_qp_num = queues->numbers[index],
        .rq_psn = queues->first_packet,
        .sq_psn = self->own.first_packet,
        .ah_attr = {.dlid = peer->lid,
                    .port_num = port->number,
                    .is_global = 1,
                    .grh = {.sgid_index = (uint8_t)port->gid_index, .hop_limit = HOP_LIMIT}},
        .max_dest_rd_atomic = read_depth,
        .max_rd_atomic = read_depth,
        .min_rnr_timer = RECEIVER_NOT_READY_TIMER,
        .timeout = ACK_TIMEOUT_EXPONENT,
        .retry_cnt = RETRIES,
        .rnr_retry = RETRIES,
    };
    memcpy(settings.ah_attr.grh.dgid.raw, peer->gid, GID_BYTES);
    static const struct {
        enum ibv_qp_state state;
        int mask;
        int reliable_mask;
        const char *action;
    } steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0, "set a queue pair up"},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, "address the other port"},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC, "start sending"},
    };
    const struct fabric_rules *rules = port_rules(port);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        settings.qp_state = steps[i].state;
        int mask = IBV_QP_STATE | steps[i].mask | (rules->is_reliable ? steps[i].reliable_mask : 0);
        int failure = verbs.modify_qp(self->queues[index], &settings, mask);
        if (failure) {
            return FAIL(error, STATUS_SYSTEM, "cannot %s (%s); %s", steps[i].action, strerror(failure),
                        rules->silence_advice);
        }
    }
    return STATUS_OK;
}

status endpoint_connect(struct endpoint *endpoint, const struct fabric_port *peer,
                        const struct fabric_queues *queues, struct error *error) {
    if (queues->count != endpoint->own.count)
        return FAIL(error, STATUS_INVALID, "the other end has %zu queue pairs", queues->count);
    for (size_t i = 0; i < queues->count; i++) TRY(connect_queue(endpoint, i, peer, queues, error));
    return STATUS_OK;
}

// The mapping is shared so that a fork of the program cannot move its pages from under the device.
status endpoint_map(struct endpoint *endpoint, size_t size, struct error *error) {
    size_t page_bytes = MAX((size_t)sysconf(_SC_PAGESIZE), APPLE_PAGE_BYTES);
    size = (size + page_bytes - 1) / page_bytes * page_bytes;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return FAIL(error, STATUS_NO_MEMORY, "cannot map memory: %s", strerror(errno));
    endpoint->memory = memory;
    endpoint->memory_bytes = size;
    int spare_access = port_rules(&endpoint->port)->spare_access;
    struct ibv_mr *region = verbs.reg_mr(endpoint->domain, memory, size, IBV_ACCESS_LOCAL_WRITE);
    if (!region && spare_access)
        region = verbs.reg_mr(endpoint->domain, memory, size, IBV_ACCESS_LOCAL_WRITE | spare_access);
    endpoint->regions[0] = region;
    return region ? STATUS_OK : verbs_failure("register memory", errno, error);
}

void endpoint_arm(struct endpoint *endpoint) {
    if (!endpoint->events) return;
    struct ibv_cq *queue = NULL;
    void *unused = NULL;
    if (endpoint->armed && verbs.get_cq_event(endpoint->events, &queue, &unused)) return;
    if (queue) verbs.ack_cq_events(queue, 1);
    endpoint->armed = !ibv_req_notify_cq(endpoint->completions, 0);
}

status endpoint_poll(struct endpoint *endpoint, struct ibv_wc *done, int capacity, int *count,
                     struct error *error) {
    int found = ibv_poll_cq(endpoint->completions, capacity, done);
    for (*count = 0; *count < found && done[*count].status == IBV_WC_SUCCESS;) ++*count;
    if (*count == found) return STATUS_OK;
    if (found < 0) return FAIL(error, STATUS_SYSTEM, "%s failed", endpoint->port.device);
    if (done[*count].status == IBV_WC_RETRY_EXC_ERR)
        return FAIL(error, STATUS_SYSTEM, "the RDMA link broke: nothing is acknowledged; check the cable");
    return FAIL(error, STATUS_SYSTEM, "the RDMA link broke (completion status %d)", (int)done[*count].status);
}

status endpoint_enter(struct endpoint *endpoint, struct error *error) {
    pthread_mutex_lock(&endpoint->lock);
    if (!endpoint->released) return STATUS_OK;
    endpoint_leave(endpoint);
    return FAIL(error, STATUS_CLOSED, "the connection closed");
}

void endpoint_leave(struct endpoint *endpoint) {
    pthread_mutex_unlock(&endpoint->lock);
}

// The order is Apple's. A queue pair is never moved to the error state first: its regions would not unmap.
void endpoint_release(struct endpoint *endpoint) {
    if (endpoint->released) return;
    endpoint->released = true;
    for (size_t i = 0; i < MAX_QUEUE_PAIRS; i++) {
        if (endpoint->queues[i]) verbs.destroy_qp(endpoint->queues[i]);
    }
    for (size_t i = 0; i < MAX_REGIONS; i++) {
        if (endpoint->regions[i]) verbs.dereg_mr(endpoint->regions[i]);
    }
    if (endpoint->memory) munmap(endpoint->memory, endpoint->memory_bytes);
    if (endpoint->completions) verbs.destroy_cq(endpoint->completions);
    if (endpoint->events) verbs.destroy_comp_channel(endpoint->events);
    if (endpoint->domain) verbs.dealloc_pd(endpoint->domain);
    if (endpoint->context) verbs.close_device(endpoint->context);
}

void endpoint_close(struct endpoint *endpoint) {
    if (!endpoint) return;
    pthread_mutex_lock(&endpoint->lock);
    endpoint_release(endpoint);
    endpoint_leave(endpoint);
    teardown_forget(endpoint);
    pthread_mutex_destroy(&endpoint->lock);
    free(endpoint);
}
