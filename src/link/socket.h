// A link over a connected stream socket.
#pragma once

#include "link/link.h"

// The link works on its own copy of the descriptor, which it makes non-blocking.
MUST_CHECK status socket_link_open(int socket, struct link **link, struct error *error);

// Whether the other end is a process on this machine, reached without the network.
bool socket_is_local(int socket);
