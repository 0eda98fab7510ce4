#include "store/store.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/spellings.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

// The count may only err upwards, as it does after a crash or when a user deletes entries. It is put right
// before anything is evicted on its word.
struct ledger {
    int file;
    uint64_t used_bytes;
};

void store_close(struct store *store) {
    free(store->victims.entries);
}

static void recount(struct store *store, struct ledger *ledger) {
    shelf_remove_drafts(&store->options->shelf);
    shelf_list(&store->options->shelf, &store->victims);
    store->next_victim = 0;
    ledger->used_bytes = 0;
    for (size_t i = 0; i < store->victims.count; i++)
        ledger->used_bytes += disk_bytes(store->victims.entries[i].file_bytes);
}

static status cannot_write(const struct store *store, struct error *error) {
    return FAIL(error, STATUS_SYSTEM, "cannot write in %s: %s", store->options->shelf.path, strerror(errno));
}

static bool ledger_read(struct ledger *ledger) {
    uint8_t bytes[16];
    bool known = descriptor_read_at(ledger->file, bytes, sizeof bytes, 0) &&
                 load_fixed(bytes, 8) == ~load_fixed(bytes + 8, 8);
    if (known) ledger->used_bytes = load_fixed(bytes, 8);
    return known;
}

// Closing the file releases the lock.
static status ledger_open(struct store *store, struct ledger *ledger, struct error *error) {
    struct shelf_path path = shelf_file(&store->options->shelf, "usage");
    if (!make_parent_folders(path.text)) return cannot_write(store, error);
    ledger->file = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (ledger->file < 0 || flock(ledger->file, LOCK_EX)) return cannot_write(store, error);
    if (!ledger_read(ledger)) recount(store, ledger);
    return STATUS_OK;
}

static status ledger_save(const struct store *store, const struct ledger *ledger, struct error *error) {
    uint8_t bytes[16];
    store_fixed(bytes, ledger->used_bytes, 8);
    store_fixed(bytes + 8, ~ledger->used_bytes, 8);
    return descriptor_write_at(ledger->file, bytes, sizeof bytes, 0) ? STATUS_OK : cannot_write(store, error);
}

static uint64_t cap_now(const struct store *store, const struct ledger *ledger) {
    if (store->options->cap_bytes != DEFAULT_CAP) return store->options->cap_bytes;
    struct statvfs disk = {0};
    fstatvfs(ledger->file, &disk);
    return MIN(((uint64_t)disk.f_bavail * disk.f_frsize + ledger->used_bytes) / 2, DEFAULT_CAP_LIMIT_BYTES);
}

// Evicts known entries last used before `before_ns` until `target_bytes` remain. Returns whether that worked.
static bool evict(struct store *store, struct ledger *ledger, uint64_t target_bytes, int64_t before_ns) {
    for (; ledger->used_bytes > target_bytes && store->next_victim < store->victims.count;
         store->next_victim++) {
        const struct listed_entry *victim = &store->victims.entries[store->next_victim];
        if (victim->used_ns >= before_ns) break;
        struct shelf_path path = entry_path(&store->options->shelf, &victim->digest);
        struct stat facts;
        if (stat(path.text, &facts) || (victim->used_ns && timespec_ns(facts.st_mtim) != victim->used_ns))
            continue;
        if (unlink(path.text) == 0)
            ledger->used_bytes -= MIN(ledger->used_bytes, disk_bytes(victim->file_bytes));
    }
    return ledger->used_bytes <= target_bytes;
}

static bool make_room(struct store *store, struct ledger *ledger, uint64_t needed_bytes,
                      int64_t load_began_ns) {
    for (int look = 0; look < 2; look++) {
        if (look) recount(store, ledger);
        uint64_t cap_bytes = cap_now(store, ledger);
        if (needed_bytes <= cap_bytes && evict(store, ledger, cap_bytes - needed_bytes, load_began_ns))
            return true;
    }
    return false;
}

static status add_locked(struct store *store, struct ledger *ledger, const struct digest *digest,
                         const char *label, const uint8_t *bytes, size_t size, int64_t load_began_ns,
                         struct error *error) {
    if (entry_touch(&store->options->shelf, digest)) return STATUS_OK; // another session was quicker
    uint64_t needed_bytes = disk_bytes(ENTRY_HEADER_BYTES + size);
    bool has_room = make_room(store, ledger, needed_bytes, load_began_ns);
    if (has_room) ledger->used_bytes += needed_bytes;
    TRY(ledger_save(store, ledger, error));
    if (has_room) return entry_write(&store->options->shelf, digest, label, bytes, size, error);
    store->full_since_ns = load_began_ns;
    return STATUS_TOO_LARGE;
}

status store_add(struct store *store, const struct digest *digest, const char *label, const uint8_t *bytes,
                 size_t size, int64_t load_began_ns, struct error *error) {
    struct ledger ledger = {.file = -1};
    status result =
        store->full_since_ns == load_began_ns ? STATUS_TOO_LARGE : ledger_open(store, &ledger, error);
    if (result == STATUS_OK)
        result = add_locked(store, &ledger, digest, label, bytes, size, load_began_ns, error);
    if (result == STATUS_TOO_LARGE)
        error_format(error, "%s is at its cap (--cache-size)", store->options->shelf.path);
    descriptor_close(&ledger.file);
    return result;
}

status store_trim(struct store *store, bool to_nothing, struct store_usage *usage, struct error *error) {
    struct ledger ledger = {.file = -1};
    status result = ledger_open(store, &ledger, error);
    if (result == STATUS_OK) {
        recount(store, &ledger);
        usage->cap_bytes = cap_now(store, &ledger);
        bool trimmed = evict(store, &ledger, to_nothing ? 0 : usage->cap_bytes, NEVER_NS);
        usage->used_bytes = ledger.used_bytes;
        result = trimmed ? ledger_save(store, &ledger, error) : cannot_write(store, error);
    }
    descriptor_close(&ledger.file);
    return result;
}

struct store_usage store_peek(const struct store_options *options) {
    struct ledger ledger = {
        open(shelf_file(&options->shelf, "usage").text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW), 0};
    ledger_read(&ledger);
    struct store_usage usage = {ledger.used_bytes, cap_now(&(struct store){.options = options}, &ledger)};
    descriptor_close(&ledger.file);
    return usage;
}
