// A verbs library that makes Soft-RoCE's devices look like Apple's Thunderbolt ports, and ends any program
// that breaks a rule of those. Name it in CARAVAN_VERBS_LIBRARY.
//
//   APPLE_RULES_LEDGER=FILE   appends '+' for each device that is opened and '-' for each that is closed
//   APPLE_RULES_LOSE=N        the process's Nth send never arrives
//   APPLE_RULES_NO_EVENTS=1   there are no completion channels
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define FRAME_BYTES 4096
#define PAGE_BYTES 16384
#define MAX_QUEUE_PAIRS 10
#define MAX_REGIONS 100
#define MAX_DEPTH 4095
#define GRANTED_DEPTH 100 // less than Caravan asks for
#define MAX_CONTEXTS 64

#define EXPORT __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(name) *)real_function(#name))

#define RULE(condition, text)                                                                                \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fputs("against Apple's rules: " text "\n", stderr);                                              \
            _Exit(86);                                                                                       \
        }                                                                                                    \
    } while (0)

// The frames that each posted request spans, oldest first.
struct queue {
    unsigned frames[GRANTED_DEPTH];
    unsigned posted, completed, total_frames;
};

// Caravan gives each of its UC queue pairs a context of its own, which one thread uses at a time.
static struct account {
    struct ibv_context *_Atomic context;
    struct ibv_context_ops real;
    struct ibv_qp *queue_pair;
    int regions, completion_queues, domains;
    struct queue sends, receives;
} accounts[MAX_CONTEXTS];

static atomic_int queue_pair_count, region_count;

static void *real_function(const char *name) {
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function) abort();
    return function;
}

static struct account *account_of(const struct ibv_context *context) {
    for (struct account *account = accounts; account < accounts + MAX_CONTEXTS; account++) {
        if (account->context == context) return account;
    }
    abort();
}

static void write_ledger(char mark) {
    const char *path = getenv("APPLE_RULES_LEDGER");
    FILE *ledger = path ? fopen(path, "ae") : NULL;
    if (!ledger) return;
    fputc(mark, ledger);
    fclose(ledger);
}

static unsigned frames_of(uint32_t size) {
    return size ? (size + FRAME_BYTES - 1) / FRAME_BYTES : 1;
}

static void queue_push(struct queue *queue, const struct ibv_sge *pieces, int piece_count) {
    RULE(piece_count == 1, "a request has one scatter entry");
    queue->total_frames += frames_of(pieces->length);
    RULE(queue->total_frames <= GRANTED_DEPTH, "a queue holds no more frames than were granted");
    queue->frames[queue->posted++ % GRANTED_DEPTH] = frames_of(pieces->length);
}

static unsigned queue_pop(struct queue *queue) {
    unsigned frames = queue->frames[queue->completed++ % GRANTED_DEPTH];
    queue->total_frames -= frames;
    return frames;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *work, struct ibv_send_wr **refused) {
    static atomic_long send_count;
    const char *lost = getenv("APPLE_RULES_LOSE");
    if (lost && ++send_count == strtol(lost, NULL, 10)) return 0;
    struct account *account = account_of(pair->context);
    for (const struct ibv_send_wr *at = work; at; at = at->next) {
        RULE(at->opcode == IBV_WR_SEND, "there is only SEND");
        queue_push(&account->sends, at->sg_list, at->num_sge);
    }
    return account->real.post_send(pair, work, refused);
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *work, struct ibv_recv_wr **refused) {
    struct account *account = account_of(pair->context);
    RULE(pair->state == IBV_QPS_RTS, "receives are posted after RTS");
    for (const struct ibv_recv_wr *at = work; at; at = at->next)
        queue_push(&account->receives, at->sg_list, at->num_sge);
    return account->real.post_recv(pair, work, refused);
}

static int poll_cq(struct ibv_cq *queue, int capacity, struct ibv_wc *done) {
    struct account *account = account_of(queue->context);
    int count = account->real.poll_cq(queue, capacity, done);
    for (const struct ibv_wc *at = done; at < done + count; at++) {
        bool matches = at->status != IBV_WC_LOC_LEN_ERR;
        if (at->status == IBV_WC_SUCCESS && at->opcode == IBV_WC_SEND) queue_pop(&account->sends);
        if (at->status == IBV_WC_SUCCESS && at->opcode == IBV_WC_RECV)
            matches = queue_pop(&account->receives) == frames_of(at->byte_len);
        RULE(matches, "a send and its receive span the same number of frames");
    }
    return count;
}

EXPORT const char *ibv_get_device_name(struct ibv_device *device) {
    return strcmp(device->name, "rxe0") == 0 ? "rdma_en0" : "rdma_en1";
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context) return NULL;
    for (struct account *account = accounts; account < accounts + MAX_CONTEXTS; account++) {
        struct ibv_context *none = NULL;
        if (!atomic_compare_exchange_strong(&account->context, &none, context)) continue;
        account->real = context->ops;
        account->sends = account->receives = (struct queue){0};
        context->ops.post_send = post_send;
        context->ops.post_recv = post_recv;
        context->ops.poll_cq = poll_cq;
        write_ledger('+');
        return context;
    }
    abort();
}

EXPORT int ibv_close_device(struct ibv_context *context) {
    struct account *account = account_of(context);
    RULE(!account->domains, "the protection domain goes before the device");
    account->context = NULL;
    write_ledger('-');
    return REAL(ibv_close_device)(context);
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    int failure = REAL(ibv_query_device)(context, limits);
    limits->max_qp = MAX_QUEUE_PAIRS;
    limits->max_mr = MAX_REGIONS;
    limits->max_qp_wr = MAX_DEPTH;
    limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = 0;
    return failure;
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = REAL(ibv_alloc_pd)(context);
    account_of(context)->domains += domain != NULL;
    return domain;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *domain) {
    struct account *account = account_of(domain->context);
    RULE(!account->completion_queues, "the completion queue goes before the protection domain");
    account->domains--;
    return REAL(ibv_dealloc_pd)(domain);
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    errno = EOPNOTSUPP;
    return getenv("APPLE_RULES_NO_EVENTS") ? NULL : REAL(ibv_create_comp_channel)(context);
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int capacity, void *owner,
                                    struct ibv_comp_channel *events, int vector) {
    struct ibv_cq *queue = REAL(ibv_create_cq)(context, capacity, owner, events, vector);
    account_of(context)->completion_queues += queue != NULL;
    return queue;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *queue) {
    struct account *account = account_of(queue->context);
    RULE(!account->regions && !account->queue_pair,
         "the queue pair and regions go before the completion queue");
    account->completion_queues--;
    return REAL(ibv_destroy_cq)(queue);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wishes) {
    struct ibv_qp_cap *sizes = &wishes->cap;
    RULE(wishes->qp_type == IBV_QPT_UC, "there are only UC queue pairs");
    RULE(sizes->max_send_sge == 1 && sizes->max_recv_sge == 1, "a request has one scatter entry");
    RULE(sizes->max_send_wr <= MAX_DEPTH && sizes->max_recv_wr <= MAX_DEPTH, "a queue holds 4,095 frames");
    errno = EBUSY;
    struct ibv_qp *pair = queue_pair_count < MAX_QUEUE_PAIRS ? REAL(ibv_create_qp)(domain, wishes) : NULL;
    queue_pair_count += pair != NULL;
    sizes->max_send_wr = sizes->max_recv_wr = GRANTED_DEPTH;
    return account_of(domain->context)->queue_pair = pair;
}

EXPORT int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *settings, int mask) {
    RULE(settings->qp_state != IBV_QPS_ERR, "a queue pair is never moved to the error state");
    if (mask & IBV_QP_AV) {
        union ibv_gid own;
        const struct ibv_ah_attr *path = &settings->ah_attr;
        if (REAL(ibv_query_gid)(pair->context, path->port_num, path->grh.sgid_index, &own)) abort();
        RULE(!own.global.subnet_prefix && own.raw[11] == 0xff, "the GID is the IPv4-mapped one");
        RULE(memcmp(own.raw, path->grh.dgid.raw, sizeof own.raw) != 0, "there is no loopback");
    }
    return REAL(ibv_modify_qp)(pair, settings, mask);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *pair) {
    account_of(pair->context)->queue_pair = NULL;
    queue_pair_count--;
    return REAL(ibv_destroy_qp)(pair);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *bytes, size_t size, int access) {
    // Soft-RoCE's host has smaller pages, so the start can only be held to those.
    RULE((uintptr_t)bytes % FRAME_BYTES == 0 && size % PAGE_BYTES == 0, "a region is whole pages");
    RULE(region_count < MAX_REGIONS, "a device has 100 regions");
    struct ibv_mr *region = REAL(ibv_reg_mr)(domain, bytes, size, access);
    region_count += region != NULL;
    account_of(domain->context)->regions += region != NULL;
    return region;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *region) {
    struct account *account = account_of(region->context);
    RULE(!account->queue_pair, "the queue pair goes before its regions");
    RULE(msync(region->addr, region->length, MS_ASYNC) == 0, "a region goes before its memory");
    account->regions--;
    region_count--;
    return REAL(ibv_dereg_mr)(region);
}

#define PASS(type, name, parameters, arguments)                                                              \
    EXPORT type name parameters {                                                                            \
        return REAL(name) arguments; /* NOLINT(bugprone-macro-parentheses) */                                \
    }

// clang-format off
PASS(struct ibv_device **, ibv_get_device_list, (int *count), (count))
PASS(void, ibv_free_device_list, (struct ibv_device **list), (list))
PASS(int, ibv_query_port, (struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *facts),
     (context, port, facts))
PASS(int, ibv_query_gid, (struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid),
     (context, port, index, gid))
PASS(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *events), (events))
PASS(int, ibv_get_cq_event, (struct ibv_comp_channel *events, struct ibv_cq **queue, void **owner),
     (events, queue, owner))
PASS(void, ibv_ack_cq_events, (struct ibv_cq *queue, unsigned count), (queue, count))
// clang-format on
