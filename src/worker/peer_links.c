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

static struct peer_link *free_place(void) {
    for (size_t i = 0; i < MAX_LINKS; i++) {
        if (!links[i].channel) return &links[i];
    }
    return NULL;
}

static bool attach(struct link *link, uint32_t attempt, const char *host, const struct dial *dial) {
    static const struct channel_handlers handlers = {received, broken};
    struct peer_link *place = free_place();
    if (!place) {
        link_close(link);
        return false;
    }
    *place = (struct peer_link){attempt, hub_attach(session.hub, link, &handlers, place, "a peer")};
    struct error name;
    error_format(&name, "a peer on %s", *host ? host : "this machine");
    // Peers outwait their client, so that a worker that falls silent is named by the client itself.
    hub_watch(session.hub, place->channel, name.text, session.patience_ns + session.patience_ns / 4, dial);
    return true;
}

// WELCOME goes before the channel's stream. A new link always has room for it.
void peer_links_welcome(struct link *link, uint32_t attempt, const char *host) {
    struct channel *channel = peer_links_find(attempt);
    struct error error;
    if (channel) {
        hub_resume(session.hub, channel, link);
    } else if (free_place() &&
               link_send(link, &(struct message){.type = MESSAGE_WELCOME}, 0, &error) == STATUS_OK) {
        attach(link, attempt, host, NULL);
    } else {
        link_close(link);
    }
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
        linked = attach(link, errand->dial.preamble.attempt, reached->host, &errand->dial);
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
