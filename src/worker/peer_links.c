#include "worker/peer_links.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "link/handshake.h"
#include "worker/peers.h"
#include "worker/session.h"

#include <stdlib.h>
#include <string.h>

#define MAX_LINKS (4 * (size_t)MAX_DEVICES)

struct peer_link {
    uint64_t attempt;
    struct channel *channel;
};

struct errand {
    struct ticket ticket;
    struct dial dial;
    uint64_t rank;
};

static struct peer_link links[MAX_LINKS];
static size_t dials_under_way;

struct channel *peer_links_find(uint64_t attempt) {
    for (size_t i = 0; i < MAX_LINKS; i++) {
        if (links[i].channel && links[i].attempt == attempt) return links[i].channel;
    }
    return NULL;
}

static status received(struct channel *channel, struct packet *packet, struct error *error) {
    (void)channel;
    if (peers_deliver(&packet, error) != STATUS_OK) session_fail(error);
    free(packet);
    return STATUS_OK;
}

// A peer leaves when it holds nothing more. That is a fault only to a command that still needs it.
static void broken(struct channel *channel, status cause, const struct error *error) {
    (void)cause;
    LOG_DEBUG("a link to a peer ended: %s", error->text);
    ((struct peer_link *)channel->owner)->channel = NULL;
}

static struct channel *attach(struct link *link, uint32_t attempt) {
    static const struct channel_handlers handlers = {received, broken};
    for (size_t i = 0; i < MAX_LINKS; i++) {
        if (links[i].channel) continue;
        links[i] = (struct peer_link){attempt, hub_attach(session.hub, link, &handlers, &links[i], "a peer")};
        return links[i].channel;
    }
    link_close(link);
    return NULL;
}

void peer_links_welcome(struct link *link, uint32_t attempt) {
    struct channel *channel = attach(link, attempt);
    if (channel) channel_send(channel, &(struct message){.type = MESSAGE_WELCOME});
    hub_flush(session.hub);
}

static void *dial(void *argument) {
    struct errand *errand = argument;
    struct link *link = NULL;
    struct error outcome;
    struct writer storage = {0};
    struct message welcome;
    // The welcome shows that the other session has the link on its books before the client can route over it.
    bool linked = handshake_dial(&errand->dial, &link, &outcome) == STATUS_OK &&
                  link_receive(link, MESSAGE_WELCOME, &welcome, &storage, errand->dial.deadline_ns,
                               &outcome) == STATUS_OK;
    writer_free(&storage);
    hub_lock(session.hub);
    if (linked) {
        const struct address *reached = &errand->dial.reached;
        error_format(&outcome, "%s%s%s", link->name, *reached->host ? " to " : "", reached->host);
        linked = attach(link, errand->dial.preamble.attempt) != NULL;
    } else {
        link_close(link);
    }
    struct message report = message_with_text(MESSAGE_DIALED, outcome.text);
    report.dialed.rank = errand->rank;
    report.dialed.attempt = errand->dial.preamble.attempt;
    report.dialed.linked = linked;
    channel_send(session.client, &report);
    hub_flush(session.hub);
    dials_under_way--;
    hub_unlock(session.hub);
    free(errand);
    return NULL;
}

status peer_links_dial(const struct message *message, struct error *error) {
    if (dials_under_way == MAX_LINKS || message->dial.transport >= TRANSPORT_COUNT ||
        message->dial.attempt > UINT32_MAX) {
        return FAIL(error, STATUS_INVALID, "an impossible DIAL, or too many");
    }
    struct ticket ticket;
    TRY(ticket_decode(message->payload, message->payload_size, &ticket, error));
    struct errand *errand = alloc_zeroed(1, sizeof *errand);
    errand->ticket = ticket;
    errand->rank = message->dial.rank;
    errand->dial = (struct dial){
        .whereabouts = &errand->ticket.whereabouts,
        .preamble = {PURPOSE_PEER, (uint8_t)session.first_rank, (uint32_t)message->dial.attempt, {0}},
        .key = &errand->ticket.key,
        .transport = (enum transport)message->dial.transport,
        .deadline_ns = clock_now_ns() + PEER_DIAL_SECONDS * SECOND_NS,
    };
    memcpy(errand->dial.preamble.session, ticket.session, SESSION_ID_BYTES);
    dials_under_way++;
    thread_start(dial, errand);
    return STATUS_OK;
}
