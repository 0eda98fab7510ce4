// A confined session cannot make a local socket, yet must reach the workers on its own machine to share
// memory with them. Its supervisor connects for it, to workers and to nothing else.
#pragma once

// In the supervisor: serves the session at the other end of its SOCKET_CONNECTIONS, on a thread, until it
// ends.
void switchboard_serve(int socket);

// In a session: local_connect() asks the supervisor from now on.
void switchboard_take_over(void);
