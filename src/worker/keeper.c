#include "worker/keeper.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/log.h"
#include "base/thread.h"
#include "worker/session.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Memory that the client has let go of is held this long at most, and only while pieces keep being finished.
#define CATCH_UP_NS (3 * SECOND_NS)
#define STALLED_NS (250 * MILLISECOND_NS)

#define MAX_QUEUED_PIECES ((size_t)1 << 18)

struct chore {
    struct chore *next;
    uint64_t buffer;
    struct extent target;
    struct digest digest;
    char label[LABEL_BYTES];
};

static atomic_size_t unfinished_count;

static struct chore *take_chore(struct keeper *keeper, struct chore **place) {
    struct chore *chore = *place;
    *place = chore->next;
    keeper->queued_count--;
    return chore;
}

static void finish_chore(struct chore *chore) {
    free(chore);
    unfinished_count--;
}

// The digest is checked here because the client's word for it, or the memory since, could be wrong.
static status store_piece(struct keeper *keeper, const struct chore *chore, const uint8_t *bytes,
                          int64_t load_began_ns, struct error *error) {
    size_t size = extent_bytes(chore->target);
    if (!digest_matches(&chore->digest, bytes, size)) return STATUS_OK;
    return store_add(&keeper->store, &chore->digest, chore->label, bytes, size, load_began_ns, error);
}

static void warn_once(status result, const struct error *error) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&warned)) return;
    log_line("%s; %s", error->text,
             result == STATUS_TOO_LARGE ? "only part of this model is kept" : "weights are not being kept");
}

static void *keep(void *argument) {
    struct keeper *keeper = argument;
    struct device *device = keeper->device;
    host_lower_thread_priority();
    uint8_t *bytes = alloc_resized(NULL, PIECE_BYTES);
    pthread_mutex_lock(&device->lock);
    while (keeper->first) {
        struct chore *chore = take_chore(keeper, &keeper->first);
        int64_t load_began_ns = device->holdings[chore->buffer].allocated_ns;
        if (!keeper->given_up && keeper->store.full_since_ns != load_began_ns) {
            device_peek(device, chore->buffer, chore->target, bytes);
            pthread_mutex_unlock(&device->lock);
            struct error error;
            status result = store_piece(keeper, chore, bytes, load_began_ns, &error);
            if (result != STATUS_OK) warn_once(result, &error);
            pthread_mutex_lock(&device->lock);
            keeper->given_up = result == STATUS_SYSTEM;
        }
        finish_chore(chore);
    }
    keeper->running = false;
    pthread_mutex_unlock(&device->lock);
    free(bytes);
    return NULL;
}

void keeper_add(struct keeper *keeper, const struct piece *piece, const char *label) {
    if (keeper->given_up || keeper->queued_count == MAX_QUEUED_PIECES) return;
    struct chore *chore = alloc_zeroed(1, sizeof *chore);
    *chore = (struct chore){.buffer = piece->buffer, .target = piece->target, .digest = piece->digest};
    memcpy(chore->label, label, LABEL_BYTES);
    *(keeper->first ? &keeper->last->next : &keeper->first) = chore;
    keeper->last = chore;
    keeper->queued_count++;
    unfinished_count++;
    if (keeper->running) return;
    keeper->running = true;
    keeper->store.options = &session.config.storage.store;
    thread_start(keep, keeper);
}

void keepers_finish(void) {
    int64_t start_ns = clock_now_ns();
    int64_t progress_ns = start_ns;
    for (size_t left = unfinished_count; left; usleep(1000)) {
        int64_t now_ns = clock_now_ns();
        if (unfinished_count != left) progress_ns = now_ns;
        left = unfinished_count;
        if (now_ns - start_ns > CATCH_UP_NS || now_ns - progress_ns > STALLED_NS) return;
    }
}

static bool has_chores_in(const struct keeper *keeper, uint64_t buffer) {
    for (const struct chore *chore = keeper->first; chore; chore = chore->next) {
        if (chore->buffer == buffer) return true;
    }
    return false;
}

void keeper_release(struct keeper *keeper, uint64_t buffer) {
    if (!has_chores_in(keeper, buffer)) return;
    pthread_mutex_unlock(&keeper->device->lock);
    keepers_finish();
    pthread_mutex_lock(&keeper->device->lock);
    for (struct chore **place = &keeper->first; *place;) {
        if ((*place)->buffer == buffer) {
            finish_chore(take_chore(keeper, place));
        } else {
            keeper->last = *place;
            place = &(*place)->next;
        }
    }
}
