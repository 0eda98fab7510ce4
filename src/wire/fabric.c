#include "wire/fabric.h"

#include "base/alloc.h"

#include <string.h>

#define LARGEST_MTU 5 // 4,096 bytes
#define BEST_SCORE 4

void fabric_offer_encode(const struct fabric_offer *offer, struct writer *writer) {
    write_varint(writer, offer->state);
    write_varint(writer, offer->required);
    write_varint(writer, offer->trusted);
    write_text(writer, offer->obstacle.text);
    write_varint(writer, offer->port_count);
    for (const struct fabric_port *port = offer->ports; port < offer->ports + offer->port_count; port++) {
        write_varint(writer, port->kind);
        write_bytes(writer, port->gid, GID_BYTES);
        write_varint(writer, port->prefix_bits);
        write_varint(writer, port->lid);
        write_varint(writer, port->mtu);
        write_varint(writer, port->carries_connection);
    }
}

status fabric_offer_decode(const uint8_t *bytes, size_t size, struct fabric_offer *offer,
                           struct error *error) {
    struct reader reader = {.at = bytes, .left = size};
    offer->state = (enum fabric_state)read_at_most(&reader, FABRIC_PRESENT);
    offer->required = read_at_most(&reader, 1);
    offer->trusted = read_at_most(&reader, 1);
    read_text(&reader, offer->obstacle.text, sizeof offer->obstacle.text);
    offer->port_count = read_at_most(&reader, MAX_FABRIC_PORTS);
    for (struct fabric_port *port = offer->ports; port < offer->ports + offer->port_count; port++) {
        port->kind = (enum fabric_kind)read_at_most(&reader, FABRIC_KIND_COUNT - 1);
        read_bytes(&reader, port->gid, GID_BYTES);
        port->prefix_bits = (uint8_t)read_at_most(&reader, 8 * GID_BYTES);
        port->lid = (uint16_t)read_at_most(&reader, UINT16_MAX);
        port->mtu = (uint8_t)read_at_most(&reader, LARGEST_MTU);
        port->carries_connection = read_at_most(&reader, 1);
    }
    return reader_finished(&reader) ? STATUS_OK : FAIL(error, STATUS_INVALID, "malformed offer of RDMA");
}

static void queues_write(struct writer *writer, const struct fabric_queues *queues) {
    write_varint(writer, queues->count);
    for (size_t i = 0; i < queues->count; i++) write_varint(writer, queues->numbers[i]);
    write_varint(writer, queues->first_packet);
    write_varint(writer, queues->depth);
    write_varint(writer, queues->read_depth);
}

static void queues_read(struct reader *reader, struct fabric_queues *queues) {
    queues->count = read_at_most(reader, MAX_QUEUE_PAIRS);
    for (size_t i = 0; i < queues->count; i++)
        queues->numbers[i] = (uint32_t)read_at_most(reader, QUEUE_NUMBER_MASK);
    queues->first_packet = (uint32_t)read_at_most(reader, QUEUE_NUMBER_MASK);
    queues->depth = (uint32_t)read_at_most(reader, UINT16_MAX);
    queues->read_depth = (uint8_t)read_at_most(reader, UINT8_MAX);
}

void fabric_step_encode(const struct fabric_step *step, struct writer *writer) {
    write_varint(writer, step->failed);
    write_varint(writer, step->out_of_time);
    write_text(writer, step->cause.text);
    queues_write(writer, &step->ring);
    queues_write(writer, &step->lanes);
}

status fabric_step_decode(const uint8_t *bytes, size_t size, struct fabric_step *step, struct error *error) {
    struct reader reader = {.at = bytes, .left = size};
    step->failed = read_at_most(&reader, 1);
    step->out_of_time = read_at_most(&reader, 1);
    read_text(&reader, step->cause.text, sizeof step->cause.text);
    queues_read(&reader, &step->ring);
    queues_read(&reader, &step->lanes);
    return reader_finished(&reader) ? STATUS_OK : FAIL(error, STATUS_INVALID, "malformed step towards RDMA");
}

bool gid_is_ipv4(const uint8_t gid[GID_BYTES]) {
    static const uint8_t prefix[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid, prefix, sizeof prefix) == 0;
}

static bool share_subnet(const struct fabric_port *a, const struct fabric_port *b) {
    for (unsigned bit = 0; bit < MAX(a->prefix_bits, b->prefix_bits); bit++) {
        if ((a->gid[bit / 8] ^ b->gid[bit / 8]) & 0x80 >> bit % 8) return false;
    }
    return true;
}

// Negative for a pair that cannot work. The address that a user typed may belong to another network than the
// fabric, so a shared subnet counts as much as both ends of the connection.
static int score(const struct fabric_port *a, const struct fabric_port *b) {
    if (a->kind != b->kind || gid_is_ipv4(a->gid) != gid_is_ipv4(b->gid)) return -1;
    if (a->kind == FABRIC_THUNDERBOLT && memcmp(a->gid, b->gid, GID_BYTES) == 0) return -1; // no loopback
    return 2 * share_subnet(a, b) + a->carries_connection + b->carries_connection;
}

size_t fabric_pairs(const struct fabric_offer *caller, const struct fabric_offer *callee,
                    struct fabric_pair pairs[MAX_FABRIC_PAIRS]) {
    size_t count = 0;
    for (int wanted = BEST_SCORE; wanted >= 0; wanted--) {
        for (size_t i = 0; i < caller->port_count; i++) {
            for (size_t j = 0; j < callee->port_count; j++) {
                if (score(&caller->ports[i], &callee->ports[j]) != wanted) continue;
                pairs[count++] = (struct fabric_pair){(uint8_t)i, (uint8_t)j};
            }
        }
    }
    return count;
}
