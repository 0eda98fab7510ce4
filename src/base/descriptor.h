// File descriptors. Every one that Caravan opens is close-on-exec.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void descriptor_set_nonblocking(int descriptor);

// Accepts -1, and leaves -1 behind.
void descriptor_close(int *descriptor);

// A connected pair of blocking local stream sockets.
MUST_CHECK status descriptor_pair(int pair[2], struct error *error);

// False at the deadline. `events` are poll()'s.
bool descriptor_wait(int descriptor, short events, int64_t deadline_ns);

// Sends a few bytes over a local socket in one piece, with a copy of `passed` unless that is -1.
bool descriptor_send(int socket, const void *bytes, size_t size, int passed);

// Receives one such piece; false if the other end has gone. `passed` may be NULL, and gets -1 if none came.
bool descriptor_receive(int socket, void *bytes, size_t size, int *passed);

// All of the bytes or false, with errno set; the end of the file counts as EIO.
bool descriptor_read_at(int file, void *bytes, size_t size, uint64_t offset);
bool descriptor_write_at(int file, const void *bytes, size_t size, uint64_t offset);
