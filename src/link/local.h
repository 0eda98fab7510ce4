// What processes of one user on one machine share: named local sockets and anonymous memory. The Linux-only
// calls of the shared-memory link are all here. A name is visible within one network namespace only.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>

// The sockets are non-blocking.
MUST_CHECK status local_listen(const char *name, int *socket, struct error *error);
MUST_CHECK status local_connect(const char *name, int *socket, struct error *error);

bool local_peer_is_same_user(int socket);

// Zeroed memory that can be passed as a descriptor, and that neither end can shrink under the other.
MUST_CHECK status local_memory_create(size_t size, int *memory, struct error *error);
