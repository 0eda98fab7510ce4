#include "worker/weights.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "link/handover.h"
#include "worker/session.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_READERS 8

// The pieces of one OFFER, shared out among reading threads.
struct harvest {
    struct weights *weights;
    struct piece pieces[MAX_OFFERED_PIECES];
    struct region regions[MAX_OFFERED_PIECES];
    uint8_t *fates;
    size_t count;
    size_t reader_count;
    atomic_size_t next;
    pthread_mutex_t lock; // for the pacing, and for writes to the device
};

static void origin_close(struct origin *origin) {
    if (origin->known) descriptor_close(&origin->same_file);
    library_close(origin->library);
    *origin = (struct origin){.same_file = -1};
}

static int claim_same_file(const struct message *command) {
    struct file_identity theirs = {command->file.device, command->file.inode, command->file.size,
                                   command->file.modified_ns, command->file.changed_ns};
    int file = handover_claim(theirs.device, theirs.inode);
    struct file_identity ours = file_identity_of(file);
    if (!file_identity_equal(&ours, &theirs)) descriptor_close(&file);
    return file;
}

status weights_note_file(struct weights *weights, const struct message *command, bool *wants_offers,
                         bool *wants_digests, struct error *error) {
    if (command->file.number >= MAX_MODEL_FILES)
        return FAIL(error, STATUS_INVALID, "a file's number is too large");
    struct origin *origin = &weights->origins[command->file.number];
    origin_close(origin);
    origin->known = true;
    message_text(command, origin->label, sizeof origin->label);
    origin->same_file = claim_same_file(command);
    const struct storage *storage = &session.config.storage;
    if (!session.client_is_local && *storage->models)
        origin->library = library_open(storage->models, command->file.size);
    // Shared memory is as quick as any disk, so a local client is spared the hashing, and a second copy.
    *wants_digests = !session.client_is_local && (origin->library || storage->has_store);
    *wants_offers = *wants_digests || origin->same_file >= 0;
    return STATUS_OK;
}

static bool read_from_store(const struct piece *piece, uint8_t *bytes) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    const struct shelf *shelf = &session.config.storage.store.shelf;
    enum entry_state state = entry_read(shelf, &piece->digest, bytes, extent_bytes(piece->target));
    if (state == ENTRY_SOUND) entry_touch(shelf, &piece->digest);
    if (state == ENTRY_DAMAGED) {
        unlink(entry_path(shelf, &piece->digest).text);
        if (!atomic_flag_test_and_set(&warned))
            log_line("%s held damaged weights; they are fetched again", shelf->path);
    }
    return state == ENTRY_SOUND;
}

static bool read_piece(const struct origin *origin, const struct piece *piece, uint8_t *bytes) {
    if (origin->same_file >= 0) return model_file_read(origin->same_file, piece->source, bytes);
    if (!piece->has_digest) return false;
    return (session.config.storage.has_store && read_from_store(piece, bytes)) ||
           (origin->library && library_read(origin->library, piece, bytes));
}

static enum piece_fate load_piece(struct harvest *harvest, size_t index, struct writer *staging) {
    const struct piece *piece = &harvest->pieces[index];
    const struct origin *origin = &harvest->weights->origins[piece->file];
    const struct storage *storage = &session.config.storage;
    struct region region = harvest->regions[index];
    size_t size = extent_bytes(piece->target);
    bool may_keep = piece->has_digest && storage->has_store;
    pthread_mutex_lock(&harvest->lock);
    bool by_link = origin->same_file < 0 && pacing_prefers_link(&harvest->weights->pacing, size);
    pthread_mutex_unlock(&harvest->lock);
    if (by_link) {
        bool stored = may_keep && entry_touch(&storage->store.shelf, &piece->digest);
        return may_keep && !stored && !origin->library ? PIECE_SEND_AND_KEEP : PIECE_SEND;
    }
    // Whatever a failed read leaves in place, the piece is then sent over it.
    bool in_place = region_is_plain(region, size);
    staging->size = 0;
    uint8_t *bytes = in_place ? region.address : write_span(staging, size);
    int64_t start_ns = clock_now_ns();
    if (!read_piece(origin, piece, bytes)) return may_keep ? PIECE_SEND_AND_KEEP : PIECE_SEND;
    int64_t elapsed_ns = clock_now_ns() - start_ns;
    pthread_mutex_lock(&harvest->lock);
    pacing_note_disk(&harvest->weights->pacing, size, elapsed_ns, (int64_t)harvest->reader_count);
    if (!in_place)
        region_write_rows(region, bytes, piece->target.size, piece->target.count, piece->target.stride);
    pthread_mutex_unlock(&harvest->lock);
    return PIECE_LOADED;
}

static void *read_pieces(void *argument) {
    struct harvest *harvest = argument;
    struct writer staging = {0};
    for (size_t i = harvest->next++; i < harvest->count; i = harvest->next++) {
        harvest->fates[i] = (uint8_t)load_piece(harvest, i, &staging);
    }
    writer_free(&staging);
    return NULL;
}

static status take_piece(const struct weights *weights, struct reader *reader, struct piece *piece,
                         struct error *error) {
    piece_read(reader, piece);
    return !reader->failed && weights->origins[piece->file].known
               ? STATUS_OK
               : FAIL(error, STATUS_INVALID, "malformed piece");
}

static status read_offer(struct harvest *harvest, const struct message *command, struct error *error) {
    struct reader reader = {.at = command->payload, .left = command->payload_size};
    do {
        if (harvest->count == MAX_OFFERED_PIECES)
            return FAIL(error, STATUS_TOO_LARGE, "an offer has too many pieces");
        struct piece *piece = &harvest->pieces[harvest->count];
        TRY(take_piece(harvest->weights, &reader, piece, error));
        TRY(device_region(harvest->weights->device, (struct location){piece->buffer, piece->target.offset},
                          extent_span(piece->target), &harvest->regions[harvest->count++], error));
    } while (reader.left);
    return STATUS_OK;
}

status weights_load(struct weights *weights, const struct message *command, struct writer *fates,
                    struct error *error) {
    struct harvest *harvest = alloc_zeroed(1, sizeof *harvest);
    harvest->weights = weights;
    status result = read_offer(harvest, command, error);
    if (result == STATUS_OK) {
        pthread_mutex_init(&harvest->lock, NULL);
        harvest->fates = write_span(fates, harvest->count);
        harvest->reader_count = MIN(harvest->count, (size_t)MIN(session.config.thread_count, MAX_READERS));
        pthread_t helpers[MAX_READERS];
        size_t started = 0;
        while (started + 1 < harvest->reader_count &&
               !pthread_create(&helpers[started], NULL, read_pieces, harvest))
            started++;
        read_pieces(harvest);
        while (started) pthread_join(helpers[--started], NULL);
        pthread_mutex_destroy(&harvest->lock);
    }
    free(harvest);
    return result;
}

status weights_keep(struct weights *weights, struct keeper *keeper, const struct message *command,
                    struct error *error) {
    struct reader reader = {.at = command->payload, .left = command->payload_size};
    struct piece piece;
    TRY(take_piece(weights, &reader, &piece, error));
    ggml_backend_buffer_t buffer = NULL;
    TRY(buffer_table_find(&weights->device->table, (struct location){piece.buffer, piece.target.offset},
                          extent_span(piece.target), &buffer, error));
    if (piece.has_digest && session.config.storage.has_store)
        keeper_add(keeper, &piece, weights->origins[piece.file].label);
    return STATUS_OK;
}
