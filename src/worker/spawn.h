// Starts this program again. It is always by exec: GPU drivers do not survive a bare fork.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define FIRST_PASSED_SOCKET 3
#define MAX_PASSED_SOCKETS 2

struct child {
    pid_t process;
    int sockets[MAX_PASSED_SOCKETS]; // their other ends are the child's descriptors 3 and 4
};

// `arguments` ends with NULL. A child in a group of its own gets no signals from the terminal.
MUST_CHECK status spawn_self(const char *const *arguments, bool own_group, struct child *child,
                             struct error *error);

// Closes the sockets, waits for the child to end, and returns its wait status.
int child_reap(struct child *child);
