// A link through two rings in shared memory. The local socket that set it up stays open to wake a sleeping
// end, and to tell when the other end has died.
#pragma once

#include "link/link.h"

// One end offers the memory and the other takes it. The link uses its own copy of the socket.
MUST_CHECK status shm_link_offer(int socket, struct link **link, struct error *error);
MUST_CHECK status shm_link_take(int socket, int64_t deadline_ns, struct link **link, struct error *error);
