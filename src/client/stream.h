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
};

// With `order`. The payload is copied. Waits only for credit, or for a congested link.
void stream_send(struct remote_device *device, struct message command);

// With `order`. The destination must stay valid until the returned ticket has been awaited.
uint64_t stream_request(struct remote_device *device, struct message command, struct destination destination);
uint64_t stream_request_numbers(struct remote_device *device, struct message command,
                                uint8_t reply[NUMBERS_REPLY_BYTES]);

// Returns when that reply and all before it have arrived; false if they never will. A ticket of 0 is none.
bool stream_await(struct remote_device *device, uint64_t ticket);

// With the hub's lock: files a REPLY's bytes.
MUST_CHECK status stream_accept_reply(struct remote_device *device, const struct message *reply,
                                      struct error *error);

// With the hub's lock and `order`: a message for the session itself, which takes no credit.
void stream_send_aside(struct remote *remote, const struct message *message);
