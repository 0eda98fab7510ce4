#include "client/inbox.h"

#include "client/failure.h"
#include "client/stream.h"
#include "client/trace.h"

#include <stdlib.h>

// For workers that cannot reach each other. Their own credits bound what piles up here.
static status relay(const struct remote *remote, const struct message *message, struct error *error) {
    if (message->peer.to >= cluster.device_count || message->peer.from >= cluster.device_count ||
        cluster.devices[message->peer.from].remote != remote) {
        return FAIL(error, STATUS_INVALID, "it sent data between devices that do not exist");
    }
    struct channel *onward = cluster.devices[message->peer.to].remote->channel;
    if (onward) channel_send(onward, message);
    hub_flush_within(cluster.hub, 0);
    return STATUS_OK;
}

static void note_dial(struct remote *remote, const struct message *message) {
    struct dial_report *report = &remote->dials[message->dialed.rank % MAX_DEVICES];
    if (report->attempt != message->dialed.attempt) return; // too late
    report->arrived = true;
    report->linked = message->dialed.linked;
    message_text(message, report->text, sizeof report->text);
}

// Sets `*packet` to NULL if it is kept.
static status dispatch(struct remote *remote, struct packet **packet, struct error *error) {
    const struct message *message = &(*packet)->message;
    if (message->device >= remote->description.device_count) {
        return FAIL(error, STATUS_INVALID, "it named a device that it does not have");
    }
    struct remote_device *device = &cluster.devices[remote->first_rank + message->device];
    switch (message->type) {
    case MESSAGE_REPLY:
        return stream_accept_reply(device, packet, error);
    case MESSAGE_UNPULLED:
        return stream_send_window(device, error);
    case MESSAGE_CREDIT:
        device->uncredited_bytes -= MIN(device->uncredited_bytes, message->credit.bytes);
        return STATUS_OK;
    case MESSAGE_ANSWER:
        remote->answer = (struct answer){message->answer.supported != 0, message->answer.alloc_size};
        remote->answered = true;
        return STATUS_OK;
    case MESSAGE_DIALED:
        note_dial(remote, message);
        return STATUS_OK;
    case MESSAGE_PEER_DATA:
    case MESSAGE_PEER_CREDIT:
        return relay(remote, message, error);
    case MESSAGE_SPAN:
        trace_worker_span(device, message);
        return STATUS_OK;
    case MESSAGE_FAILURE:
        message_text(message, error->text, sizeof error->text);
        return STATUS_DENIED;
    default:
        return FAIL(error, STATUS_INVALID, "it sent an unexpected %s message", message_name(message->type));
    }
}

static status received(struct channel *channel, struct packet *packet, struct error *error) {
    status result = dispatch(channel->owner, &packet, error);
    free(packet);
    return result;
}

static void broken(struct channel *channel, status cause, const struct error *error) {
    struct remote *remote = channel->owner;
    remote->channel = NULL;
    struct error explained = *error;
    if (cause == STATUS_CLOSED) error_format(&explained, "%s; it stopped or crashed", error->text);
    failure_raise_locked(remote, explained.text);
}

const struct channel_handlers inbox_handlers = {received, broken};
