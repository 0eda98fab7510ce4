// A channel carries messages over a link: it queues what is sent, and cuts what arrives into packets.
// It never blocks and takes no lock; a hub drives it.
#pragma once

#include "link/link.h"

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
    // The link broke, or broke the protocol. The channel is freed afterwards.
    void (*broken)(struct channel *channel, status cause, const struct error *error);
};

struct channel {
    struct channel *next;
    struct link *link;
    const struct channel_handlers *handlers;
    void *owner;
    const char *label; // who is at the other end, for the debug log
    bool closed;

    struct writer outgoing; // sent up to `sent`; due up to `due`
    size_t sent;
    size_t due;

    uint8_t header[FRAME_HEADER_BYTES];
    struct packet *incoming; // NULL while the header is being read
    size_t received;
};

// Queues a message; see message_encode() for the result, which is valid until the next call on the channel.
uint8_t *channel_send(struct channel *channel, const struct message *message);

// Bytes queued and not yet taken by the link.
static inline size_t channel_backlog(const struct channel *channel) {
    return channel->outgoing.size - channel->sent;
}

// Whether the link is refusing bytes that are due.
static inline bool channel_is_blocked(const struct channel *channel) {
    return channel->sent < channel->due || channel->link->holds_bytes;
}

// For the hub. The first two return whether anything moved, and call `broken` when the link fails.
bool channel_transmit(struct channel *channel);
bool channel_receive(struct channel *channel);
void channel_hang_up(struct channel *channel);
void channel_free(struct channel *channel);
