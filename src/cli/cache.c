#include "base/clock.h"
#include "base/parse.h"
#include "cli/command.h"
#include "store/digest_cache.h"
#include "store/store.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct model {
    char label[LABEL_BYTES];
    size_t piece_count;
    uint64_t bytes;
    int64_t used_ns;
};

static void print_model(struct model *model) {
    char when[32];
    time_t seconds = model->used_ns / SECOND_NS;
    strftime(when, sizeof when, "%Y-%m-%d %H:%M", localtime(&seconds));
    printf("%10.1f %7zu  %-16s  %s\n", (double)model->bytes / MIB, model->piece_count, when,
           *model->label ? text_printable(model->label) : "(loaded without mmap)");
}

static void list(const struct shelf *shelf, const struct listing *listing) {
    struct model *models = alloc_zeroed(listing->count, sizeof *models);
    size_t model_count = 0;
    uint64_t total_bytes = 0;
    for (size_t i = listing->count; i-- > 0;) {
        const struct listed_entry *entry = &listing->entries[i];
        struct model found = {.used_ns = entry->used_ns};
        entry_label(shelf, &entry->digest, found.label);
        struct model *model = models;
        while (model < models + model_count && strcmp(model->label, found.label) != 0) model++;
        if (model == models + model_count) models[model_count++] = found;
        model->piece_count++;
        model->bytes += disk_bytes(entry->file_bytes);
        total_bytes += disk_bytes(entry->file_bytes);
    }
    if (model_count) printf("%10s %7s  %-16s  %s\n", "MiB", "pieces", "last used", "model");
    for (size_t i = 0; i < model_count; i++) print_model(&models[i]);
    printf("%.1f MiB in %s\n", (double)total_bytes / MIB, shelf->path);
    free(models);
}

static status verify(const struct shelf *shelf, const struct listing *listing, struct error *error) {
    uint8_t *bytes = alloc_resized(NULL, PIECE_BYTES);
    size_t sound_count = 0;
    size_t damaged_count = 0;
    size_t removed_count = 0;
    for (const struct listed_entry *entry = listing->entries; entry < listing->entries + listing->count;
         entry++) {
        size_t size = MIN(entry->file_bytes - MIN(entry->file_bytes, ENTRY_HEADER_BYTES), PIECE_BYTES);
        enum entry_state state = entry_read(shelf, &entry->digest, bytes, size);
        if (state == ENTRY_MISSING && errno == ENOENT) continue; // evicted meanwhile
        if (state == ENTRY_SOUND && digest_matches(&entry->digest, bytes, size)) {
            sound_count++;
        } else {
            damaged_count++;
            removed_count += unlink(entry_path(shelf, &entry->digest).text) == 0;
        }
    }
    free(bytes);
    printf("%zu pieces are sound, %zu damaged\n", sound_count, damaged_count);
    if (!damaged_count) return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "removed %zu damaged pieces from %s; the next load fetches them again",
                removed_count, shelf->path);
}

static status clear(const struct store_options *options, const struct listing *listing, struct error *error) {
    digest_cache_prune(0);
    struct store store = {.options = options};
    struct store_usage usage;
    status result = access(options->shelf.path, F_OK) ? STATUS_OK : store_trim(&store, true, &usage, error);
    store_close(&store);
    if (result == STATUS_OK) printf("removed %zu pieces from %s\n", listing->count, options->shelf.path);
    return result;
}

static status run(int count, char **arguments, struct error *error) {
    static const struct option long_options[] = {
        {"help", no_argument, NULL, 'h'}, {"cache-dir", required_argument, NULL, 'd'}, {0}};
    const char *folder = NULL;
    const char *verb = "";
    for (int option = 0; option != -1;) {
        TRY(command_next_option(&cache_command, count, arguments, "", long_options, &option, error));
        if (option == 'd') folder = optarg;
        if (option == -1 && !*verb && optind < count) {
            verb = arguments[optind++];
            option = 0;
        }
    }
    if (optind < count ||
        (strcmp(verb, "list") != 0 && strcmp(verb, "verify") != 0 && strcmp(verb, "clear") != 0)) {
        return FAIL(error, STATUS_INVALID, "`caravan cache` takes list, verify or clear");
    }
    if (folder) TRY(command_check_folder("--cache-dir", folder, error));
    struct store_options options = {0};
    TRY(shelf_locate(folder, &options.shelf, error));
    if (access(options.shelf.path, R_OK | X_OK) && errno != ENOENT) {
        return FAIL(error, STATUS_SYSTEM, "cannot read %s: %s", options.shelf.path, strerror(errno));
    }
    struct listing listing = {0};
    shelf_list(&options.shelf, &listing);
    status result = STATUS_OK;
    if (strcmp(verb, "list") == 0) list(&options.shelf, &listing);
    if (strcmp(verb, "verify") == 0) result = verify(&options.shelf, &listing, error);
    if (strcmp(verb, "clear") == 0) result = clear(&options, &listing, error);
    free(listing.entries);
    return result;
}

const struct command cache_command = {
    .name = "cache",
    .summary = "look at or empty this machine's weight store",
    .help = "usage: caravan cache list | verify | clear [--cache-dir DIR]\n\n"
            "A worker keeps the weights that it is sent, so that it is not sent them again.\n"
            "These are all safe while workers run.\n\n"
            "  list     the models in the store, most recently used first\n"
            "  verify   check every piece and remove the damaged; the status is 1 if there were any\n"
            "  clear    remove every piece, and the digests that this machine keeps as a client\n",
    .run = run,
};
