// A GGUF file that weights are read from.
#pragma once

#include "wire/piece.h"

// Changes whenever the file is written to or replaced.
struct file_identity {
    uint64_t device, inode, size, modified_ns, changed_ns;
};

// -1 unless the path leads to a regular file that starts like a GGUF.
int model_file_open(const char *path, struct file_identity *identity);

struct file_identity file_identity_of(int file);
bool file_identity_equal(const struct file_identity *a, const struct file_identity *b);

// Whether the content is still what `identity` described. Renaming or deleting the file does not count.
bool model_file_is_unchanged(int file, const struct file_identity *identity);

// Packs the rows together in `bytes`. False, with errno set, if they cannot all be read.
bool model_file_read(int file, struct extent extent, uint8_t *bytes);
