#include "store/model_file.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/spellings.h"

#include <fcntl.h>
#include <gguf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

// Rows closer than this are read together with what lies between them: a call costs as much as the copying.
#define MAX_SKIPPED_BYTES (4 * KIB)

int model_file_open(const char *path, struct file_identity *identity) {
    struct stat kind;
    if (stat(path, &kind) || !S_ISREG(kind.st_mode)) return -1;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    char magic[sizeof GGUF_MAGIC - 1];
    if (file >= 0 && descriptor_read_at(file, magic, sizeof magic, 0) &&
        memcmp(magic, GGUF_MAGIC, sizeof magic) == 0) {
        *identity = file_identity_of(file);
    } else {
        descriptor_close(&file);
    }
    return file;
}

struct file_identity file_identity_of(int file) {
    struct stat facts = {0};
    fstat(file, &facts);
    return (struct file_identity){facts.st_dev, facts.st_ino, (uint64_t)facts.st_size,
                                  (uint64_t)timespec_ns(facts.st_mtim), (uint64_t)timespec_ns(facts.st_ctim)};
}

bool file_identity_equal(const struct file_identity *a, const struct file_identity *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

bool model_file_is_unchanged(int file, const struct file_identity *identity) {
    struct file_identity now = file_identity_of(file);
    return now.size == identity->size && now.modified_ns == identity->modified_ns;
}

bool model_file_read(int file, struct extent extent, uint8_t *bytes) {
    if (extent.count == 1 || extent.stride == extent.size)
        return descriptor_read_at(file, bytes, extent_bytes(extent), extent.offset);
    size_t together =
        extent.stride - extent.size <= MAX_SKIPPED_BYTES ? MAX(CHUNK_BYTES / extent.stride, 1) : 1;
    uint8_t *gathered = together > 1 ? alloc_resized(NULL, CHUNK_BYTES) : NULL;
    bool read = true;
    for (size_t row = 0; read && row < extent.count; row += together) {
        struct extent rows = {extent.offset + row * extent.stride, extent.size,
                              MIN(together, extent.count - row), extent.stride};
        uint8_t *packed = bytes + row * extent.size;
        read = descriptor_read_at(file, gathered ? gathered : packed, extent_span(rows), rows.offset);
        for (size_t i = 0; read && gathered && i < rows.count; i++) {
            memcpy(packed + i * extent.size, gathered + i * extent.stride, extent.size);
        }
    }
    free(gathered);
    return read;
}
