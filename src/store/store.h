// Adds to the weight store and keeps it under its cap. Any number of processes may share a store: each change
// is made under a lock on one file, which also counts the bytes in use. Readers (entry.h) take no lock.
#pragma once

#include "store/entry.h"

// Half of what the disk could give the store, and never more than DEFAULT_CAP_LIMIT_BYTES.
#define DEFAULT_CAP 0
#define DEFAULT_CAP_LIMIT_BYTES (256 * KIB * MIB)

struct store_options {
    struct shelf shelf;
    uint64_t cap_bytes;
};

// For one thread. Set `options` and zero the rest.
struct store {
    const struct store_options *options;
    struct listing victims; // from the last look at the disk
    size_t next_victim;
    int64_t full_since_ns;
};

void store_close(struct store *store);

// Entries used since `load_began_ns` (by the wall clock) are never evicted for this one. So of a model that
// exceeds the cap the first part stays, where plain LRU would turn the whole store over at every load.
// STATUS_TOO_LARGE means that there is no room on those terms.
MUST_CHECK status store_add(struct store *store, const struct digest *digest, const char *label,
                            const uint8_t *bytes, size_t size, int64_t load_began_ns, struct error *error);

struct store_usage {
    uint64_t used_bytes;
    uint64_t cap_bytes;
};

// Recounts, and evicts down to the cap, or down to nothing.
MUST_CHECK status store_trim(struct store *store, bool to_nothing, struct store_usage *usage,
                             struct error *error);

// By the last count, or 0 if there is none. It takes no lock, so a frozen session cannot hold it up.
struct store_usage store_peek(const struct store_options *options);
