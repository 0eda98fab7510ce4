// A link is a reliable, ordered, full-duplex byte stream. Every transport fills the same small table.
// No method blocks for long, and only one thread at a time may call into a link.
#pragma once

#include "wire/message.h"

#include <poll.h>

struct lanes;
struct link;

struct link_methods {
    // `count` is 0 when nothing has arrived. The end of the stream is STATUS_CLOSED.
    status (*read)(struct link *link, void *bytes, size_t capacity, size_t *count, struct error *error);
    // Takes what fits, which may be nothing. A size of 0 only moves held bytes along. `count` holds also
    // on failure.
    status (*write)(struct link *link, const void *bytes, size_t size, size_t *count, struct error *error);
    // Prepares a sleep until `events` (POLLIN, POLLOUT) are possible. True if they are already.
    bool (*arm)(struct link *link, short events, struct pollfd *watch);
    void (*close)(struct link *link);
    // Waits briefly until what was written would survive the end of this process. NULL if it always does.
    void (*linger)(struct link *link);
};

struct link {
    const struct link_methods *methods;
    const char *name;
    bool is_local;       // the other end is this user, on this machine
    bool holds_bytes;    // it took bytes that still need write() to be called
    struct lanes *lanes; // for one-sided READs, on a trusted fabric; otherwise NULL
};

// A link that carries nothing and never ends, to stand in for one that is gone.
struct link *link_none(void);

// Accepts NULL.
void link_close(struct link *link);

void link_linger(struct link *link);

// The calls below block, and serve for setting connections up.
MUST_CHECK status link_wait(struct link *link, short events, int64_t deadline_ns, struct error *error);
MUST_CHECK status link_read_all(struct link *link, void *bytes, size_t size, int64_t deadline_ns,
                                struct error *error);
MUST_CHECK status link_write_all(struct link *link, const void *bytes, size_t size, int64_t deadline_ns,
                                 struct error *error);
MUST_CHECK status link_send(struct link *link, const struct message *message, int64_t deadline_ns,
                            struct error *error);

#define MESSAGE_ANY MESSAGE_TYPE_COUNT

// Receives a small message of type `expected`, which borrows from `storage`. A FAILURE becomes the error.
MUST_CHECK status link_receive(struct link *link, enum message_type expected, struct message *message,
                               struct writer *storage, int64_t deadline_ns, struct error *error);
