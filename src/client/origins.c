#include "client/origins.h"

#include "base/descriptor.h"
#include "base/log.h"
#include "store/digest.h"
#include "store/mapping.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define SPOT_CHECK_BYTES 256

static struct origin *origins;
static uint64_t last_serial;

static struct origin *add(int file, const char *path, struct file_identity identity) {
    struct origin *origin = alloc_zeroed(1, sizeof *origin);
    origin->next = origins;
    origin->serial = ++last_serial;
    origin->file = file;
    origin->identity = identity;
    memcpy(origin->path, path, strlen(path) + 1);
    pthread_mutex_init(&origin->lock, NULL);
    origins = origin;
    return origin;
}

static struct origin *find_or_open(const struct mapping *mapping) {
    for (struct origin *origin = origins; origin; origin = origin->next) {
        if (origin->identity.inode == mapping->inode && strcmp(origin->path, mapping->path) == 0 &&
            model_file_is_unchanged(origin->file, &origin->identity)) {
            return origin;
        }
    }
    struct file_identity identity;
    int file = model_file_open(mapping->path, &identity);
    // The path may lead to another file by now.
    if (file >= 0 && identity.inode == mapping->inode) return add(file, mapping->path, identity);
    descriptor_close(&file);
    return NULL;
}

struct origin *origins_for_mapping(const uint8_t *data, struct extent *source) {
    struct mapping mapping;
    struct origin *origin =
        mapping_find(data, extent_span(*source), &mapping) ? find_or_open(&mapping) : NULL;
    if (!origin) return NULL;
    // Device numbers cannot be compared on layered file systems, so a look at the content stands in for them.
    uint8_t sample[SPOT_CHECK_BYTES];
    size_t size = MIN(source->size, sizeof sample);
    if (!descriptor_read_at(origin->file, sample, size, mapping.offset) || memcmp(sample, data, size) != 0)
        return NULL;
    source->offset = mapping.offset;
    return origin;
}

struct origin *origins_for_memory(void) {
    for (struct origin *origin = origins; origin; origin = origin->next) {
        if (origin->file < 0) return origin;
    }
    return add(-1, "", (struct file_identity){0});
}

void origins_close_all(void) {
    while (origins) {
        struct origin *origin = origins;
        origins = origin->next;
        digest_cache_close(origin->digests);
        descriptor_close(&origin->file);
        pthread_mutex_destroy(&origin->lock);
        free(origin);
    }
}

status origin_check(const struct origin *origin, struct error *error) {
    if (origin->file < 0 || model_file_is_unchanged(origin->file, &origin->identity)) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "%s changed while it was being loaded", origin->path);
}

status origin_read(const struct origin *origin, struct extent source, uint8_t *bytes, struct error *error) {
    if (model_file_read(origin->file, source, bytes)) return STATUS_OK;
    error_format(error, "cannot read %s: %s", origin->path, strerror(errno));
    TRY(origin_check(origin, error));
    return STATUS_SYSTEM;
}

status origin_digest(struct origin *origin, struct extent source, uint8_t *scratch, struct digest *digest,
                     struct error *error) {
    pthread_mutex_lock(&origin->lock);
    if (!origin->digests) origin->digests = digest_cache_open(origin->file, &origin->identity);
    bool known = digest_cache_find(origin->digests, source, digest);
    pthread_mutex_unlock(&origin->lock);
    if (known) return STATUS_OK;
    LOG_DEBUG("hashing %zu bytes of %s", (size_t)extent_bytes(source), origin->path);
    TRY(origin_read(origin, source, scratch, error));
    *digest = digest_of(scratch, extent_bytes(source));
    pthread_mutex_lock(&origin->lock);
    digest_cache_add(origin->digests, source, digest);
    pthread_mutex_unlock(&origin->lock);
    return STATUS_OK;
}
