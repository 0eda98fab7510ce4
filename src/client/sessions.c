#include "client/sessions.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "client/failure.h"
#include "client/inbox.h"
#include "client/stream.h"
#include "client/trace.h"
#include "link/control.h"

#include <string.h>

#define CONTROL_TIMEOUT_NS (10 * SECOND_NS)
#define SESSION_TIMEOUT_NS (60 * SECOND_NS) // a GPU driver can be this slow to start

// llama.cpp asks about a device, and allocates and frees on it, several times before it settles.
#define LINGER_NS (2 * SECOND_NS)

static pthread_cond_t idle = PTHREAD_COND_INITIALIZER;

static status call_supervisor(struct control *control, const struct remote *remote,
                              struct description *description, struct error *error) {
    return control_open(control, &remote->address, &cluster.key, clock_now_ns() + CONTROL_TIMEOUT_NS,
                        description, error);
}

status sessions_describe(struct remote *remote, struct error *error) {
    struct control control = {0};
    status result = call_supervisor(&control, remote, &remote->description, error);
    control_close(&control);
    return result;
}

// The worker may have been restarted since the program learnt of its devices.
static bool still_matches(const struct description *known, const struct description *current) {
    bool matches = known->device_count == current->device_count &&
                   memcmp(&known->vocabulary, &current->vocabulary, sizeof known->vocabulary) == 0;
    for (size_t i = 0; matches && i < known->device_count; i++) {
        matches = strcmp(known->devices[i].name, current->devices[i].name) == 0 &&
                  known->devices[i].alignment == current->devices[i].alignment;
    }
    return matches;
}

static status open_link(struct remote *remote, struct control *control, struct link **link,
                        struct error *error) {
    struct description description;
    TRY(call_supervisor(control, remote, &description, error));
    if (!still_matches(&remote->description, &description)) {
        return FAIL(error, STATUS_INVALID, "it was restarted with other devices or another ggml");
    }
    struct message message = {.type = MESSAGE_OPEN};
    struct dial *dial = &control->dial;
    TRY(link_send(control->link, &message, dial->deadline_ns, error));
    TRY(link_receive(control->link, MESSAGE_TICKET, &message, &control->storage, dial->deadline_ns, error));
    TRY(ticket_decode(message.payload, message.payload_size, &remote->ticket, error));
    // We go the way the user named.
    struct whereabouts *announced = &remote->ticket.whereabouts;
    control->whereabouts.addresses[0] = dial->reached;
    memcpy(control->whereabouts.local_name, announced->local_name, sizeof announced->local_name);
    whereabouts_add_reached(announced, &dial->reached);
    dial->preamble.purpose = PURPOSE_CLIENT;
    memcpy(dial->preamble.session, remote->ticket.session, SESSION_ID_BYTES);
    dial->key = &remote->ticket.key;
    dial->transport = cluster.transport;
    dial->deadline_ns = clock_now_ns() + SESSION_TIMEOUT_NS;
    return handshake_dial(dial, link, error);
}

static void open_session(struct remote *remote) {
    struct control control = {0};
    struct link *link = NULL;
    struct error error;
    status result = open_link(remote, &control, &link, &error);
    control_close(&control);
    if (result != STATUS_OK) {
        failure_raise(remote, error.text);
        return;
    }
    LOG_DEBUG("linked to %s by %s", remote->name.text, link->name);
    hub_lock(cluster.hub);
    if (cluster.failed) {
        link_close(link);
    } else {
        remote->channel = hub_attach(cluster.hub, link, &inbox_handlers, remote, remote->name.text);
        channel_send(remote->channel,
                     &(struct message){.type = MESSAGE_START, .start = {remote->first_rank, trace_is_on()}});
        remote->has_session = true;
        remote->is_local = link->is_local;
    }
    hub_unlock(cluster.hub);
    sessions_note_idle();
    if (remote->has_session && trace_is_on()) trace_align_clock(remote);
}

bool sessions_ensure(struct remote *remote) {
    if (!remote->has_session && !cluster.failed) open_session(remote);
    remote->last_used_ns = clock_now_ns();
    return !cluster.failed;
}

void sessions_note_idle(void) {
    pthread_cond_signal(&idle);
}

// Once every stream that deals with this worker has drained, nothing is on its way to or from it.
static void drain_around(const struct remote *remote) {
    uint8_t replies[MAX_DEVICES][NUMBERS_REPLY_BYTES];
    uint64_t tickets[MAX_DEVICES] = {0};
    for (size_t rank = 0; rank < cluster.device_count; rank++) {
        struct remote_device *device = &cluster.devices[rank];
        if (!remote->routed[device->remote->first_rank]) continue;
        int64_t last_used_ns = device->remote->last_used_ns;
        tickets[rank] =
            stream_request_numbers(device, (struct message){.type = MESSAGE_FENCE}, replies[rank]);
        device->remote->last_used_ns = last_used_ns;
    }
    for (size_t rank = 0; rank < cluster.device_count; rank++)
        stream_await(&cluster.devices[rank], tickets[rank]);
}

static void close_session(struct remote *remote) {
    drain_around(remote);
    struct remote_device *devices = &cluster.devices[remote->first_rank];
    for (size_t i = 0; i < remote->description.device_count; i++)
        stream_await(&devices[i], devices[i].requested);
    hub_lock(cluster.hub);
    if (remote->channel) hub_detach(cluster.hub, remote->channel);
    remote->channel = NULL;
    for (size_t i = 0; i < remote->description.device_count; i++) {
        devices[i].uncredited_bytes = 0;
        shadows_clear(&devices[i].shadows);
    }
    hub_unlock(cluster.hub);
    remote->has_session = false;
    memset(remote->routed, 0, sizeof remote->routed);
    for (size_t i = 0; i < cluster.remote_count; i++) cluster.remotes[i].routed[remote->first_rank] = false;
    LOG_DEBUG("closed the session on %s, which held nothing", remote->name.text);
}

static void *reap(void *unused) {
    (void)unused;
    cluster_lock();
    while (!cluster.failed && !hub_is_halted(cluster.hub)) {
        struct remote *oldest = NULL;
        for (size_t i = 0; i < cluster.remote_count; i++) {
            struct remote *remote = &cluster.remotes[i];
            if (!remote->has_session || remote->buffer_count) continue;
            if (!oldest || remote->last_used_ns < oldest->last_used_ns) oldest = remote;
        }
        if (oldest && clock_now_ns() >= oldest->last_used_ns + LINGER_NS) {
            close_session(oldest);
        } else {
            condition_wait_until(&idle, &cluster.order, oldest ? oldest->last_used_ns + LINGER_NS : NEVER_NS);
        }
    }
    cluster_unlock();
    return NULL;
}

void sessions_start_reaper(void) {
    thread_start(reap, NULL);
}
