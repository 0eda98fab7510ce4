// The choice of RDMA ports, its messages, and the tally that notices a lost last frame.
#include "base/clock.h"
#include "base/descriptor.h"
#include "check.h"
#include "link/rdma/tally.h"
#include "link/socket.h"
#include "wire/fabric.h"

#include <string.h>

static struct error error;

static struct fabric_port port_at(enum fabric_kind kind, uint8_t subnet, uint8_t host) {
    return (struct fabric_port){
        .kind = kind, .gid = {[10] = 0xff, 0xff, 192, 0, subnet, host}, .prefix_bits = 120, .mtu = 5};
}

static void test_pairs(void) {
    struct fabric_pair pairs[MAX_FABRIC_PAIRS];
    struct fabric_offer a = {.port_count = 2,
                             .ports = {port_at(FABRIC_THUNDERBOLT, 1, 1), port_at(FABRIC_THUNDERBOLT, 2, 1)}};
    struct fabric_offer b = {.port_count = 3,
                             .ports = {port_at(FABRIC_ROCE_V2, 1, 2), port_at(FABRIC_THUNDERBOLT, 3, 2),
                                       port_at(FABRIC_THUNDERBOLT, 2, 2)}};
    CHECK(fabric_pairs(&a, &b, pairs) == 4 && pairs[0].caller == 1 && pairs[0].callee == 2);
    // Two cables on one subnet: the one that TCP uses comes first.
    b.ports[1] = port_at(FABRIC_THUNDERBOLT, 1, 2);
    a.ports[1].carries_connection = b.ports[2].carries_connection = true;
    CHECK(fabric_pairs(&a, &b, pairs) == 4 && pairs[0].caller == 1 && pairs[0].callee == 2);
    CHECK(pairs[1].caller == 0 && pairs[1].callee == 1);
    a.port_count = b.port_count = 1;
    CHECK(fabric_pairs(&a, &a, pairs) == 0 && fabric_pairs(&b, &b, pairs) == 1);
    a.ports[0] = (struct fabric_port){.kind = FABRIC_ROCE_V2, .gid = {0xfe, 0x80, [15] = 1}};
    CHECK(fabric_pairs(&a, &b, pairs) == 0);
}

static void test_messages(void) {
    struct fabric_offer offer = {FABRIC_PRESENT, true, true, 1, {port_at(FABRIC_INFINIBAND, 2, 1)}, {"why"}};
    struct fabric_offer offered = {0};
    struct writer bytes = {0};
    fabric_offer_encode(&offer, &bytes);
    for (size_t size = 0; size < bytes.size; size++)
        CHECK(fabric_offer_decode(bytes.data, size, &offered, &error) == STATUS_INVALID);
    CHECK_OK(fabric_offer_decode(bytes.data, bytes.size, &offered, &error));
    CHECK(offered.required && offered.port_count == 1 && strcmp(offered.obstacle.text, "why") == 0);
    CHECK(memcmp(offered.ports[0].gid, offer.ports[0].gid, GID_BYTES) == 0 && offered.ports[0].mtu == 5);
    offer.ports[0].prefix_bits = 129;
    bytes.size = 0;
    fabric_offer_encode(&offer, &bytes);
    CHECK(fabric_offer_decode(bytes.data, bytes.size, &offered, &error) == STATUS_INVALID);

    struct fabric_step step = {.failed = true, .lanes = {4, {1, 2, 3, QUEUE_NUMBER_MASK}, 77, 4, 16}};
    struct fabric_step told = {0};
    bytes.size = 0;
    fabric_step_encode(&step, &bytes);
    for (size_t size = 0; size < bytes.size; size++)
        CHECK(fabric_step_decode(bytes.data, size, &told, &error) == STATUS_INVALID);
    CHECK_OK(fabric_step_decode(bytes.data, bytes.size, &told, &error));
    CHECK(told.failed && told.lanes.numbers[3] == QUEUE_NUMBER_MASK && told.lanes.first_packet == 77);
    writer_free(&bytes);
}

static void test_tally(void) {
    int sockets[2];
    struct link *links[2];
    CHECK_OK(descriptor_pair(sockets, &error));
    for (int i = 0; i < 2; i++) {
        CHECK_OK(socket_link_open(sockets[i], &links[i], &error));
        descriptor_close(&sockets[i]);
    }
    struct tally sender = tally_start(links[0], SECOND_NS);
    struct tally receiver = tally_start(links[1], SECOND_NS);
    tally_note_sent(&sender, 0, 0);
    CHECK(tally_due_ns(&sender) == NEVER_NS);
    tally_note_sent(&sender, 5, 0);
    int64_t now_ns = tally_due_ns(&sender);
    CHECK(now_ns < SECOND_NS);
    tally_exchange(&sender, 5, now_ns);
    CHECK(tally_due_ns(&sender) == NEVER_NS);
    tally_exchange(&receiver, 0, now_ns);
    CHECK(tally_judge(&receiver, 4, now_ns) == TALLY_SOUND && tally_due_ns(&receiver) == now_ns + SECOND_NS);
    // Later counts do not put the verdict off, and the sender's end does not hide it.
    tally_tell(&sender, 6);
    link_close(links[0]);
    tally_exchange(&receiver, 0, now_ns + 1);
    CHECK(tally_judge(&receiver, 4, now_ns + 1) == TALLY_SOUND);
    CHECK(tally_judge(&receiver, 4, now_ns + SECOND_NS) == TALLY_FRAME_LOST);
    // Frames that are only late count, even for a process that was stopped meanwhile.
    CHECK(tally_judge(&receiver, 5, now_ns + 9 * SECOND_NS) == TALLY_SOUND);
    CHECK(tally_judge(&receiver, 6, now_ns + 20 * SECOND_NS) == TALLY_ENDED);
    link_close(links[1]);
}

int main(void) {
    test_pairs();
    test_messages();
    test_tally();
    return 0;
}
