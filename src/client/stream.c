#include "client/stream.h"

#include "base/clock.h"
#include "base/log.h"
#include "client/sessions.h"
#include "client/trace.h"

#include <stdlib.h>
#include <string.h>

#define FLUSH_DELAY_NS MILLISECOND_NS

// It is on its device's list until it has all been delivered.
struct pending_reply {
    struct pending_reply *next;
    struct destination destination; // `bytes` is NULL if it is no longer wanted
    uint64_t ticket;
    size_t received_bytes;
    size_t delivered_bytes;
    struct packet_queue held;
};

static bool must_hold_back(const struct remote_device *device) {
    return !cluster.failed && (device->uncredited_bytes >= COMMAND_WINDOW_BYTES ||
                               channel_backlog(device->remote->channel) > BACKLOG_LIMIT_BYTES);
}

static void wait_for_room(const struct remote_device *device) {
    int64_t start_ns = clock_now_ns();
    while (must_hold_back(device)) hub_wait(cluster.hub, 0, NEVER_NS);
    trace_client_span("wait to send", device, start_ns);
}

uint64_t stream_post(struct remote_device *device, struct message command, struct destination destination) {
    command.device = device->index;
    hub_lock(cluster.hub);
    if (must_hold_back(device)) wait_for_room(device);
    uint64_t ticket = destination.size ? ++device->requested : 0;
    if (!cluster.failed) {
        if (ticket) {
            struct pending_reply *reply = alloc_zeroed(1, sizeof *reply);
            reply->destination = destination;
            reply->ticket = ticket;
            if (!device->next_reply) device->next_reply = reply;
            *(device->first_reply ? &device->last_reply->next : &device->first_reply) = reply;
            device->last_reply = reply;
        }
        struct channel *channel = device->remote->channel;
        device->uncredited_bytes += message_cost(&command);
        channel_send(channel, &command);
        if (channel_backlog(channel) >= CHUNK_BYTES) {
            hub_flush(cluster.hub);
        } else {
            hub_flush_within(cluster.hub, FLUSH_DELAY_NS);
        }
    }
    hub_unlock(cluster.hub);
    return ticket;
}

// Writes have been checked against the uploads byte by byte.
static bool may_pass_uploads(enum message_type type) {
    return type == MESSAGE_ALLOCATE || type == MESSAGE_USAGE || type == MESSAGE_INIT_TENSOR ||
           type == MESSAGE_MEMORY || type == MESSAGE_FENCE || type == MESSAGE_WRITE ||
           type == MESSAGE_WRITE_PACKED;
}

uint64_t stream_request(struct remote_device *device, struct message command,
                        struct destination destination) {
    if (!may_pass_uploads(command.type)) uploads_settle(device);
    sessions_ensure(device->remote);
    return stream_post(device, command, destination);
}

void stream_send(struct remote_device *device, struct message command) {
    stream_request(device, command, NO_REPLY);
}

uint64_t stream_request_numbers(struct remote_device *device, struct message command,
                                uint8_t reply[NUMBERS_REPLY_BYTES]) {
    return stream_request(device, command, destination_of(reply, NUMBERS_REPLY_BYTES));
}

bool stream_await(struct remote_device *device, uint64_t ticket) {
    if (device->received >= ticket) return true;
    LOG_DEBUG("waiting for %s", device->name);
    int64_t start_ns = clock_now_ns();
    cluster_depth++;
    hub_lock(cluster.hub);
    while (device->received < ticket && !cluster.failed) hub_wait(cluster.hub, 0, NEVER_NS);
    trace_client_span("wait for reply", device, start_ns);
    hub_unlock(cluster.hub);
    cluster_depth--;
    return device->received >= ticket;
}

static void deliver_held(struct pending_reply *reply) {
    const struct destination *to = &reply->destination;
    while (!to->claimant && reply->held.first) {
        struct packet *packet = packet_queue_pop(&reply->held);
        const struct message *message = &packet->message;
        for (size_t at = 0, size = 0; at < message->payload_size;
             at += size, reply->delivered_bytes += size) {
            size_t row = reply->delivered_bytes / to->size;
            size_t column = reply->delivered_bytes % to->size;
            size = MIN(to->size - column, message->payload_size - at);
            if (to->bytes) memcpy(to->bytes + row * to->stride + column, message->payload + at, size);
        }
        free(packet);
    }
}

static void remove_delivered(struct remote_device *device) {
    for (struct pending_reply **place = &device->first_reply; *place != device->next_reply;) {
        struct pending_reply *reply = *place;
        if (reply->held.first) {
            place = &reply->next;
            if (!device->next_reply) device->last_reply = reply;
        } else {
            *place = reply->next;
            free(reply);
        }
    }
}

void stream_claim(struct remote_device *device, uint64_t claimant, uint64_t ticket, bool wanted) {
    cluster_depth++;
    hub_lock(cluster.hub);
    for (struct pending_reply *reply = device->first_reply; reply && reply->ticket <= ticket;
         reply = reply->next) {
        if (reply->destination.claimant != claimant) continue;
        reply->destination.claimant = 0;
        if (!wanted) reply->destination.bytes = NULL;
        deliver_held(reply);
    }
    remove_delivered(device);
    hub_unlock(cluster.hub);
    cluster_depth--;
}

status stream_accept_reply(struct remote_device *device, struct packet **packet, struct error *error) {
    struct pending_reply *reply = device->next_reply;
    size_t left = reply ? reply->destination.size * reply->destination.count - reply->received_bytes : 0;
    size_t size = (*packet)->message.payload_size;
    if (!size || size > left) return FAIL(error, STATUS_INVALID, "it sent a reply that nobody asked for");
    reply->received_bytes += size;
    packet_queue_push(&reply->held, *packet);
    *packet = NULL;
    deliver_held(reply);
    if (size < left) return STATUS_OK;
    device->next_reply = reply->next;
    if (!reply->held.first) remove_delivered(device);
    device->received++;
    return STATUS_OK;
}

// The PULL that the worker is running is the oldest command that it has yet to answer.
status stream_send_window(struct remote_device *device, struct error *error) {
    struct destination *pull = device->next_reply ? &device->next_reply->destination : NULL;
    if (!pull || !pull->window) return FAIL(error, STATUS_INVALID, "it asked for a window that is not open");
    stream_send_aside(device->remote, &(struct message){.type = MESSAGE_WINDOW,
                                                        .device = device->index,
                                                        .payload = pull->window,
                                                        .payload_size = pull->window_bytes});
    pull->window = NULL;
    return STATUS_OK;
}

void stream_send_aside(struct remote *remote, const struct message *message) {
    if (!remote->channel) return;
    channel_send(remote->channel, message);
    hub_flush_within(cluster.hub, FLUSH_DELAY_NS);
}
