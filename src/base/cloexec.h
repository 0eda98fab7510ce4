// The calls that make descriptors, with close-on-exec set. They report failure as POSIX's do.
#pragma once

#include <spawn.h>
#include <sys/socket.h>

// A non-blocking stream socket.
int cloexec_socket(int family);
int cloexec_accept(int listener);
int cloexec_socketpair(int pair[2]);

// A recvmsg() that waits for all of the bytes, with room for at most one descriptor.
ssize_t cloexec_receive(int socket, struct msghdr *message);

// The flags with which a child gets only stderr and what `actions` give it, whatever other threads are
// opening.
short cloexec_spawn_flags(posix_spawn_file_actions_t *actions);
