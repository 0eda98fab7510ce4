#include "store/digest_cache.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/folders.h"
#include "base/log.h"
#include "base/spellings.h"
#include "store/digest.h"
#include "store/mapping.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILE_BYTES (256 * MIB)
#define KEPT_UNUSED_NS (SECOND_NS * 3600 * 24 * 90)

// A file is the identity, the sorted records and the digest of both, in this machine's byte order.
struct record {
    struct extent extent;
    struct digest digest;
};

struct digest_cache {
    int file;
    struct file_identity identity;
    char path[PATH_MAX]; // "" if nothing may be saved
    struct writer image; // the identity and the records
    size_t sorted_count;
};

static struct record *records_of(const struct digest_cache *cache) {
    return (struct record *)(cache->image.data + sizeof cache->identity);
}

static size_t record_count(const struct digest_cache *cache) {
    return (cache->image.size - sizeof cache->identity) / sizeof(struct record);
}

static int compare_extents(const void *a, const void *b) {
    return memcmp(a, b, sizeof(struct extent));
}

// A write that lands in the same tick of the file system's clock as the last one would not change the
// identity.
static bool has_settled(int file, const struct file_identity *identity) {
    int64_t tick_ns = identity->changed_ns % SECOND_NS ? 20 * MILLISECOND_NS : 2 * SECOND_NS;
    return clock_wall_ns() > (int64_t)identity->changed_ns + tick_ns && !file_has_writer(file);
}

static bool load(struct digest_cache *cache, int file) {
    size_t size = file_identity_of(file).size;
    if (size < sizeof cache->identity + DIGEST_BYTES || size > MAX_FILE_BYTES) return false;
    size -= DIGEST_BYTES;
    struct digest digest;
    uint8_t *image = write_span(&cache->image, size);
    return (size - sizeof cache->identity) % sizeof(struct record) == 0 &&
           descriptor_read_at(file, image, size, 0) &&
           descriptor_read_at(file, &digest, DIGEST_BYTES, size) && digest_matches(&digest, image, size) &&
           memcmp(image, &cache->identity, sizeof cache->identity) == 0;
}

struct digest_cache *digest_cache_open(int file, const struct file_identity *identity) {
    struct digest_cache *cache = alloc_zeroed(1, sizeof *cache);
    cache->file = file;
    cache->identity = *identity;
    char name[96];
    snprintf(name, sizeof name, DIGEST_CACHE_FOLDER "/%llx-%llx", (unsigned long long)identity->device,
             (unsigned long long)identity->inode);
    struct error error;
    if (!has_settled(file, identity) || folder_path(FOLDER_CACHE, name, cache->path, &error) != STATUS_OK)
        *cache->path = '\0';
    int saved = open(cache->path, O_RDONLY | O_CLOEXEC);
    if (saved >= 0 && load(cache, saved)) {
        futimens(saved, NULL);
    } else {
        cache->image.size = 0;
        write_bytes(&cache->image, identity, sizeof *identity);
    }
    descriptor_close(&saved);
    cache->sorted_count = record_count(cache);
    return cache;
}

bool digest_cache_find(const struct digest_cache *cache, struct extent extent, struct digest *digest) {
    const struct record *found =
        bsearch(&extent, records_of(cache), cache->sorted_count, sizeof *found, compare_extents);
    if (found) *digest = found->digest;
    return found;
}

void digest_cache_add(struct digest_cache *cache, struct extent extent, const struct digest *digest) {
    write_bytes(&cache->image, &(struct record){extent, *digest}, sizeof(struct record));
}

void digest_cache_close(struct digest_cache *cache) {
    if (!cache) return;
    struct file_identity now = file_identity_of(cache->file);
    if (*cache->path && record_count(cache) > cache->sorted_count &&
        file_identity_equal(&now, &cache->identity)) {
        qsort(records_of(cache), record_count(cache), sizeof(struct record), compare_extents);
        struct digest digest = digest_of(cache->image.data, cache->image.size);
        write_bytes(&cache->image, &digest, sizeof digest);
        struct error error;
        if (file_publish(cache->path, cache->image.data, cache->image.size, true, &error) != STATUS_OK) {
            LOG_DEBUG("the next load will hash the model again: %s", error.text);
        }
        digest_cache_prune(KEPT_UNUSED_NS);
    }
    writer_free(&cache->image);
    free(cache);
}

void digest_cache_prune(int64_t unused_ns) {
    char path[PATH_MAX];
    struct error error;
    DIR *folder =
        folder_path(FOLDER_CACHE, DIGEST_CACHE_FOLDER, path, &error) == STATUS_OK ? opendir(path) : NULL;
    if (!folder) return;
    int place = dirfd(folder);
    for (const struct dirent *entry = readdir(folder); entry && place >= 0; entry = readdir(folder)) {
        struct stat facts;
        if (fstatat(place, entry->d_name, &facts, 0) || !S_ISREG(facts.st_mode)) continue;
        if (!unused_ns || clock_wall_ns() - timespec_ns(facts.st_mtim) > unused_ns)
            unlinkat(place, entry->d_name, 0);
    }
    closedir(folder);
}
