// A hub drives all of a process's channels under one lock, which also guards whatever their handlers touch.
//
// A thread that waits for a message reads the links itself, so the message costs no hand-over between
// threads. When nobody has waited for a few milliseconds, or output is blocked, a background thread takes
// over: computing never stops a link.
//
// Every call but hub_create(), hub_lock() and hub_halt() needs the lock. Handlers run with it held, on
// whichever thread is driving, and must not wait. A hub lasts as long as its process.
#pragma once

#include "link/channel.h"

// A sender of bulk data waits while its channel's backlog is above this.
#define BACKLOG_LIMIT_BYTES (2 * CHUNK_BYTES)

struct dial;
struct hub;

MUST_CHECK status hub_create(struct hub **hub, struct error *error);

void hub_lock(struct hub *hub);
void hub_unlock(struct hub *hub);

// Takes the link, and borrows the label.
struct channel *hub_attach(struct hub *hub, struct link *link, const struct channel_handlers *handlers,
                           void *owner, const char *label);

// Right after attaching, on both ends: the channel becomes a watched one. `name` is the other end's, for the
// log. `dial` is what made the link, and is repeated when that is lost; it is NULL at the end that was
// called.
void hub_watch(struct hub *hub, struct channel *channel, const char *name, int64_t patience_ns,
               const struct dial *dial);

// Takes a new link to the other end of a channel, which goes on over it if it is resumable.
void hub_resume(struct hub *hub, struct channel *channel, struct link *link);

// For a process that is about to end: no other end is to wait for it. The channels still work.
void hub_say_goodbye(struct hub *hub);

// Sends what the link takes at once and closes it. No handler is called again.
void hub_detach(struct hub *hub, struct channel *channel);

// Starts sending everything queued: now, or after a delay at the latest. Handlers may use only the second.
void hub_flush(struct hub *hub);
void hub_flush_within(struct hub *hub, int64_t delay_ns);

// Flushes, then returns once something may have changed; call it in a loop around the condition. The lock is
// released meanwhile. Until `spin_until_ns` the thread stays awake, for answers that are due within
// microseconds.
void hub_wait(struct hub *hub, int64_t spin_until_ns, int64_t deadline_ns);

// Ends current waits, after a change made outside a handler.
void hub_notify(struct hub *hub);

// As the process exits: says goodbye, and stops the background thread for good, so that it touches no
// library.
void hub_halt(struct hub *hub);
bool hub_is_halted(const struct hub *hub);
