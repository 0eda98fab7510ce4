#include "link/hub.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/thread.h"
#include "link/redial.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

// Longer than the gaps between a busy thread's waits, and short enough for socket buffers to bridge.
#define TAKEOVER_DELAY_NS (5 * MILLISECOND_NS)

#define CROWDED_NS (500 * MICROSECOND_NS)

enum poller { POLLER_NONE, POLLER_WAITER, POLLER_BACKGROUND };

struct hub {
    pthread_mutex_t lock;
    pthread_cond_t changed; // for waiters, while another thread polls
    pthread_cond_t duty;    // for the background thread, while it does not poll
    struct channel *channels;

    enum poller poller; // at most one thread sleeps in poll(), and owns `watches`
    struct pollfd *watches;
    size_t watch_capacity;
    int wake[2];
    bool woken;

    int sleepers;
    int64_t last_wait_ns;
    int64_t crowded_until_ns;
    int64_t flush_due_ns;
    int64_t tick_due_ns;
    pid_t process; // a forked child must leave its parent's links alone
    bool parked;   // the background thread wants to hear when the last sleeper leaves
    atomic_bool halted;
};

void hub_lock(struct hub *hub) {
    pthread_mutex_lock(&hub->lock);
}

void hub_unlock(struct hub *hub) {
    pthread_mutex_unlock(&hub->lock);
}

static void wake_poller(struct hub *hub) {
    if (hub->poller == POLLER_NONE || hub->woken) return;
    hub->woken = descriptor_send(hub->wake[1], "", 1, -1);
}

// Whoever is responsible for the links must look at them again.
static void rouse(struct hub *hub) {
    wake_poller(hub);
    if (hub->poller == POLLER_NONE) pthread_cond_signal(&hub->duty);
}

void hub_notify(struct hub *hub) {
    pthread_cond_broadcast(&hub->changed);
    if (hub->poller == POLLER_WAITER) wake_poller(hub);
}

static bool any_blocked(const struct hub *hub) {
    for (const struct channel *channel = hub->channels; channel; channel = channel->next) {
        if (!channel->closed && channel_is_blocked(channel)) return true;
    }
    return false;
}

// Whether a channel is blocked without the poller knowing.
static bool any_newly_blocked(const struct hub *hub) {
    for (const struct channel *channel = hub->channels; channel; channel = channel->next) {
        if (!channel->closed && channel_is_blocked(channel) && !channel->awaits_room) return true;
    }
    return false;
}

// The background thread must look at its timers again.
static void reschedule(struct hub *hub) {
    pthread_cond_signal(&hub->duty);
    if (hub->poller == POLLER_BACKGROUND) wake_poller(hub);
}

// After anything that may have cost a channel its link, or changed its pace.
static void review(struct hub *hub) {
    for (struct channel *channel = hub->channels; channel; channel = channel->next) {
        if (channel->closed || !channel->is_watched) continue;
        if (hub->halted && channel->state == CHANNEL_CUT) {
            channel_break(channel, STATUS_CLOSED, &channel->trouble);
        } else if (channel->redial && channel_wants_link(channel)) {
            redial_start(channel->redial);
        }
        if (pulse_due_ns(&channel->pulse) < hub->tick_due_ns) {
            hub->tick_due_ns = pulse_due_ns(&channel->pulse);
            reschedule(hub);
        }
    }
}

static bool transmit_all(struct hub *hub) {
    bool moved = false;
    for (struct channel *channel = hub->channels; channel; channel = channel->next) {
        moved |= channel_transmit(channel);
    }
    return moved;
}

static void mark_all_due(struct hub *hub) {
    hub->flush_due_ns = NEVER_NS;
    for (struct channel *channel = hub->channels; channel; channel = channel->next) channel_mark_due(channel);
}

void hub_flush(struct hub *hub) {
    mark_all_due(hub);
    if (transmit_all(hub)) {
        review(hub);
        hub_notify(hub);
    }
    if (any_blocked(hub)) rouse(hub);
}

void hub_flush_within(struct hub *hub, int64_t delay_ns) {
    int64_t due_ns = clock_now_ns() + delay_ns;
    if (hub->flush_due_ns <= due_ns) return;
    hub->flush_due_ns = due_ns;
    reschedule(hub);
}

// One turn for every channel. Returns whether anything moved.
static bool pump(struct hub *hub) {
    bool moved = transmit_all(hub);
    for (struct channel *channel = hub->channels; channel; channel = channel->next) {
        moved |= channel_receive(channel);
    }
    if (moved) review(hub);
    for (struct channel **place = &hub->channels; *place;) {
        struct channel *channel = *place;
        if (channel->closed) {
            *place = channel->next;
            redial_release(channel->redial);
            channel_free(channel);
        } else {
            place = &channel->next;
        }
    }
    if (moved) {
        pthread_cond_broadcast(&hub->changed);
        wake_poller(hub); // what it is watching for may be out of date
    }
    return moved;
}

// What has arrived is read first, so that nobody is called silent who has spoken.
static void tick(struct hub *hub, int64_t now_ns) {
    pump(hub);
    hub->tick_due_ns = NEVER_NS;
    for (struct channel *channel = hub->channels; channel; channel = channel->next)
        channel_tick(channel, now_ns);
    review(hub);
    hub_notify(hub);
}

static void poll_links(struct hub *hub, enum poller poller, int64_t deadline_ns) {
    size_t count = 1;
    for (struct channel *channel = hub->channels; channel; channel = channel->next) count++;
    if (count > hub->watch_capacity) {
        hub->watches = alloc_resized(hub->watches, count * sizeof *hub->watches);
        hub->watch_capacity = count;
    }
    struct pollfd *watch = hub->watches;
    *watch++ = (struct pollfd){.fd = hub->wake[0], .events = POLLIN};
    bool ready = false;
    for (struct channel *channel = hub->channels; channel; channel = channel->next) {
        channel->awaits_room = channel_is_blocked(channel);
        short events = channel->awaits_room ? POLLIN | POLLOUT : POLLIN;
        ready |= channel->link->methods->arm(channel->link, events, watch++) || channel->closed;
    }
    hub->poller = poller;
    hub_unlock(hub);
    poll(hub->watches, count, ready ? 0 : clock_timeout_ms(deadline_ns));
    hub_lock(hub);
    hub->poller = POLLER_NONE;
    char byte = 0;
    if (hub->woken) hub->woken = !descriptor_receive(hub->wake[0], &byte, 1, NULL);
    pthread_cond_broadcast(&hub->changed); // another waiter may have to poll now
}

static void sleep_until(struct hub *hub, int64_t deadline_ns) {
    hub->sleepers++;
    if (hub->poller == POLLER_NONE) {
        poll_links(hub, POLLER_WAITER, deadline_ns);
        pump(hub);
    } else {
        if (hub->poller == POLLER_BACKGROUND || any_newly_blocked(hub)) wake_poller(hub);
        condition_wait_until(&hub->changed, &hub->lock, deadline_ns);
    }
    if (--hub->sleepers == 0 && hub->parked) pthread_cond_signal(&hub->duty);
}

// Whoever we wait for may need this core. If a busy program takes it instead, it keeps it for a whole time
// slice, whereas a sleeper is let back in at once; so spinning is then given up for a while.
static void give_way(struct hub *hub) {
    int64_t start_ns = clock_now_ns();
    hub_unlock(hub);
    sched_yield();
    int64_t away_ns = clock_now_ns() - start_ns;
    hub_lock(hub);
    if (away_ns > CROWDED_NS) hub->crowded_until_ns = start_ns + MIN(20 * away_ns, 100 * MILLISECOND_NS);
}

void hub_wait(struct hub *hub, int64_t spin_until_ns, int64_t deadline_ns) {
    mark_all_due(hub);
    hub->last_wait_ns = clock_now_ns();
    if (pump(hub)) {
        if (any_blocked(hub)) rouse(hub);
    } else if (hub->last_wait_ns < spin_until_ns && hub->last_wait_ns >= hub->crowded_until_ns) {
        give_way(hub);
    } else if (hub->halted && hub->last_wait_ns >= hub->tick_due_ns) {
        tick(hub, hub->last_wait_ns);
    } else {
        sleep_until(hub, hub->halted ? MIN(deadline_ns, hub->tick_due_ns) : deadline_ns);
        hub->last_wait_ns = clock_now_ns();
    }
}

static int64_t next_timer_ns(const struct hub *hub) {
    return MIN(hub->flush_due_ns, hub->tick_due_ns);
}

static void *background(void *argument) {
    struct hub *hub = argument;
    hub_lock(hub);
    while (!hub->halted) {
        int64_t now_ns = clock_now_ns();
        int64_t takeover_ns = any_blocked(hub) ? 0 : hub->last_wait_ns + TAKEOVER_DELAY_NS;
        if (now_ns >= hub->flush_due_ns) {
            hub_flush(hub);
        } else if (now_ns >= hub->tick_due_ns) {
            tick(hub, now_ns);
        } else if (hub->sleepers || now_ns < takeover_ns) {
            hub->parked = now_ns >= takeover_ns;
            condition_wait_until(&hub->duty, &hub->lock,
                                 MIN(next_timer_ns(hub), hub->parked ? NEVER_NS : takeover_ns));
            hub->parked = false;
        } else {
            pump(hub);
            poll_links(hub, POLLER_BACKGROUND, next_timer_ns(hub));
        }
    }
    hub_unlock(hub);
    // To end would run OpenSSL's destructors for this thread, while exit() may be cleaning that library up.
    thread_sleep_forever();
}

status hub_create(struct hub **hub, struct error *error) {
    int wake[2];
    TRY(descriptor_pair(wake, error));
    *hub = alloc_zeroed(1, sizeof **hub);
    **hub = (struct hub){
        .wake = {wake[0], wake[1]}, .flush_due_ns = NEVER_NS, .tick_due_ns = NEVER_NS, .process = getpid()};
    pthread_mutex_init(&(*hub)->lock, NULL);
    pthread_cond_init(&(*hub)->changed, NULL);
    pthread_cond_init(&(*hub)->duty, NULL);
    thread_start(background, *hub);
    return STATUS_OK;
}

struct channel *hub_attach(struct hub *hub, struct link *link, const struct channel_handlers *handlers,
                           void *owner, const char *label) {
    struct channel *channel = alloc_zeroed(1, sizeof *channel);
    *channel = (struct channel){
        .next = hub->channels, .link = link, .handlers = handlers, .owner = owner, .label = label};
    hub->channels = channel;
    rouse(hub);
    return channel;
}

void hub_watch(struct hub *hub, struct channel *channel, const char *name, int64_t patience_ns,
               const struct dial *dial) {
    channel_watch(channel, name, patience_ns);
    if (dial && channel->is_resumable) channel->redial = redial_create(hub, channel, dial);
    review(hub);
}

void hub_resume(struct hub *hub, struct channel *channel, struct link *link) {
    if (channel->closed || !channel->is_resumable) {
        link_close(link);
        return;
    }
    channel_relink(channel, link);
    rouse(hub);
}

void hub_say_goodbye(struct hub *hub) {
    for (struct channel *channel = hub->channels; channel; channel = channel->next) {
        channel_say_goodbye(channel, "");
        link_linger(channel->link);
    }
}

// The channel is freed by the next pump, since a handler may be calling from inside a walk of the list.
void hub_detach(struct hub *hub, struct channel *channel) {
    channel_hang_up(channel);
    rouse(hub);
}

void hub_halt(struct hub *hub) {
    if (hub->process != getpid()) return;
    hub->halted = true;
    // Once the lock has been free, the thread is asleep. The wait is bounded because exit() may have
    // been called from a signal handler, on a thread that holds the lock.
    for (int tries = 0; tries < 100; tries++) {
        if (pthread_mutex_trylock(&hub->lock) == 0) {
            hub_say_goodbye(hub);
            hub_unlock(hub);
            return;
        }
        usleep(1000);
    }
}

bool hub_is_halted(const struct hub *hub) {
    return hub->halted;
}
