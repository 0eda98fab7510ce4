#include "worker/peers.h"

#include "base/clock.h"
#include "wire/shadows.h"
#include "worker/peer_links.h"
#include "worker/session.h"

#include <stdlib.h>
#include <string.h>

struct route {
    bool known;
    uint64_t attempt; // 0: through the client
    struct address_text name;
};

// One of our devices' dealings with one other device.
struct ledger {
    struct packet_queue arrived;
    size_t queued_bytes;
    size_t consumed_bytes; // not yet credited back
    size_t sent_bytes;     // not yet credited to us
    struct shadows outgoing;
    struct shadows incoming; // only our device's own thread uses these
    struct writer packed;
};

static struct route routes[MAX_DEVICES];
static struct ledger ledgers[MAX_DEVICES][MAX_DEVICES]; // by our rank, then the other's

static bool is_ours(uint64_t rank) {
    return rank >= session.first_rank && rank - session.first_rank < session.config.device_count;
}

status peers_route(const struct message *message, struct error *error) {
    uint64_t first = message->route.first_rank;
    if (first >= MAX_DEVICES || message->route.rank_count > MAX_DEVICES - first) {
        return FAIL(error, STATUS_INVALID, "a route names impossible ranks");
    }
    for (uint64_t rank = first; rank < first + message->route.rank_count; rank++) {
        routes[rank] = (struct route){.known = true, .attempt = message->route.attempt};
        message_text(message, routes[rank].name.text, sizeof routes[rank].name.text);
        // That worker may have a new session. Chunks stay: it can send before this message reaches us.
        for (size_t own = 0; own < MAX_DEVICES; own++) {
            ledgers[own][rank].consumed_bytes = ledgers[own][rank].sent_bytes = 0;
            shadows_clear(&ledgers[own][rank].outgoing);
        }
    }
    return STATUS_OK;
}

status peers_deliver(struct packet **packet, struct error *error) {
    const struct message *message = &(*packet)->message;
    if ((message->type != MESSAGE_PEER_DATA && message->type != MESSAGE_PEER_CREDIT) ||
        !is_ours(message->peer.to) || message->peer.from >= MAX_DEVICES) {
        return FAIL(error, STATUS_INVALID, "unexpected %s message", message_name(message->type));
    }
    struct ledger *ledger = &ledgers[message->peer.to][message->peer.from];
    if (message->type == MESSAGE_PEER_CREDIT) {
        ledger->sent_bytes -= MIN(ledger->sent_bytes, message->peer.credit_bytes);
        return STATUS_OK;
    }
    if (ledger->queued_bytes >= PEER_WINDOW_BYTES)
        return FAIL(error, STATUS_INVALID, "a peer exceeded its credit");
    ledger->queued_bytes += message_cost(message);
    packet_queue_push(&ledger->arrived, *packet);
    *packet = NULL;
    return STATUS_OK;
}

// `*channel` is NULL for one of our own devices.
static status find_way(unsigned rank, struct channel **channel, struct error *error) {
    *channel = NULL;
    if (is_ours(rank)) return STATUS_OK;
    if (!routes[rank].known) return FAIL(error, STATUS_INVALID, "there is no route to rank %u", rank);
    *channel = routes[rank].attempt ? peer_links_find(routes[rank].attempt) : session.client;
    return *channel ? STATUS_OK
                    : FAIL(error, STATUS_CLOSED, "it lost its link to worker %s", routes[rank].name.text);
}

// The payload, if any, is `size` bytes narrowed for the lane.
static status post(struct lane lane, struct channel *channel, const struct message *message,
                   const void *bytes, size_t size, struct error *error) {
    struct packet *packet = channel ? NULL : packet_from_message(message);
    uint8_t *payload = channel ? channel_send(channel, message) : packet->body;
    if (size) narrow(lane.wire_type, bytes, size, payload);
    if (channel) {
        hub_flush(session.hub);
        return STATUS_OK;
    }
    status result = peers_deliver(&packet, error);
    free(packet);
    hub_notify(session.hub);
    return result;
}

static status wait_for_room(struct lane lane, struct channel **channel, struct error *error) {
    for (;; session_wait(0)) {
        TRY(find_way(lane.other_rank, channel, error));
        bool congested = *channel && channel_backlog(*channel) > BACKLOG_LIMIT_BYTES;
        if (!congested && ledgers[lane.own_rank][lane.other_rank].sent_bytes < PEER_WINDOW_BYTES)
            return STATUS_OK;
    }
}

static status send_locked(struct lane lane, const void *bytes, size_t size, uint64_t shadow,
                          struct error *error) {
    struct channel *channel = NULL;
    TRY(wait_for_room(lane, &channel, error));
    struct message message = {.type = MESSAGE_PEER_DATA,
                              .peer = {.from = lane.own_rank, .to = lane.other_rank, .shadow = shadow},
                              .payload_size = narrowed_size(lane.wire_type, size)};
    ledgers[lane.own_rank][lane.other_rank].sent_bytes += message_cost(&message);
    return post(lane, channel, &message, bytes, size, error);
}

status lane_send(struct lane lane, const void *bytes, size_t size, struct error *error) {
    hub_lock(session.hub);
    status result = send_locked(lane, bytes, size, 0, error);
    hub_unlock(session.hub);
    return result;
}

status lane_send_packed(struct lane lane, struct location at, const void *bytes, size_t size,
                        size_t total_size, struct error *error) {
    struct ledger *ledger = &ledgers[lane.own_rank][lane.other_rank];
    hub_lock(session.hub);
    uint64_t shadow = shadows_pack(&ledger->outgoing, at, bytes, size, total_size, &ledger->packed);
    status result = send_locked(lane, ledger->packed.data, ledger->packed.size, shadow, error);
    hub_unlock(session.hub);
    return result;
}

static status take_locked(struct lane lane, struct packet **packet, struct error *error) {
    struct ledger *ledger = &ledgers[lane.own_rank][lane.other_rank];
    struct channel *channel = NULL;
    int64_t spin_until_ns = clock_now_ns() + lane.spin_ns;
    while (!ledger->arrived.first) {
        TRY(find_way(lane.other_rank, &channel, error));
        session_wait(spin_until_ns);
    }
    *packet = packet_queue_pop(&ledger->arrived);
    ledger->queued_bytes -= message_cost(&(*packet)->message);
    ledger->consumed_bytes += message_cost(&(*packet)->message);
    if (ledger->consumed_bytes < PEER_WINDOW_BYTES / CREDIT_FRACTION) return STATUS_OK;
    struct message credit = {.type = MESSAGE_PEER_CREDIT,
                             .peer = {lane.own_rank, lane.other_rank, ledger->consumed_bytes, 0}};
    ledger->consumed_bytes = 0;
    TRY(find_way(lane.other_rank, &channel, error));
    return post(lane, channel, &credit, NULL, 0, error);
}

static status take(struct lane lane, struct packet **packet, struct error *error) {
    hub_lock(session.hub);
    status result = take_locked(lane, packet, error);
    hub_unlock(session.hub);
    return result;
}

status lane_receive(struct lane lane, void *bytes, size_t size, struct error *error) {
    struct packet *packet = NULL;
    status result = take(lane, &packet, error);
    if (result == STATUS_OK && packet->message.payload_size != narrowed_size(lane.wire_type, size)) {
        result = FAIL(error, STATUS_INVALID, "rank %u sent a chunk of the wrong size", lane.other_rank);
    }
    if (result == STATUS_OK) widen(lane.wire_type, packet->message.payload, size, bytes);
    free(packet);
    return result;
}

status lane_receive_packed(struct lane lane, void *bytes, size_t size, struct error *error) {
    struct shadows *shadows = &ledgers[lane.own_rank][lane.other_rank].incoming;
    struct packet *packet = NULL;
    const uint8_t *unpacked = NULL;
    status result = take(lane, &packet, error);
    if (result == STATUS_OK)
        result =
            shadows_unpack(shadows, packet->message.peer.shadow, &packet->message, size, &unpacked, error);
    if (result == STATUS_OK) memcpy(bytes, unpacked, size);
    free(packet);
    return result;
}
