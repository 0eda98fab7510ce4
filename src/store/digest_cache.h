// The digests that a client has computed for pieces of one model file, kept on disk so that it hashes each
// once. They are used only while the file's identity is unchanged. One thread at a time may use a cache.
#pragma once

#include "store/model_file.h"

#define DIGEST_CACHE_FOLDER "digests-v1"

struct digest_cache;

// Never fails: at worst it starts empty. The file must stay open until the cache is closed.
struct digest_cache *digest_cache_open(int file, const struct file_identity *identity);

bool digest_cache_find(const struct digest_cache *cache, struct extent extent, struct digest *digest);
void digest_cache_add(struct digest_cache *cache, struct extent extent, const struct digest *digest);

// Saves what was added, unless the file may have changed meanwhile. Accepts NULL.
void digest_cache_close(struct digest_cache *cache);

// Removes the caches that were not used for that long; 0 removes all.
void digest_cache_prune(int64_t unused_ns);
