// The calling end of a control connection, which is how every dealing with a worker starts. It blocks.
#pragma once

#include "link/handshake.h"

// Starts zeroed.
struct control {
    struct link *link;
    struct writer storage;
    struct dial dial;
    struct whereabouts whereabouts;
};

// Call control_close() whatever the result. `key` is borrowed.
MUST_CHECK status control_open(struct control *control, const struct address *address, const struct key *key,
                               int64_t deadline_ns, struct description *description, struct error *error);
void control_close(struct control *control);

// Adds the address by which a worker was reached to those it announced. Other workers may need it, as it can
// be a forwarded port that the worker cannot know.
void whereabouts_add_reached(struct whereabouts *announced, const struct address *reached);
