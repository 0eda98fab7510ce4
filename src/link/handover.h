// A client on a worker's own machine hands its session the model file that it has open. A confined session
// could not open it by name, and this way it gains nothing that the client did not hold.
#pragma once

#include "wire/description.h"

// Returns when the session has the file, or will not get it; weights then travel over the link.
void handover_send(const struct ticket *ticket, int file);

// In a session, for a connection of PURPOSE_FILE. It does not take the socket.
void handover_receive(int socket);

// A file that was handed over, for the caller to close; -1 if there is none such. Safe from any thread.
int handover_claim(uint64_t device, uint64_t inode);
