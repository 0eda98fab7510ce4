#include "link/redial.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

#include <stdlib.h>
#include <unistd.h>

// A fresh call gets through sooner than one whose first packets were lost.
#define CONNECT_NS SECOND_NS
#define HANDSHAKE_NS (5 * SECOND_NS)

#define FIRST_PAUSE_US 10000
#define LONGEST_PAUSE_US 250000

struct redial {
    struct hub *hub;
    struct channel *channel; // NULL once it is freed
    bool running;
    struct dial dial;
    struct key key;
    struct whereabouts last;   // the address that worked
    struct whereabouts others; // where else the other end said that it listens
};

struct redial *redial_create(struct hub *hub, struct channel *channel, const struct dial *dial) {
    struct redial *self = alloc_zeroed(1, sizeof *self);
    *self = (struct redial){.hub = hub, .channel = channel, .dial = *dial, .key = *dial->key};
    self->dial.key = &self->key;
    self->dial.connect_ns = CONNECT_NS;
    self->last = (struct whereabouts){.address_count = 1, .addresses = {dial->reached}};
    for (size_t i = 0; i < dial->whereabouts->address_count; i++) {
        const struct address *address = &dial->whereabouts->addresses[i];
        if (!address_equal(address, &dial->reached))
            self->others.addresses[self->others.address_count++] = *address;
    }
    return self;
}

static status call(struct redial *self, const struct whereabouts *whereabouts, int64_t patience_ns,
                   struct link **link, struct error *error) {
    self->dial.whereabouts = whereabouts;
    self->dial.deadline_ns = clock_now_ns() + MIN(HANDSHAKE_NS, MAX(patience_ns / 4, CONNECT_NS));
    return handshake_dial(&self->dial, link, error);
}

// Only the address that worked can show a death: the others may lead to another machine.
static struct link *find_link(struct redial *self, int64_t patience_ns, bool *refused, struct error *error) {
    struct link *link = NULL;
    if (call(self, &self->last, patience_ns, &link, error) == STATUS_OK) return link;
    *refused = self->dial.refused;
    struct error ignored;
    if (!self->others.address_count || call(self, &self->others, patience_ns, &link, &ignored) != STATUS_OK)
        return NULL;
    for (size_t i = 0; i < self->others.address_count; i++) {
        struct address *address = &self->others.addresses[i];
        if (address_equal(address, &self->dial.reached)) *address = self->last.addresses[0];
    }
    self->last.addresses[0] = self->dial.reached;
    return link;
}

static bool is_wanted(const struct redial *self) {
    return self->channel && channel_wants_link(self->channel) && !hub_is_halted(self->hub);
}

static void try_once(struct redial *self) {
    int64_t patience_ns = self->channel->pulse.patience_ns;
    bool refused = false;
    struct error error;
    hub_unlock(self->hub);
    struct link *link = find_link(self, patience_ns, &refused, &error);
    hub_lock(self->hub);
    struct channel *channel = self->channel;
    if (!channel) {
        link_close(link);
    } else if (link) {
        // Even if the old link has come back to life: the other end has dropped it by now.
        hub_resume(self->hub, channel, link);
    } else if (refused && channel->state == CHANNEL_CUT) {
        error_format(&error, "%s, and then: %s", channel->trouble.text, error.text);
        channel_break(channel, STATUS_CLOSED, &error);
        hub_notify(self->hub);
    } else {
        LOG_DEBUG("cannot renew the link to %s: %s", channel->name.text, error.text);
    }
}

static void *keep_trying(void *argument) {
    struct redial *self = argument;
    struct hub *hub = self->hub;
    hub_lock(hub);
    for (useconds_t pause_us = FIRST_PAUSE_US; is_wanted(self);
         pause_us = MIN(2 * pause_us, LONGEST_PAUSE_US)) {
        try_once(self);
        hub_unlock(hub);
        usleep(pause_us);
        hub_lock(hub);
    }
    self->running = false;
    if (!self->channel) free(self);
    hub_unlock(hub);
    return NULL;
}

void redial_start(struct redial *redial) {
    if (redial->running) return;
    redial->running = true;
    thread_start(keep_trying, redial);
}

void redial_release(struct redial *redial) {
    if (!redial) return;
    redial->channel = NULL;
    if (!redial->running) free(redial);
}
