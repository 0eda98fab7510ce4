// A connection's opening bytes, its messages, and every kind of payload but graphs.
#include "fuzz/scene.h"
#include "wire/description.h"
#include "wire/fabric.h"
#include "wire/narrowing.h"
#include "wire/piece.h"
#include "wire/shadows.h"

#include <string.h>

static struct error error;

static void check_round_trip(const struct message *message) {
    struct writer frame = {0};
    struct message again;
    message_encode(message, &frame);
    HOLDS(message_decode(frame.data + FRAME_HEADER_BYTES, frame.size - FRAME_HEADER_BYTES, &again, &error) ==
          STATUS_OK);
    HOLDS(again.type == message->type && again.device == message->device);
    HOLDS(memcmp(again.fields, message->fields, sizeof again.fields) == 0);
    HOLDS(again.payload_size == message->payload_size);
    HOLDS(!again.payload_size || memcmp(again.payload, message->payload, again.payload_size) == 0);
    writer_free(&frame);
}

static void try_description(const struct message *message) {
    static struct description description;
    if (description_decode(message->payload, message->payload_size, &description, &error) != STATUS_OK)
        return;
    HOLDS(description.device_count >= 1 && description.device_count <= MAX_DEVICES);
    HOLDS(description.whereabouts.address_count <= MAX_ANNOUNCED_ADDRESSES);
}

static void try_ticket(const struct message *message) {
    static struct ticket ticket;
    if (ticket_decode(message->payload, message->payload_size, &ticket, &error) != STATUS_OK) return;
    for (size_t i = 0; i < ticket.whereabouts.address_count; i++) {
        HOLDS(memchr(ticket.whereabouts.addresses[i].host, 0, HOST_BYTES));
    }
}

static void try_fabric_offer(const struct message *message) {
    struct fabric_offer offer;
    struct fabric_pair pairs[MAX_FABRIC_PAIRS];
    if (fabric_offer_decode(message->payload, message->payload_size, &offer, &error) != STATUS_OK) return;
    HOLDS(fabric_pairs(&offer, &offer, pairs) <= offer.port_count * offer.port_count);
}

static void try_fabric_step(const struct message *message) {
    struct fabric_step step;
    if (fabric_step_decode(message->payload, message->payload_size, &step, &error) != STATUS_OK) return;
    HOLDS(step.ring.count <= MAX_QUEUE_PAIRS && step.lanes.count <= MAX_QUEUE_PAIRS);
}

static void check_extent(struct extent extent) {
    unsigned __int128 end =
        (unsigned __int128)(extent.count - 1) * extent.stride + extent.size + extent.offset;
    HOLDS(extent.count && extent_bytes(extent) <= PIECE_BYTES && end <= INT64_MAX);
}

static void try_pieces(const struct message *message) {
    struct reader reader = {.at = message->payload, .left = message->payload_size};
    while (reader.left) {
        struct piece piece;
        piece_read(&reader, &piece);
        if (reader.failed) return;
        check_extent(piece.target);
        check_extent(piece.source);
    }
}

static void try_packed(struct shadows *shadows, const struct message *message) {
    const uint8_t *bytes = NULL;
    size_t size = message->packed.size;
    if (shadows_unpack(shadows, message->packed.shadow, message, size, &bytes, &error) != STATUS_OK) {
        shadows_clear(shadows); // as the end of the session would
        return;
    }
    struct writer packed = {0};
    uint8_t *again = alloc_zeroed(size, 1);
    pack(bytes, size, NULL, 0, &packed);
    HOLDS(unpack(packed.data, packed.size, again, size, 0, &error) == STATUS_OK);
    HOLDS(memcmp(again, bytes, size) == 0);
    free(again);
    writer_free(&packed);
}

// The receiver knows the size to expect, and takes only a payload that fits it.
static void try_peer_data(const struct message *message) {
    enum wire_type type = (enum wire_type)(message->peer.from % WIRE_TYPE_COUNT);
    size_t size = message->peer.to % 1024 * sizeof(float);
    if (narrowed_size(type, size) > message->payload_size) return;
    uint8_t *wide = alloc_zeroed(size, 1);
    uint8_t *narrowed = alloc_zeroed(narrowed_size(type, size), 1);
    widen(type, message->payload, size, wide);
    narrow(type, wide, size, narrowed);
    free(narrowed);
    free(wide);
}

static void try_payload(struct shadows *shadows, const struct message *message) {
    char text[32];
    switch (message->type) {
    case MESSAGE_FAILURE:
        message_text(message, text, sizeof text);
        break;
    case MESSAGE_DESCRIPTION:
        try_description(message);
        break;
    case MESSAGE_TICKET:
        try_ticket(message);
        break;
    case MESSAGE_FABRIC_OFFER:
        try_fabric_offer(message);
        break;
    case MESSAGE_FABRIC_STEP:
        try_fabric_step(message);
        break;
    case MESSAGE_OFFER:
        try_pieces(message);
        break;
    case MESSAGE_WRITE_PACKED:
        try_packed(shadows, message);
        break;
    case MESSAGE_PEER_DATA:
        try_peer_data(message);
        break;
    default:
        break;
    }
}

// Each body gets memory of its exact size, so that a read past its end shows.
static void try_frames(struct reader *reader) {
    struct shadows shadows = {0};
    for (int count = 0; count < 4 && reader->left; count++) {
        size_t size = read_fixed(reader, FRAME_HEADER_BYTES);
        size = MIN(size, reader->left);
        uint8_t *body = alloc_resized(NULL, size);
        read_bytes(reader, body, size);
        struct message message;
        if (message_decode(body, size, &message, &error) == STATUS_OK) {
            check_round_trip(&message);
            try_payload(&shadows, &message);
        }
        free(body);
    }
    shadows_clear(&shadows);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct reader reader = {.at = data, .left = size};
    enum input_kind kind = (enum input_kind)(read_fixed(&reader, 1) % INPUT_KIND_COUNT);
    struct preamble preamble;
    uint8_t again[PREAMBLE_BYTES];
    if (kind == INPUT_FRAMES) try_frames(&reader);
    if (kind == INPUT_PREAMBLE && reader.left == PREAMBLE_BYTES &&
        preamble_decode(reader.at, &preamble, &error) == STATUS_OK) {
        preamble_encode(&preamble, again);
        HOLDS(memcmp(again, reader.at, PREAMBLE_BYTES) == 0);
    }
    if (kind == INPUT_VERDICT && reader.left == VERDICT_BYTES &&
        verdict_decode(reader.at, &error) == STATUS_OK) {
        verdict_encode(VERDICT_PROCEED, again);
        HOLDS(memcmp(again, reader.at, VERDICT_BYTES) == 0);
    }
    return 0;
}
