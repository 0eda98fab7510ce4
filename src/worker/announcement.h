// How other machines learn of a worker that listens beyond loopback: by mDNS, and from what it prints.
#pragma once

#include "base/status.h"

#include <stdbool.h>

// Anyone on the network can send mDNS, so it is read only by processes that do nothing else. This one
// receives the `struct whereabouts` to announce, and answers with a `struct error` that is empty once they
// are announced. It withdraws them and ends when its socket closes.
#define ROLE_ANNOUNCER "internal-announcer"

// CARAVAN_DISCOVERY, which covers both announcing and looking for workers.
MUST_CHECK status discovery_from_environment(bool *enabled, struct error *error);

// In the supervisor. Starts announcing, if that is wanted, and prints what to type on other machines. From
// then on the announcement follows this machine's addresses.
void announcement_start(bool by_mdns);
