// Weights that this session reads out of its client's memory. If the fabric fails first, the client is asked
// to send them, ahead of the commands that are waiting.
#pragma once

#include "link/channel.h"

// Without the hub's lock, on the device's own thread, for the PULL that it is running.
MUST_CHECK status pulls_fetch(const struct message *pull, uint8_t *bytes, size_t size, struct error *error);

// With the hub's lock, for a WINDOW. Sets `*packet` to NULL if it is kept.
MUST_CHECK status pulls_deliver(struct packet **packet, struct error *error);
