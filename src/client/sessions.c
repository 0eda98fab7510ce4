#include "client/sessions.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "client/failure.h"
#include "client/inbox.h"
#include "client/stream.h"
#include "client/trace.h"
#include "link/control.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CONTROL_TIMEOUT_NS (10 * SECOND_NS)
#define RETRY_PAUSE_US 250000

// A session that ends this often before it can be reached is crashing.
#define MAX_STARTS 3

// llama.cpp asks about a device, and allocates and frees on it, several times before it settles.
#define LINGER_NS (2 * SECOND_NS)

static pthread_cond_t idle = PTHREAD_COND_INITIALIZER;

// One try at opening a session.
struct opening {
    struct control control;
    struct description description;
    bool has_ticket;
};

// Sets `remote->opening`, also on failure.
static status call_supervisor(struct remote *remote, int64_t deadline_ns, struct error *error) {
    struct opening *opening = remote->opening = alloc_zeroed(1, sizeof *opening);
    return control_open(&opening->control, &remote->address, &cluster.key, deadline_ns, &opening->description,
                        error);
}

status sessions_describe(struct remote *remote, struct error *error) {
    TRY(call_supervisor(remote, clock_now_ns() + CONTROL_TIMEOUT_NS, error));
    remote->description = remote->opening->description;
    return STATUS_OK;
}

// The worker may have been restarted since the program learnt of its devices.
static bool still_matches(const struct description *known, const struct description *current) {
    bool matches =
        known->device_count == current->device_count &&
        strcmp(known->ggml_version, current->ggml_version) == 0 &&
        memcmp(&known->vocabulary, &current->vocabulary, offsetof(struct vocabulary, version_order)) == 0;
    for (size_t i = 0; matches && i < known->device_count; i++) {
        matches = strcmp(known->devices[i].name, current->devices[i].name) == 0 &&
                  known->devices[i].alignment == current->devices[i].alignment;
    }
    return matches;
}

static status open_link(struct remote *remote, int64_t deadline_ns, struct link **link, struct error *error) {
    int64_t control_deadline_ns = MIN(deadline_ns, clock_now_ns() + CONTROL_TIMEOUT_NS);
    if (!remote->opening) TRY(call_supervisor(remote, control_deadline_ns, error));
    struct control *control = &remote->opening->control;
    control->dial.deadline_ns = control_deadline_ns;
    if (!still_matches(&remote->description, &remote->opening->description)) {
        return FAIL(error, STATUS_INVALID, "it was restarted with other devices or another ggml");
    }
    struct message message = {.type = MESSAGE_OPEN};
    struct dial *dial = &control->dial;
    TRY(link_send(control->link, &message, dial->deadline_ns, error));
    TRY(link_receive(control->link, MESSAGE_TICKET, &message, &control->storage, dial->deadline_ns, error));
    TRY(ticket_decode(message.payload, message.payload_size, &remote->ticket, error));
    remote->opening->has_ticket = true;
    // We go the way the user named.
    struct whereabouts *announced = &remote->ticket.whereabouts;
    control->whereabouts.addresses[0] = dial->reached;
    memcpy(control->whereabouts.local_name, announced->local_name, sizeof announced->local_name);
    whereabouts_add_reached(announced, &dial->reached);
    dial->preamble.purpose = PURPOSE_CLIENT;
    dial->preamble.attempt = WATCHED_LINK;
    memcpy(dial->preamble.session, remote->ticket.session, SESSION_ID_BYTES);
    dial->key = &remote->ticket.key;
    dial->transport = cluster.transport;
    dial->deadline_ns = deadline_ns; // a GPU driver can be slow to start
    return handshake_dial(dial, link, error);
}

static void end_opening(struct remote *remote) {
    control_close(&remote->opening->control);
    free(remote->opening);
    remote->opening = NULL;
}

// The worker has answered before, so a broken or silent connection is waited out like any later cut.
static status open_patiently(struct remote *remote, struct link **link, struct error *error) {
    int64_t deadline_ns = clock_now_ns() + cluster.patience_ns;
    for (unsigned tries = 0, starts = 0;; tries++) {
        status result = open_link(remote, deadline_ns, link, error);
        bool may_pass = result == STATUS_CLOSED || result == STATUS_TIMEOUT || result == STATUS_SYSTEM;
        starts += remote->opening->has_ticket;
        if (!may_pass || remote->opening->control.dial.refused || starts == MAX_STARTS || cluster.failed)
            return result;
        if (clock_now_ns() >= deadline_ns) {
            return FAIL(error, result, "no contact for %d s (%s); set " DEADLINE_VARIABLE " to wait longer",
                        (int)(cluster.patience_ns / SECOND_NS), error->text);
        }
        LOG_DEBUG("cannot open a session on %s yet: %s", remote->name.text, error->text);
        end_opening(remote);
        // The first try may only have found that the worker had closed the connection that described it.
        if (tries) usleep(RETRY_PAUSE_US);
    }
}

static void open_session(struct remote *remote) {
    struct link *link = NULL;
    struct error error;
    if (open_patiently(remote, &link, &error) != STATUS_OK) {
        end_opening(remote);
        failure_raise(remote, error.text);
        return;
    }
    LOG_DEBUG("linked to %s by %s", remote->name.text, link->name);
    hub_lock(cluster.hub);
    if (cluster.failed) {
        link_close(link);
    } else {
        remote->channel = hub_attach(cluster.hub, link, &inbox_handlers, remote, remote->name.text);
        hub_watch(cluster.hub, remote->channel, remote->name.text, cluster.patience_ns,
                  &remote->opening->control.dial);
        channel_send(remote->channel,
                     &(struct message){.type = MESSAGE_START, .start = {remote->first_rank, trace_is_on()}});
        remote->has_session = true;
        remote->is_local = link->is_local;
    }
    hub_unlock(cluster.hub);
    end_opening(remote);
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
