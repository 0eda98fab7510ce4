#include "client/stream.h"

#include "base/clock.h"
#include "base/log.h"
#include "client/sessions.h"
#include "client/trace.h"

#include <stdlib.h>
#include <string.h>

#define FLUSH_DELAY_NS MILLISECOND_NS

struct pending_reply {
    struct pending_reply *next;
    struct destination destination;
    size_t received_bytes;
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

static uint64_t enqueue(struct remote_device *device, struct message *command,
                        const struct destination *destination) {
    command->device = device->index;
    sessions_ensure(device->remote);
    hub_lock(cluster.hub);
    if (must_hold_back(device)) wait_for_room(device);
    uint64_t ticket = destination ? ++device->requested : 0;
    if (!cluster.failed) {
        if (destination) {
            struct pending_reply *reply = alloc_zeroed(1, sizeof *reply);
            reply->destination = *destination;
            *(device->first_reply ? &device->last_reply->next : &device->first_reply) = reply;
            device->last_reply = reply;
        }
        struct channel *channel = device->remote->channel;
        device->uncredited_bytes += message_cost(command);
        channel_send(channel, command);
        if (channel_backlog(channel) >= CHUNK_BYTES) {
            hub_flush(cluster.hub);
        } else {
            hub_flush_within(cluster.hub, FLUSH_DELAY_NS);
        }
    }
    hub_unlock(cluster.hub);
    return ticket;
}

void stream_send(struct remote_device *device, struct message command) {
    enqueue(device, &command, NULL);
}

uint64_t stream_request(struct remote_device *device, struct message command,
                        struct destination destination) {
    return enqueue(device, &command, &destination);
}

uint64_t stream_request_numbers(struct remote_device *device, struct message command,
                                uint8_t reply[NUMBERS_REPLY_BYTES]) {
    return stream_request(device, command, (struct destination){reply, NUMBERS_REPLY_BYTES, 1, 0});
}

bool stream_await(struct remote_device *device, uint64_t ticket) {
    if (device->received >= ticket) return true;
    LOG_DEBUG("waiting for %s", device->name);
    int64_t start_ns = clock_now_ns();
    hub_lock(cluster.hub);
    while (device->received < ticket && !cluster.failed) hub_wait(cluster.hub, 0, NEVER_NS);
    trace_client_span("wait for reply", device, start_ns);
    hub_unlock(cluster.hub);
    return device->received >= ticket;
}

status stream_accept_reply(struct remote_device *device, const struct message *reply, struct error *error) {
    struct pending_reply *pending = device->first_reply;
    const struct destination *to = pending ? &pending->destination : NULL;
    if (!to || reply->payload_size > to->size * to->count - pending->received_bytes) {
        return FAIL(error, STATUS_INVALID, "it sent a reply that nobody asked for");
    }
    for (size_t at = 0, size = 0; at < reply->payload_size; at += size, pending->received_bytes += size) {
        size_t row = pending->received_bytes / to->size;
        size_t column = pending->received_bytes % to->size;
        size = MIN(to->size - column, reply->payload_size - at);
        memcpy(to->bytes + row * to->stride + column, reply->payload + at, size);
    }
    if (pending->received_bytes == to->size * to->count) {
        device->first_reply = pending->next;
        free(pending);
        device->received++;
    }
    return STATUS_OK;
}

void stream_send_aside(struct remote *remote, const struct message *message) {
    if (!remote->channel) return;
    channel_send(remote->channel, message);
    hub_flush_within(cluster.hub, FLUSH_DELAY_NS);
}
