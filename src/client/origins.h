// Where the weights of a load come from. llama.cpp unmaps a model right after handing over its last tensor,
// so a pointer into one is resolved at once to a descriptor of our own.
#pragma once

#include "store/digest_cache.h"

#include <limits.h>
#include <pthread.h>

struct origin {
    struct origin *next;
    uint64_t serial; // never reused
    int file;        // -1 for weights that the program holds in memory
    char path[PATH_MAX];
    struct file_identity identity;
    pthread_mutex_t lock;
    struct digest_cache *digests; // under `lock`; opened on first need
};

// These three need `order`. The first fills in `source->offset`, and returns NULL unless the rows at `data`
// lie in a mapped GGUF file.
struct origin *origins_for_mapping(const uint8_t *data, struct extent *source);
struct origin *origins_for_memory(void);
void origins_close_all(void);

// From any thread. Reads and hashes a piece only if no earlier load has; `scratch` holds PIECE_BYTES.
MUST_CHECK status origin_digest(struct origin *origin, struct extent source, uint8_t *scratch,
                                struct digest *digest, struct error *error);
MUST_CHECK status origin_read(const struct origin *origin, struct extent source, uint8_t *bytes,
                              struct error *error);

// Fails if the file has been written to since the load began.
MUST_CHECK status origin_check(const struct origin *origin, struct error *error);
