// Finds a new link for a channel whose old one this end dialled. For the hub, whose lock all calls need.
#pragma once

#include "link/handshake.h"
#include "link/hub.h"

// Copies what it needs of a dial that succeeded.
struct redial *redial_create(struct hub *hub, struct channel *channel, const struct dial *dial);

// Unless it is under way: dials, on a thread of its own, for as long as the channel wants a link. If the
// channel is cut and the call is refused, the other end is dead, and the channel breaks.
void redial_start(struct redial *redial);

// As the channel is freed. Accepts NULL.
void redial_release(struct redial *redial);
