// The store's files. docs/weights.md gives the format. An entry's modification time is when it was last used.
#pragma once

#include "base/folders.h"
#include "store/digest.h"

#define ENTRY_HEADER_BYTES 128
#define LABEL_BYTES 104

// The folder of this format version inside a cache folder, short enough for every entry's path to fit.
struct shelf {
    char path[PATH_MAX - 128];
};

// `cache_folder` is NULL for the usual one.
MUST_CHECK status shelf_locate(const char *cache_folder, struct shelf *shelf, struct error *error);

struct shelf_path {
    char text[PATH_MAX];
};

struct shelf_path shelf_file(const struct shelf *shelf, const char *name);
struct shelf_path entry_path(const struct shelf *shelf, const struct digest *digest);

enum entry_state { ENTRY_MISSING, ENTRY_DAMAGED, ENTRY_SOUND };

// Reads an entry of `size` bytes and checks it against its checksum. Safe from any thread or process.
enum entry_state entry_read(const struct shelf *shelf, const struct digest *digest, uint8_t *bytes,
                            size_t size);

// Marks it as used now. False if there is no such entry.
bool entry_touch(const struct shelf *shelf, const struct digest *digest);

// The name of the model that it came with; "" if that cannot be read.
void entry_label(const struct shelf *shelf, const struct digest *digest, char label[LABEL_BYTES]);

// Needs the store's lock. The entry appears whole or not at all.
MUST_CHECK status entry_write(const struct shelf *shelf, const struct digest *digest, const char *label,
                              const uint8_t *bytes, size_t size, struct error *error);

// Removes what writers that were killed left behind. Needs the store's lock.
void shelf_remove_drafts(const struct shelf *shelf);

struct listed_entry {
    struct digest digest;
    uint64_t file_bytes;
    int64_t used_ns; // by the wall clock
};

// Starts zeroed; free `entries`.
struct listing {
    struct listed_entry *entries;
    size_t count;
};

// Every entry, least recently used first. Files with other names are not ours, and are never listed.
void shelf_list(const struct shelf *shelf, struct listing *listing);

// What a file of this size takes on a disk.
static inline uint64_t disk_bytes(uint64_t file_bytes) {
    return GGML_PAD(file_bytes, 4 * KIB);
}
