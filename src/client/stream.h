// A device's command stream. Commands go one way, in order; a few are answered, also in order.
// After a failure, commands are dropped.
#pragma once

#include "client/cluster.h"

// Where a reply goes: `count` pieces of `size` bytes, `stride` apart.
struct destination {
    uint8_t *bytes;
    size_t size;
    size_t count;
    size_t stride;
    // If not 0, the bytes are held back until stream_claim() is called with this number.
    uint64_t claimant;
    // For a PULL: what is in its window, in case that has to be sent after all.
    const uint8_t *window;
    size_t window_bytes;
};

#define NO_REPLY ((struct destination){0})

static inline struct destination destination_of(uint8_t *bytes, size_t size) {
    return (struct destination){.bytes = bytes, .size = size, .count = 1};
}

// With `order`. The payload is copied. Waits only for credit, for a congested link, or for weights.
void stream_send(struct remote_device *device, struct message command);

// With `order`. The destination must stay valid until the returned ticket has been awaited.
uint64_t stream_request(struct remote_device *device, struct message command, struct destination destination);
uint64_t stream_request_numbers(struct remote_device *device, struct message command,
                                uint8_t reply[NUMBERS_REPLY_BYTES]);

// Without `order`, for uploads, whose place in the stream does not matter and whose buffer keeps the session
// open.
uint64_t stream_post(struct remote_device *device, struct message command, struct destination destination);

// Returns when that reply and all before it have arrived; false if they never will. A ticket of 0 is none.
bool stream_await(struct remote_device *device, uint64_t ticket);

// Lets a claimant's replies, up to that ticket, through to their destinations; or, unless `wanted`, drops
// them.
void stream_claim(struct remote_device *device, uint64_t claimant, uint64_t ticket, bool wanted);

// With the hub's lock: files a REPLY's bytes. Sets `*packet` to NULL if it is kept.
MUST_CHECK status stream_accept_reply(struct remote_device *device, struct packet **packet,
                                      struct error *error);

// With the hub's lock: answers an UNPULLED.
MUST_CHECK status stream_send_window(struct remote_device *device, struct error *error);

// With the hub's lock and `order`: a message for the session itself, which takes no credit.
void stream_send_aside(struct remote *remote, const struct message *message);
