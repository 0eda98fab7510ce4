#include "client/upload_threads.h"

#include "base/thread.h"
#include "client/failure.h"
#include "client/progress.h"
#include "client/stream.h"
#include "client/windows.h"
#include "link/handover.h"
#include "store/digest.h"

#include <stdlib.h>
#include <string.h>

// Enough to keep a worker's reading threads busy, and little enough that hashing the first batch delays
// nothing.
#define BATCH_BYTES (8 * PIECE_BYTES)
#define MAX_BATCHES 4

struct batch {
    struct batch *next;
    size_t count;
    uint64_t bytes;
    struct batched {
        struct piece piece;
        struct upload *upload;
        bool is_last; // of its upload
        bool offered;
    } entries[MAX_OFFERED_PIECES];
    uint64_t ticket;
    uint8_t fates[MAX_OFFERED_PIECES]; // of the entries that were offered
};

// What the worker said of an origin.
struct acquaintance {
    uint64_t serial;
    bool wants_offers;
    bool wants_digests;
};

struct offerer {
    struct remote_device *device;
    uint64_t done_bytes; // of the upload being cut
    uint8_t *scratch;
};

// By rank and file number. Only the device's offering thread uses them.
static struct acquaintance acquaintances[MAX_DEVICES][MAX_MODEL_FILES];

// With `uploads_lock`. A batch has one origin, which is introduced just before it.
static struct batch *cut_batch(struct offerer *offerer, uint64_t limit_bytes) {
    struct uploads *uploads = &offerer->device->uploads;
    struct batch *batch = alloc_zeroed(1, sizeof *batch);
    const struct origin *origin = uploads->next_to_offer->origin;
    for (struct upload *upload = uploads->next_to_offer;
         upload && upload->origin == origin && batch->count < MAX_OFFERED_PIECES &&
         batch->bytes < limit_bytes;
         upload = uploads->next_to_offer) {
        struct batched *entry = &batch->entries[batch->count++];
        entry->upload = upload;
        entry->piece.buffer = upload->buffer;
        entry->piece.file = origin->serial % MAX_MODEL_FILES;
        entry->piece.target = extent_part(upload->target, offerer->done_bytes, PIECE_BYTES);
        entry->piece.source = extent_part(upload->source, offerer->done_bytes, PIECE_BYTES);
        memcpy(entry->piece.tensor, upload->tensor, sizeof upload->tensor);
        batch->bytes += extent_bytes(entry->piece.target);
        offerer->done_bytes += extent_bytes(entry->piece.target);
        entry->is_last = offerer->done_bytes == extent_bytes(upload->target);
        if (!entry->is_last) continue;
        uploads->next_to_offer = upload->next;
        offerer->done_bytes = 0;
    }
    return batch;
}

static const struct acquaintance *introduce(struct remote_device *device, const struct origin *origin) {
    uint64_t number = origin->serial % MAX_MODEL_FILES;
    struct acquaintance *acquaintance = &acquaintances[device->rank][number];
    if (acquaintance->serial == origin->serial) return acquaintance;
    if (device->remote->is_local && origin->file >= 0) handover_send(&device->remote->ticket, origin->file);
    // Our folders are no business of a worker's.
    const char *slash = strrchr(origin->path, '/');
    struct message message = message_with_text(MESSAGE_FILE, slash ? slash + 1 : origin->path);
    const struct file_identity *identity = &origin->identity;
    message.file.number = number;
    message.file.device = identity->device;
    message.file.inode = identity->inode;
    message.file.size = identity->size;
    message.file.modified_ns = identity->modified_ns;
    message.file.changed_ns = identity->changed_ns;
    uint8_t reply[NUMBERS_REPLY_BYTES] = {0};
    stream_await(device, stream_post(device, message, destination_of(reply, sizeof reply)));
    *acquaintance =
        (struct acquaintance){origin->serial, load_fixed(reply, 8) != 0, load_fixed(reply + 8, 8) != 0};
    return acquaintance;
}

static status offer(struct offerer *offerer, struct batch *batch, struct writer *payload,
                    struct error *error) {
    struct origin *origin = batch->entries[0].upload->origin;
    const struct acquaintance *worker = introduce(offerer->device, origin);
    size_t count = 0;
    for (struct batched *entry = batch->entries; entry < batch->entries + batch->count; entry++) {
        struct piece *piece = &entry->piece;
        if (!worker->wants_offers || entry->upload->cancelled || cluster.failed) continue;
        piece->has_digest = worker->wants_digests;
        if (piece->has_digest && entry->upload->bytes) {
            piece->digest = digest_of(entry->upload->bytes, extent_bytes(piece->target));
        } else if (piece->has_digest) {
            TRY(origin_digest(origin, piece->source, offerer->scratch, &piece->digest, error));
        }
        piece_write(payload, piece);
        entry->offered = true;
        count++;
    }
    struct message message = {.type = MESSAGE_OFFER, .payload = payload->data, .payload_size = payload->size};
    if (count) batch->ticket = stream_post(offerer->device, message, destination_of(batch->fates, count));
    return STATUS_OK;
}

static void thread_ends(struct uploads *uploads) {
    uploads->thread_count--;
    pthread_cond_broadcast(&uploads_changed);
    pthread_mutex_unlock(&uploads_lock);
}

static status send_piece(struct windows *windows, const struct batched *entry, uint8_t *scratch,
                         struct error *error) {
    const struct piece *piece = &entry->piece;
    bool pulled = false;
    TRY(windows_offer(windows, piece, entry->upload->origin, entry->upload->bytes, &pulled, error));
    if (pulled) {
        progress_advance(extent_bytes(piece->target), true);
        return STATUS_OK;
    }
    for (uint64_t done = 0; done < extent_bytes(piece->target) && !cluster.failed;) {
        struct extent target = extent_part(piece->target, done, CHUNK_BYTES);
        if (!entry->upload->bytes)
            TRY(origin_read(entry->upload->origin, extent_part(piece->source, done, CHUNK_BYTES), scratch,
                            error));
        stream_post(windows->device,
                    (struct message){
                        .type = MESSAGE_WRITE,
                        .rows = {{piece->buffer, target.offset}, target.size, target.count, target.stride},
                        .payload = entry->upload->bytes ? entry->upload->bytes + done : scratch,
                        .payload_size = extent_bytes(target)},
                    NO_REPLY);
        done += extent_bytes(target);
        progress_advance(extent_bytes(target), true);
    }
    return STATUS_OK;
}

static status resolve(struct windows *windows, const struct batched *entry, enum piece_fate fate,
                      uint8_t *scratch, struct error *error) {
    struct remote_device *device = windows->device;
    const struct upload *upload = entry->upload;
    if (fate == PIECE_LOADED) {
        progress_advance(extent_bytes(entry->piece.target), false);
    } else {
        TRY(send_piece(windows, entry, scratch, error));
    }
    if (fate == PIECE_SEND_AND_KEEP) {
        struct writer payload = {0};
        piece_write(&payload, &entry->piece);
        stream_post(
            device,
            (struct message){.type = MESSAGE_KEEP, .payload = payload.data, .payload_size = payload.size},
            NO_REPLY);
        writer_free(&payload);
    }
    if (!entry->is_last) return STATUS_OK;
    if (upload->leaf.size) stream_post(device, upload->lay_out, NO_REPLY);
    return origin_check(upload->origin, error);
}

static void resolve_batch(struct remote_device *device, const struct batch *batch, uint8_t *scratch) {
    stream_await(device, batch->ticket);
    const uint8_t *fate = batch->fates;
    const struct origin *origin = batch->entries[0].upload->origin;
    struct error error;
    struct windows windows;
    windows_begin(&windows, device);
    for (const struct batched *entry = batch->entries; entry < batch->entries + batch->count; entry++) {
        enum piece_fate answer = entry->offered ? (enum piece_fate) * fate++ : PIECE_SEND;
        if (!cluster.failed && !entry->upload->cancelled &&
            resolve(&windows, entry, answer, scratch, &error) != STATUS_OK) {
            failure_raise(NULL, error.text);
        }
        if (!entry->is_last) continue;
        pthread_mutex_lock(&uploads_lock);
        uploads_finish_first(&device->uploads);
        pthread_cond_broadcast(&uploads_changed);
        pthread_mutex_unlock(&uploads_lock);
    }
    windows_end(&windows);
    // The worker read the file later than resolve() checked it.
    if (windows.opened_count && origin_check(origin, &error) != STATUS_OK) failure_raise(NULL, error.text);
}

static void *send_batches(void *argument) {
    struct remote_device *device = argument;
    struct uploads *uploads = &device->uploads;
    uint8_t *scratch = alloc_resized(NULL, CHUNK_BYTES);
    pthread_mutex_lock(&uploads_lock);
    while (uploads->first_batch) {
        struct batch *batch = uploads->first_batch;
        pthread_mutex_unlock(&uploads_lock);
        resolve_batch(device, batch, scratch);
        pthread_mutex_lock(&uploads_lock);
        uploads->first_batch = batch->next;
        uploads->batch_count--;
        pthread_cond_broadcast(&uploads_changed);
        free(batch);
    }
    free(scratch);
    thread_ends(uploads);
    return NULL;
}

static void *offer_batches(void *argument) {
    struct offerer offerer = {.device = argument, .scratch = alloc_resized(NULL, PIECE_BYTES)};
    struct uploads *uploads = &offerer.device->uploads;
    struct writer payload = {0};
    pthread_mutex_lock(&uploads_lock);
    // Batches start small, so that the link is busy from the first moment.
    for (uint64_t limit_bytes = PIECE_BYTES; uploads->next_to_offer;
         limit_bytes = MIN(2 * limit_bytes, BATCH_BYTES)) {
        while (uploads->batch_count == MAX_BATCHES) pthread_cond_wait(&uploads_changed, &uploads_lock);
        struct batch *batch = cut_batch(&offerer, limit_bytes);
        pthread_mutex_unlock(&uploads_lock);
        struct error error;
        payload.size = 0;
        if (offer(&offerer, batch, &payload, &error) != STATUS_OK) failure_raise(NULL, error.text);
        pthread_mutex_lock(&uploads_lock);
        *(uploads->first_batch ? &uploads->last_batch->next : &uploads->first_batch) = batch;
        uploads->last_batch = batch;
        if (uploads->batch_count++) continue;
        uploads->thread_count++;
        thread_start(send_batches, offerer.device);
    }
    writer_free(&payload);
    free(offerer.scratch);
    uploads->offering = false;
    thread_ends(uploads);
    return NULL;
}

void upload_threads_start(struct remote_device *device) {
    if (device->uploads.offering) return;
    device->uploads.offering = true;
    device->uploads.thread_count++;
    thread_start(offer_batches, device);
}
