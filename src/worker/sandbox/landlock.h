// Limits the files that this thread can open to those granted, and keeps it from tracing any other process.
// No grant, however wide, includes the cluster key.
#pragma once

#include "base/bytes.h"
#include "base/status.h"

enum grant {
    GRANT_LIST,
    GRANT_READ,
    GRANT_USE,  // read and write what is there
    GRANT_KEEP, // also add and remove files and folders
};

struct landlock {
    int rules;
    uint64_t known_rights;
    struct writer shunned; // a `struct stat` for each of the key's files, and for each folder above them
};

// 0 if the kernel has none.
int landlock_version(void);

MUST_CHECK status landlock_begin(struct landlock *landlock, struct error *error);

// A file, or a folder with all below it. One that is not there is passed over.
void landlock_grant(struct landlock *landlock, const char *path, enum grant grant);

MUST_CHECK status landlock_enforce(struct landlock *landlock, struct error *error);
