// What processes of one user on one machine share: named local sockets and anonymous memory.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

// The sockets are non-blocking.
MUST_CHECK status local_listen(const char *name, int *socket, struct error *error);
MUST_CHECK status local_connect(const char *name, int *socket, struct error *error);

// How local_connect() gets its socket, or -1: by local_dial(), unless a process that may not replaces that.
extern int (*local_dialer)(const char *name);
int local_dial(const char *name);

bool local_peer_is_same_user(int socket);

// Zeroed memory that can be passed as a descriptor, and that neither end can shrink under the other.
MUST_CHECK status local_memory_create(size_t size, int *memory, struct error *error);

// For local.c, from each system's own file. The second sets errno, and may leave a descriptor to close.
socklen_t local_address(const char *name, struct sockaddr_un *address);
bool local_memory_open(size_t size, int *memory);
