#include "worker/keeper.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/log.h"
#include "base/thread.h"
#include "worker/remains.h"
#include "worker/session.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A GPU's memory that the client has let go of is held this long at most, while it is copied to RAM.
#define SAVING_NS (5 * SECOND_NS)

// How long a session that has lost its client waits for an executor to finish a command, and for the disk to
// take a piece.
#define BUSY_NS SECOND_NS
#define STALLED_NS (60 * SECOND_NS)

#define MAX_QUEUED_PIECES ((size_t)1 << 18)

struct legacy {
    struct remains remains;
    size_t chore_count;
};

struct chore {
    struct chore *next;
    uint64_t buffer; // or 0 once that is released, and then:
    struct legacy *legacy;
    int64_t load_began_ns;
    struct extent target;
    struct digest digest;
    char label[LABEL_BYTES];
};

static struct keeper *keepers[MAX_DEVICES];
static atomic_size_t unfinished_count;
static atomic_size_t saved_count;

static struct chore *take_chore(struct keeper *keeper, struct chore **place) {
    struct chore *chore = *place;
    *place = chore->next;
    keeper->queued_count--;
    return chore;
}

static void finish_chore(struct chore *chore) {
    if (chore->legacy && !--chore->legacy->chore_count) {
        remains_close(&chore->legacy->remains);
        free(chore->legacy);
    }
    free(chore);
    unfinished_count--;
}

// The digest is checked here because the client's word for it, or the memory since, could be wrong.
static status store_piece(struct keeper *keeper, const struct chore *chore, const uint8_t *bytes,
                          struct error *error) {
    size_t size = extent_bytes(chore->target);
    if (!digest_matches(&chore->digest, bytes, size)) return STATUS_OK;
    return store_add(&keeper->store, &chore->digest, chore->label, bytes, size, chore->load_began_ns, error);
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
        if (!keeper->given_up && keeper->store.full_since_ns != chore->load_began_ns) {
            if (chore->legacy) {
                remains_read(&chore->legacy->remains, chore->target, bytes);
            } else {
                device_peek(device, chore->buffer, chore->target, bytes);
            }
            pthread_mutex_unlock(&device->lock);
            struct error error;
            status result = store_piece(keeper, chore, bytes, &error);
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
    *chore = (struct chore){.buffer = piece->buffer,
                            .load_began_ns = keeper->device->holdings[piece->buffer].allocated_ns,
                            .target = piece->target,
                            .digest = piece->digest};
    memcpy(chore->label, label, LABEL_BYTES);
    *(keeper->first ? &keeper->last->next : &keeper->first) = chore;
    keeper->last = chore;
    keeper->queued_count++;
    unfinished_count++;
    if (keeper->running) return;
    keeper->running = true;
    keepers[keeper->device->index] = keeper;
    keeper->store.options = &session.config.storage.store;
    thread_start(keep, keeper);
}

void keeper_release(struct keeper *keeper, uint64_t buffer) {
    int64_t deadline_ns = clock_now_ns() + SAVING_NS;
    struct legacy *legacy = NULL;
    for (struct chore **place = &keeper->first; buffer && *place;) {
        struct chore *chore = *place;
        if (chore->buffer == buffer) {
            struct remains remains;
            if (!legacy && remains_open(keeper->device, buffer, &remains)) {
                legacy = alloc_zeroed(1, sizeof *legacy);
                legacy->remains = remains;
            }
            if (!legacy || (legacy->chore_count && clock_now_ns() > deadline_ns)) {
                finish_chore(take_chore(keeper, place));
                continue;
            }
            remains_save(keeper->device, buffer, &legacy->remains, chore->target);
            saved_count++;
            chore->buffer = 0;
            chore->legacy = legacy;
            legacy->chore_count++;
        }
        keeper->last = chore;
        place = &chore->next;
    }
    if (legacy) remains_give_up(&legacy->remains);
}

// Whether `*count` has changed within `patience_ns`, going by the calls so far.
static bool is_moving(const atomic_size_t *count, size_t *seen, int64_t *changed_ns, int64_t patience_ns) {
    usleep(1000);
    if (*count != *seen) *changed_ns = clock_now_ns();
    *seen = *count;
    return clock_now_ns() - *changed_ns < patience_ns;
}

// An executor that was waiting for the client holds the lock for good.
static bool empty(struct device *device) {
    size_t seen = saved_count;
    int64_t changed_ns = clock_now_ns();
    while (pthread_mutex_trylock(&device->lock)) {
        if (!is_moving(&saved_count, &seen, &changed_ns, BUSY_NS)) return false;
    }
    status result = STATUS_OK;
    for (uint64_t buffer = 1; buffer < device->table.count && result == STATUS_OK; buffer++) {
        struct error ignored;
        if (!device->table.buffers[buffer]) continue;
        if (keepers[device->index]) keeper_release(keepers[device->index], buffer);
        result = device_release(device, buffer, &ignored);
    }
    device_close(device);
    pthread_mutex_unlock(&device->lock);
    return result == STATUS_OK;
}

void keepers_finish(void) {
    if (!unfinished_count) return;
    for (size_t i = 0; i < MAX_DEVICES; i++) {
        if (open_devices_by_index[i] && !empty(open_devices_by_index[i])) return;
    }
    session_notify(NOTICE_EMPTIED);
    size_t seen = unfinished_count;
    int64_t changed_ns = clock_now_ns();
    while (unfinished_count && is_moving(&unfinished_count, &seen, &changed_ns, STALLED_NS)) continue;
}
