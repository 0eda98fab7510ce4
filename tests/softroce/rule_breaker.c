// Usage: rule-breaker OFFENCE
// Connects the machine's two ports and sends one frame, breaking the named one of Apple's rules, or "none".
#include "base/clock.h"
#include "check.h"
#include "link/rdma/endpoint.h"

#include <string.h>

#define FRAME_BYTES 4096

static struct error error;
static const char *offence;

static bool commits(const char *name) {
    return strcmp(offence, name) == 0;
}

static struct ibv_sge piece_of(const struct endpoint *end, uint32_t size) {
    return (struct ibv_sge){(uintptr_t)end->memory, size, end->regions[0]->lkey};
}

static void post_receive(const struct endpoint *end, uint32_t size) {
    struct ibv_sge piece = piece_of(end, size);
    struct ibv_recv_wr *refused = NULL;
    CHECK(!ibv_post_recv(end->queues[0], &(struct ibv_recv_wr){.sg_list = &piece, .num_sge = 1}, &refused));
}

static void send_frame(const struct endpoint *from, struct endpoint *to) {
    struct ibv_sge piece = piece_of(from, 100);
    struct ibv_send_wr work = {
        .sg_list = &piece, .num_sge = 1, .opcode = commits("write") ? IBV_WR_RDMA_WRITE : IBV_WR_SEND};
    struct ibv_send_wr *refused = NULL;
    CHECK(!ibv_post_send(from->queues[0], &work, &refused));
    int64_t deadline_ns = clock_now_ns() + 10 * SECOND_NS;
    struct ibv_wc done;
    for (int count = 0; !count;) {
        CHECK(clock_now_ns() < deadline_ns);
        CHECK_OK(endpoint_poll(to, &done, 1, &count, &error));
    }
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    offence = arguments[1];
    static struct fabric_offer offer;
    struct port ports[MAX_FABRIC_PORTS];
    ports_list(-1, &offer, ports);
    CHECK_THAT(offer.port_count == 2, "%s", offer.obstacle.text);
    if (commits("reliable")) ports[0].public.kind = FABRIC_ROCE_V2;
    struct endpoint *ends[2];
    for (int i = 0; i < 2; i++) {
        CHECK_OK(endpoint_open(&ports[i], (struct endpoint_plan){.queue_count = 1, .depth = 256}, &ends[i],
                               &error));
        CHECK_OK(endpoint_map(ends[i], 2 * FRAME_BYTES, &error));
    }
    if (commits("early")) post_receive(ends[1], FRAME_BYTES);
    for (int i = 0; i < 2; i++)
        CHECK_OK(endpoint_connect(ends[i], &ports[!i].public, &ends[!i]->own, &error));
    for (int i = commits("deep") ? 256 : 1; i; i--)
        post_receive(ends[1], commits("mismatch") ? 2 * FRAME_BYTES : FRAME_BYTES);
    send_frame(ends[0], ends[1]);
    struct ibv_qp_attr broken = {.qp_state = IBV_QPS_ERR, .path_mtu = IBV_MTU_256};
    if (commits("error")) verbs.modify_qp(ends[0]->queues[0], &broken, IBV_QP_STATE);
    if (commits("order")) verbs.dereg_mr(ends[0]->regions[0]);
    for (int i = 0; i < 2; i++) endpoint_close(ends[i]);
    return 0;
}
