#include "link/channel.h"

#include "base/clock.h"
#include "base/log.h"
#include "link/rdma/lanes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// How much one turn reads, so that one busy link neither starves the others nor holds the hub's lock for
// long.
#define TURN_BYTES (2 * CHUNK_BYTES)

// This much is acknowledged along with the next message; and this much, at once.
#define WORTH_ACKNOWLEDGING_BYTES (64 * KIB)
#define OVERDUE_BYTES MIB

// A channel that queued less than this between two heartbeats gives its spare memory back.
#define IDLE_BYTES KIB

// A cut that is mended, or found to be a death, within this time needs no line of its own in the log.
#define NOTEWORTHY_NS (500 * MILLISECOND_NS)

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

static void queue_heartbeat(struct channel *channel) {
    struct message heartbeat = {
        .type = MESSAGE_HEARTBEAT,
        .heartbeat = {channel->arrived, (uint64_t)(channel->pulse.patience_ns / MILLISECOND_NS)}};
    message_encode(&heartbeat, spool_tail(&channel->outgoing));
    channel->acknowledged = channel->arrived;
}

static bool owes(const struct channel *channel, uint64_t bytes) {
    return channel->is_resumable && channel->arrived - channel->acknowledged >= bytes;
}

uint8_t *channel_send(struct channel *channel, const struct message *message) {
    if (owes(channel, WORTH_ACKNOWLEDGING_BYTES)) queue_heartbeat(channel);
    struct writer *tail = spool_tail(&channel->outgoing);
    size_t before = tail->size;
    uint8_t *payload = message_encode(message, tail);
    LOG_DEBUG("to %s: %s, %zu bytes", channel->label, message_name(message->type), tail->size - before);
    return payload;
}

void channel_mark_due(struct channel *channel) {
    uint64_t end = spool_end(&channel->outgoing);
    if (channel->due < end) LOG_DEBUG("flush to %s", channel->label);
    channel->due = end;
}

static status write_due(struct channel *channel, struct error *error) {
    struct spool *spool = &channel->outgoing;
    for (size_t count = 1; count && channel_is_blocked(channel);) {
        size_t size = 0;
        const uint8_t *bytes =
            spool_unsent(spool, channel->state == CHANNEL_LINKED ? channel->due : 0, &size);
        status result = channel->link->methods->write(channel->link, bytes, size, &count, error);
        spool->sent += count; // some of what a failing link took may still arrive
        TRY(result);
        if (!channel->is_resumable) spool_release(spool, spool->sent);
    }
    return STATUS_OK;
}

// A link that fails here fails again when it is next read.
static void write_all_queued(struct channel *channel) {
    struct error ignored;
    channel->due = spool_end(&channel->outgoing);
    write_due(channel, &ignored);
}

static void beat(struct channel *channel) {
    channel_mark_due(channel);
    queue_heartbeat(channel);
    channel->due = spool_end(&channel->outgoing);
    channel_transmit(channel);
}

void channel_say_goodbye(struct channel *channel, const char *reason) {
    if (channel->closed) return;
    struct message goodbye = message_with_text(MESSAGE_GOODBYE, reason);
    if (channel->is_watched) message_encode(&goodbye, spool_tail(&channel->outgoing));
    write_all_queued(channel);
}

void channel_hang_up(struct channel *channel) {
    channel_say_goodbye(channel, "");
    channel->closed = true;
}

void channel_break(struct channel *channel, status cause, const struct error *error) {
    if (channel->closed) return;
    channel_hang_up(channel);
    channel->handlers->broken(channel, cause, error);
}

static void replace_link(struct channel *channel, struct link *link, enum channel_state state) {
    link_close(channel->link);
    channel->link = link;
    channel->state = state;
    channel->awaits_room = false;
    free(channel->incoming);
    channel->incoming = NULL;
    channel->received = 0;
}

static void lose_link(struct channel *channel, status cause, const struct error *error) {
    if (channel->closed || channel->state == CHANNEL_CUT) return;
    if (channel->was_given_up) {
        channel_break(channel, STATUS_TIMEOUT, &channel->trouble);
    } else if (!channel->is_resumable) {
        channel_break(channel, cause, error);
    } else {
        LOG_DEBUG("the link to %s is cut: %s", channel->name.text, error->text);
        if (!*channel->trouble.text) channel->trouble = *error;
        replace_link(channel, link_none(), CHANNEL_CUT);
    }
}

// RESUME is no part of the stream. A new link always has room for it.
void channel_relink(struct channel *channel, struct link *link) {
    // Windows and PULLs that are under way belong to the old link's lanes.
    lanes_close(link->lanes);
    link->lanes = NULL;
    replace_link(channel, link, CHANNEL_RESUMING);
    channel->pulse.link_silent_ns = 0;
    struct error error;
    struct message resume = {.type = MESSAGE_RESUME, .resume = {channel->arrived}};
    status result = link_send(link, &resume, 0, &error);
    if (result != STATUS_OK) lose_link(channel, result, &error);
}

static status take_acknowledgement(struct channel *channel, uint64_t position, struct error *error) {
    if (position > channel->outgoing.sent)
        return FAIL(error, STATUS_INVALID, "it acknowledged bytes that were never sent");
    spool_release(&channel->outgoing, position);
    return STATUS_OK;
}

static status resume(struct channel *channel, const struct message *message, struct error *error) {
    if (message->type != MESSAGE_RESUME || message->resume.position < channel->outgoing.released)
        return FAIL(error, STATUS_CLOSED, "the connection broke, and the other end has forgotten it");
    TRY(take_acknowledgement(channel, message->resume.position, error));
    spool_rewind(&channel->outgoing);
    channel->state = CHANNEL_LINKED;
    queue_heartbeat(channel);
    channel->due = spool_end(&channel->outgoing);
    log_line("the link to %s is back, by %s (%s)", channel->name.text, channel->link->name,
             *channel->trouble.text ? channel->trouble.text : "the old one was in doubt");
    *channel->trouble.text = '\0';
    channel->told_of_trouble = false;
    return STATUS_OK;
}

static status take_own_message(struct channel *channel, const struct message *message, struct error *error) {
    if (channel->state == CHANNEL_RESUMING) return resume(channel, message, error);
    switch (message->type) {
    case MESSAGE_HEARTBEAT:
        pulse_keep_pace(&channel->pulse, message->heartbeat.patience_ms);
        return take_acknowledgement(channel, message->heartbeat.position, error);
    case MESSAGE_GOODBYE:
        channel->is_resumable = false;
        channel->was_given_up = message->payload_size > 0;
        message_text(message, channel->trouble.text, sizeof channel->trouble.text);
        return STATUS_OK;
    default:
        return FAIL(error, STATUS_CLOSED, "it tried to resume a link that had ended");
    }
}

static bool is_own_message(const struct channel *channel, enum message_type type) {
    return channel->is_watched && (channel->state == CHANNEL_RESUMING || type == MESSAGE_HEARTBEAT ||
                                   type == MESSAGE_GOODBYE || type == MESSAGE_RESUME);
}

// The header, or the body, is whole.
static status take_part(struct channel *channel, struct error *error) {
    struct packet *packet = channel->incoming;
    size_t size = load_fixed(channel->header, FRAME_HEADER_BYTES);
    channel->received = 0;
    if (!packet) {
        if (size == 0 || size > MAX_MESSAGE_BYTES) {
            return FAIL(error, STATUS_TOO_LARGE, "a message has %zu bytes; it may have 1 to %zu", size,
                        MAX_MESSAGE_BYTES);
        }
        channel->incoming = alloc_resized(NULL, sizeof *packet + size);
        return STATUS_OK;
    }
    TRY(message_decode(packet->body, size, &packet->message, error));
    channel->incoming = NULL;
    if (channel->state == CHANNEL_LINKED) channel->arrived += FRAME_HEADER_BYTES + size;
    if (!is_own_message(channel, packet->message.type))
        return channel->handlers->received(channel, packet, error);
    status result = take_own_message(channel, &packet->message, error);
    free(packet);
    return result;
}

static bool read_turn(struct channel *channel) {
    size_t total = 0;
    for (size_t count = 1; count && total < TURN_BYTES && !channel->closed; total += count) {
        struct packet *packet = channel->incoming;
        size_t size = packet ? load_fixed(channel->header, FRAME_HEADER_BYTES) : FRAME_HEADER_BYTES;
        uint8_t *bytes = (packet ? packet->body : channel->header) + channel->received;
        struct error error;
        status result =
            channel->link->methods->read(channel->link, bytes, size - channel->received, &count, &error);
        if (result != STATUS_OK) {
            lose_link(channel, result, &error);
            return true;
        }
        channel->pulse.heard |= count && channel->state == CHANNEL_LINKED;
        channel->received += count;
        if (channel->received == size) result = take_part(channel, &error);
        if (result != STATUS_OK) channel_break(channel, result, &error);
    }
    return total > 0;
}

bool channel_receive(struct channel *channel) {
    bool moved = read_turn(channel);
    if (owes(channel, OVERDUE_BYTES)) beat(channel);
    return moved;
}

bool channel_transmit(struct channel *channel) {
    if (channel->closed) return false;
    uint64_t before = channel->outgoing.sent;
    bool held = channel->link->holds_bytes;
    struct error error;
    if (write_due(channel, &error) == STATUS_OK)
        return channel->outgoing.sent != before || (held && !channel->link->holds_bytes);
    // The other end's last words may say why it left.
    if (channel->is_resumable && !*channel->trouble.text) channel->trouble = error;
    while (read_turn(channel)) continue;
    lose_link(channel, STATUS_CLOSED, &error);
    return true;
}

void channel_watch(struct channel *channel, const char *name, int64_t patience_ns) {
    channel->is_watched = true;
    channel->is_resumable = !channel->link->is_local;
    channel->pulse = pulse_start(patience_ns, clock_now_ns());
    snprintf(channel->name.text, sizeof channel->name.text, "%s", name);
    queue_heartbeat(channel);
    write_all_queued(channel);
}

static int patience_seconds(const struct channel *channel) {
    return (int)(channel->pulse.patience_ns / SECOND_NS);
}

static const char *trouble_of(const struct channel *channel) {
    return *channel->trouble.text ? channel->trouble.text : "it is frozen, asleep or cut off";
}

static void give_up(struct channel *channel) {
    int seconds = patience_seconds(channel);
    struct error error;
    error_format(&error,
                 "it heard nothing from here for %d s and gave up; set " DEADLINE_VARIABLE
                 " there to wait longer",
                 seconds);
    channel_say_goodbye(channel, error.text);
    channel->closed = true;
    error_format(&error, "no contact for %d s (%s); set " DEADLINE_VARIABLE " to wait longer", seconds,
                 trouble_of(channel));
    channel->handlers->broken(channel, STATUS_TIMEOUT, &error);
}

static void judge_silence(struct channel *channel) {
    const struct pulse *pulse = &channel->pulse;
    bool in_doubt = channel->state != CHANNEL_LINKED || pulse_is_faint(pulse);
    if (channel->was_given_up) {
        channel_break(channel, STATUS_TIMEOUT, &channel->trouble);
    } else if (pulse->silent_ns >= pulse->patience_ns) {
        give_up(channel);
    } else if (!channel->told_of_trouble && in_doubt && pulse->silent_ns >= NOTEWORTHY_NS) {
        log_line("no contact with %s (%s); waiting up to %d s", channel->name.text, trouble_of(channel),
                 patience_seconds(channel));
        channel->told_of_trouble = true;
    } else if (channel->told_of_trouble && !in_doubt) {
        log_line("%s answers again", channel->name.text);
        channel->told_of_trouble = false;
    }
}

void channel_tick(struct channel *channel, int64_t now_ns) {
    if (channel->closed || !channel->is_watched) return;
    if (pulse_tick(&channel->pulse, now_ns)) {
        struct spool *spool = &channel->outgoing;
        if (spool_end(spool) - channel->end_at_beat < IDLE_BYTES) spool_trim(spool);
        channel->end_at_beat = spool_end(spool);
        // Bytes that are waiting to go will do as well.
        if (spool->sent >= channel->due) beat(channel);
    }
    if (!channel->closed) judge_silence(channel);
}

void channel_free(struct channel *channel) {
    link_close(channel->link);
    spool_free(&channel->outgoing);
    free(channel->incoming);
    free(channel);
}
