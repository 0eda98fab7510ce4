#include "store/entry.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/spellings.h"
#include "store/mapping.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define FORMAT_VERSION 1
#define SHELF_NAME "weights-v1"
#define DRAFT_NAME "incoming"

enum { AT_VERSION = 4, AT_SIZE = 8, AT_LABEL = 16, AT_CHECKSUM = AT_LABEL + LABEL_BYTES };

static const uint8_t magic[4] = {'C', 'R', 'V', 'W'};

status shelf_locate(const char *cache_folder, struct shelf *shelf, struct error *error) {
    char usual[PATH_MAX];
    if (!cache_folder) {
        TRY(folder_path(FOLDER_CACHE, NULL, usual, error));
        cache_folder = usual;
    }
    int length = snprintf(shelf->path, sizeof shelf->path, "%s/" SHELF_NAME, cache_folder);
    return length < (int)sizeof shelf->path
               ? STATUS_OK
               : FAIL(error, STATUS_TOO_LARGE, "the cache folder's path is too long");
}

struct shelf_path shelf_file(const struct shelf *shelf, const char *name) {
    struct shelf_path path;
    snprintf(path.text, sizeof path.text, "%s/%.100s", shelf->path, name);
    return path;
}

struct shelf_path entry_path(const struct shelf *shelf, const struct digest *digest) {
    struct digest_text name = digest_format(digest);
    struct shelf_path path;
    snprintf(path.text, sizeof path.text, "%s/%.2s/%s", shelf->path, name.text, name.text);
    return path;
}

static int entry_open(const struct shelf *shelf, const struct digest *digest) {
    return open(entry_path(shelf, digest).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

// Beside the entry: before Linux 5.19, a confined session cannot move a file to another folder.
static struct shelf_path draft_path(const struct shelf *shelf, unsigned first_byte) {
    struct shelf_path path;
    snprintf(path.text, sizeof path.text, "%s/%02x/" DRAFT_NAME, shelf->path, first_byte);
    return path;
}

// SHA-256 would notice damage too, but on many processors more slowly than a disk reads. The checksum covers
// the entry's name, so a sound file under the wrong name is damaged.
static void checksum_start(XXH3_state_t *state, const struct digest *digest, const uint8_t *header) {
    XXH3_64bits_reset(state);
    XXH3_64bits_update(state, digest->bytes, DIGEST_BYTES);
    XXH3_64bits_update(state, header, AT_CHECKSUM);
}

static bool read_checked(int file, const struct digest *digest, uint8_t *bytes, size_t size) {
    uint8_t header[ENTRY_HEADER_BYTES];
    if (!descriptor_read_at(file, header, sizeof header, 0) || memcmp(header, magic, sizeof magic) != 0 ||
        load_fixed(header + AT_VERSION, 4) != FORMAT_VERSION || load_fixed(header + AT_SIZE, 8) != size) {
        return false;
    }
    XXH3_state_t state;
    checksum_start(&state, digest, header);
    for (size_t at = 0; at < size; at += CHUNK_BYTES) {
        size_t length = MIN(size - at, CHUNK_BYTES);
        if (!descriptor_read_at(file, bytes + at, length, sizeof header + at)) return false;
        XXH3_64bits_update(&state, bytes + at, length);
    }
    return XXH3_64bits_digest(&state) == load_fixed(header + AT_CHECKSUM, 8);
}

enum entry_state entry_read(const struct shelf *shelf, const struct digest *digest, uint8_t *bytes,
                            size_t size) {
    int file = entry_open(shelf, digest);
    if (file < 0) return ENTRY_MISSING;
    file_read_ahead(file, ENTRY_HEADER_BYTES + size);
    bool sound = read_checked(file, digest, bytes, size);
    close(file);
    return sound ? ENTRY_SOUND : ENTRY_DAMAGED;
}

// The file system's own idea of now lags by a tick, which would make a fresh entry look older than its load.
bool entry_touch(const struct shelf *shelf, const struct digest *digest) {
    struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}};
    clock_gettime(CLOCK_REALTIME, &times[1]);
    int file = entry_open(shelf, digest);
    if (file < 0) return false;
    futimens(file, times);
    close(file);
    return true;
}

void entry_label(const struct shelf *shelf, const struct digest *digest, char label[LABEL_BYTES]) {
    int file = entry_open(shelf, digest);
    if (file < 0 || !descriptor_read_at(file, label, LABEL_BYTES, AT_LABEL)) label[0] = '\0';
    label[LABEL_BYTES - 1] = '\0';
    descriptor_close(&file);
}

// There is no fsync: what a power cut tears, the checksum catches.
status entry_write(const struct shelf *shelf, const struct digest *digest, const char *label,
                   const uint8_t *bytes, size_t size, struct error *error) {
    uint8_t header[ENTRY_HEADER_BYTES] = {0};
    memcpy(header, magic, sizeof magic);
    store_fixed(header + AT_VERSION, FORMAT_VERSION, 4);
    store_fixed(header + AT_SIZE, size, 8);
    snprintf((char *)header + AT_LABEL, LABEL_BYTES, "%s", label);
    XXH3_state_t state;
    checksum_start(&state, digest, header);
    XXH3_64bits_update(&state, bytes, size);
    store_fixed(header + AT_CHECKSUM, XXH3_64bits_digest(&state), 8);

    struct shelf_path draft = draft_path(shelf, digest->bytes[0]);
    struct shelf_path path = entry_path(shelf, digest);
    unlink(draft.text);
    int file =
        make_parent_folders(path.text) ? open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) : -1;
    bool written = file >= 0 && descriptor_write_at(file, header, sizeof header, 0) &&
                   descriptor_write_at(file, bytes, size, sizeof header) &&
                   rename(draft.text, path.text) == 0;
    if (!written) error_format(error, "cannot write in %s: %s", shelf->path, strerror(errno));
    descriptor_close(&file);
    if (written) {
        entry_touch(shelf, digest);
    } else {
        unlink(draft.text);
    }
    return written ? STATUS_OK : STATUS_SYSTEM;
}

void shelf_remove_drafts(const struct shelf *shelf) {
    for (unsigned first_byte = 0; first_byte <= UINT8_MAX; first_byte++)
        unlink(draft_path(shelf, first_byte).text);
}

static int compare_use(const void *a, const void *b) {
    int64_t first = ((const struct listed_entry *)a)->used_ns;
    int64_t second = ((const struct listed_entry *)b)->used_ns;
    return (first > second) - (first < second);
}

void shelf_list(const struct shelf *shelf, struct listing *listing) {
    struct writer found = {0};
    write_span(&found, 0);
    for (unsigned first_byte = 0; first_byte <= UINT8_MAX; first_byte++) {
        char name[3];
        snprintf(name, sizeof name, "%02x", first_byte);
        DIR *folder = opendir(shelf_file(shelf, name).text);
        if (!folder) continue;
        int place = dirfd(folder);
        for (const struct dirent *file = readdir(folder); file && place >= 0; file = readdir(folder)) {
            struct listed_entry entry;
            struct stat facts;
            if (!digest_parse(file->d_name, &entry.digest) || entry.digest.bytes[0] != first_byte) continue;
            if (fstatat(place, file->d_name, &facts, 0) || !S_ISREG(facts.st_mode)) continue;
            entry.file_bytes = (uint64_t)facts.st_size;
            entry.used_ns = timespec_ns(facts.st_mtim);
            // An entry stamped by a clock that has since been set back would otherwise never grow old.
            if (entry.used_ns > clock_wall_ns() + 60 * SECOND_NS) entry.used_ns = 0;
            write_bytes(&found, &entry, sizeof entry);
        }
        closedir(folder);
    }
    free(listing->entries);
    *listing = (struct listing){(struct listed_entry *)found.data, found.size / sizeof *listing->entries};
    qsort(listing->entries, listing->count, sizeof *listing->entries, compare_use);
}
