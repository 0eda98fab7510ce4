// What POSIX does not tell about files. Weights in no known mapping are hashed at every load.
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct mapping {
    char path[PATH_MAX];
    uint64_t inode;
    uint64_t offset; // of the bytes asked about
};

// Whether these bytes of our own memory are a shared, read-only mapping of a file, and so equal to its
// content.
bool mapping_find(const void *bytes, size_t size, struct mapping *mapping);

// Whether some process is known to have the file open for writing. Stores through a mapping of it need not
// change its times.
bool file_has_writer(int file);

// Has the disk fetch the file's first bytes in one request.
void file_read_ahead(int file, size_t size);
