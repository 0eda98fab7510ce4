#include "link/channel.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

// How much one turn reads, so that one busy link neither starves the others nor holds the hub's lock for
// long.
#define TURN_BYTES (2 * CHUNK_BYTES)

// A queue that one large message stretched past this is released when it drains.
#define KEPT_QUEUE_BYTES (8 * MIB)

struct packet *packet_from_message(const struct message *message) {
    struct packet *packet = alloc_resized(NULL, sizeof *packet + message->payload_size);
    packet->message = *message;
    packet->message.payload = packet->body;
    if (message->payload) memcpy(packet->body, message->payload, message->payload_size);
    return packet;
}

void packet_queue_push(struct packet_queue *queue, struct packet *packet) {
    packet->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = packet;
    queue->last = packet;
}

struct packet *packet_queue_pop(struct packet_queue *queue) {
    struct packet *packet = queue->first;
    if (packet) queue->first = packet->next;
    return packet;
}

uint8_t *channel_send(struct channel *channel, const struct message *message) {
    struct writer *outgoing = &channel->outgoing;
    if (channel->sent && channel->sent >= channel_backlog(channel)) {
        memmove(outgoing->data, outgoing->data + channel->sent, channel_backlog(channel));
        outgoing->size -= channel->sent;
        channel->due -= channel->sent;
        channel->sent = 0;
    }
    if (!outgoing->size && outgoing->capacity > KEPT_QUEUE_BYTES) writer_free(outgoing);
    size_t before = outgoing->size;
    uint8_t *payload = message_encode(message, outgoing);
    LOG_DEBUG("to %s: %s, %zu bytes", channel->label, message_name(message->type), outgoing->size - before);
    return payload;
}

static void channel_break(struct channel *channel, status cause, const struct error *error) {
    if (channel->closed) return;
    channel->closed = true;
    channel->handlers->broken(channel, cause, error);
}

bool channel_transmit(struct channel *channel) {
    struct link *link = channel->link;
    size_t before = channel->sent;
    bool held = link->holds_bytes;
    for (size_t count = 1; count && !channel->closed && channel_is_blocked(channel);) {
        struct error error;
        const uint8_t *bytes = channel->outgoing.data ? channel->outgoing.data + channel->sent : NULL;
        if (link->methods->write(link, bytes, channel->due - channel->sent, &count, &error) != STATUS_OK) {
            // The other end's last words may say why it left.
            while (channel_receive(channel)) continue;
            channel_break(channel, STATUS_CLOSED, &error);
            return true;
        }
        channel->sent += count;
    }
    return channel->sent != before || (held && !link->holds_bytes);
}

static status receive_some(struct channel *channel, size_t *count, struct error *error) {
    struct link *link = channel->link;
    struct packet *packet = channel->incoming;
    size_t size = packet ? load_fixed(channel->header, FRAME_HEADER_BYTES) : FRAME_HEADER_BYTES;
    uint8_t *bytes = packet ? packet->body : channel->header;
    TRY(link->methods->read(link, bytes + channel->received, size - channel->received, count, error));
    channel->received += *count;
    if (channel->received < size) return STATUS_OK;
    channel->received = 0;
    if (!packet) {
        size = load_fixed(channel->header, FRAME_HEADER_BYTES);
        if (size == 0 || size > MAX_MESSAGE_BYTES) {
            return FAIL(error, STATUS_TOO_LARGE, "a message has %zu bytes; it may have 1 to %zu", size,
                        MAX_MESSAGE_BYTES);
        }
        channel->incoming = alloc_resized(NULL, sizeof *packet + size);
        return STATUS_OK;
    }
    TRY(message_decode(packet->body, size, &packet->message, error));
    channel->incoming = NULL;
    return channel->handlers->received(channel, packet, error);
}

bool channel_receive(struct channel *channel) {
    size_t total = 0;
    for (size_t count = 1; count && total < TURN_BYTES && !channel->closed; total += count) {
        struct error error;
        status result = receive_some(channel, &count, &error);
        if (result != STATUS_OK) {
            channel_break(channel, result, &error);
            return true;
        }
    }
    return total > 0;
}

void channel_hang_up(struct channel *channel) {
    size_t count = 0;
    struct error ignored;
    if (!channel->closed && channel_backlog(channel)) {
        channel->link->methods->write(channel->link, channel->outgoing.data + channel->sent,
                                      channel_backlog(channel), &count, &ignored);
    }
    channel->closed = true;
}

void channel_free(struct channel *channel) {
    link_close(channel->link);
    writer_free(&channel->outgoing);
    free(channel->incoming);
    free(channel);
}
