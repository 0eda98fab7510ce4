// A channel carries messages over a link: it queues what is sent, and cuts what arrives into packets.
// It never blocks and takes no lock; a hub drives it.
//
// A watched channel also trades heartbeats, and breaks when the other end stays silent. Unless its link is
// local, it keeps what it has sent until that is acknowledged, and so outlives the link: given another, it
// goes on from the first message that did not arrive.
#pragma once

#include "link/address.h"
#include "link/link.h"
#include "link/pulse.h"
#include "link/spool.h"

// Sent bytes that are kept beyond this count as backlog, which holds senders back.
#define UNACKNOWLEDGED_LIMIT_BYTES (16 * MIB)

// A received message and the bytes it borrows, in one allocation for free().
struct packet {
    struct packet *next;
    struct message message;
    uint8_t body[];
};

// A packet that never crossed a link. The payload is copied unless it is NULL, and starts at `body`.
struct packet *packet_from_message(const struct message *message);

// First in, first out. Starts zeroed.
struct packet_queue {
    struct packet *first;
    struct packet *last;
};

void packet_queue_push(struct packet_queue *queue, struct packet *packet);
struct packet *packet_queue_pop(struct packet_queue *queue); // NULL if empty

struct channel;

struct channel_handlers {
    // Takes the packet. A failure closes the channel with that error.
    status (*received)(struct channel *channel, struct packet *packet, struct error *error);
    // The other end left (STATUS_CLOSED), stayed silent (STATUS_TIMEOUT) or broke the protocol. The channel
    // is freed afterwards.
    void (*broken)(struct channel *channel, status cause, const struct error *error);
};

enum channel_state {
    CHANNEL_LINKED,
    CHANNEL_CUT,      // its link is a stand-in that carries nothing
    CHANNEL_RESUMING, // it has a new link, and waits to hear where to go on from
};

struct channel {
    struct channel *next;
    struct link *link;
    const struct channel_handlers *handlers;
    void *owner;
    const char *label; // who is at the other end, for the debug log
    bool closed;
    bool awaits_room; // the hub is watching for POLLOUT

    struct spool outgoing;
    uint64_t due; // the position up to which it is to be sent

    uint8_t header[FRAME_HEADER_BYTES];
    struct packet *incoming; // NULL while the header is being read
    size_t received;         // of either
    uint64_t arrived;        // the position after the last whole message
    uint64_t acknowledged;

    bool is_watched;
    bool is_resumable;
    enum channel_state state;
    struct pulse pulse;
    uint64_t end_at_beat;
    struct address_text name;
    struct error trouble; // why the link was cut, or why the other end gave up; or empty
    bool told_of_trouble;
    bool was_given_up;
    struct redial *redial; // the hub's, at the end that dialled
};

// Queues a message; see message_encode() for the result, which is valid until the next call on the channel.
uint8_t *channel_send(struct channel *channel, const struct message *message);

// Bytes queued and not yet taken by the link, and those kept beyond the limit.
static inline size_t channel_backlog(const struct channel *channel) {
    const struct spool *spool = &channel->outgoing;
    return spool_end(spool) - MIN(spool->sent, spool->released + UNACKNOWLEDGED_LIMIT_BYTES);
}

// Whether the link is refusing bytes that are due.
static inline bool channel_is_blocked(const struct channel *channel) {
    return (channel->state == CHANNEL_LINKED && channel->outgoing.sent < channel->due) ||
           channel->link->holds_bytes;
}

// Whether a new link would help: the old one has ended, or has gone quiet.
static inline bool channel_wants_link(const struct channel *channel) {
    return !channel->closed && channel->is_resumable &&
           (channel->state == CHANNEL_CUT || pulse_is_faint(&channel->pulse));
}

// The rest is for the hub. The first two return whether anything moved.
bool channel_transmit(struct channel *channel);
bool channel_receive(struct channel *channel);
void channel_mark_due(struct channel *channel);

void channel_watch(struct channel *channel, const char *name, int64_t patience_ns);
void channel_tick(struct channel *channel, int64_t now_ns);
void channel_relink(struct channel *channel, struct link *link); // takes the link

// Tells the other end not to wait for us once the link ends, and sends what the link takes at once.
void channel_say_goodbye(struct channel *channel, const char *reason);

// Closes it, and calls `broken`.
void channel_break(struct channel *channel, status cause, const struct error *error);
void channel_hang_up(struct channel *channel);
void channel_free(struct channel *channel);
