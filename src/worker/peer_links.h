// Direct links from this session to the sessions that the same client has on other workers. The client
// numbers each attempt, hears which succeeded, and only then routes traffic over one. All calls need the
// hub's lock.
#pragma once

#include "link/channel.h"

// Starts an attempt on a thread of its own, which reports with DIALED.
MUST_CHECK status peer_links_dial(const struct message *message, struct error *error);

// Takes an authenticated link that another session dialed, from that host: a first one, or one that replaces
// that attempt's last.
void peer_links_welcome(struct link *link, uint32_t attempt, const char *host);

// NULL if that attempt failed, or its link has broken since.
struct channel *peer_links_find(uint64_t attempt);
