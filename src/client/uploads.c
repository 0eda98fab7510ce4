#include "client/uploads.h"

#include "client/cluster.h"
#include "client/progress.h"
#include "client/upload_threads.h"

#include <stdlib.h>
#include <string.h>

// Weights that are in no mapped file must be copied; this bounds the copies for a device.
#define MAX_COPIED_BYTES (8 * PIECE_BYTES)

pthread_mutex_t uploads_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t uploads_changed = PTHREAD_COND_INITIALIZER;

// With `order`: from the first upload until a command finds all of them, on every device, finished.
static bool loading;

static bool extents_meet(struct extent a, struct extent b) {
    if (a.offset >= b.offset + extent_span(b) || b.offset >= a.offset + extent_span(a)) return false;
    if (a.count == 1 || b.count == 1 || a.stride != b.stride) return true;
    // A fused tensor's segments are written as interleaved rows.
    uint64_t column = (b.offset % a.stride + a.stride - a.offset % a.stride) % a.stride;
    return column < a.size || column + b.size > a.stride;
}

static bool any_upload_meets(const struct uploads *uploads, uint64_t buffer, struct extent target) {
    for (const struct upload *upload = uploads->first; upload; upload = upload->next) {
        if (upload->buffer == buffer && extents_meet(upload->target, target)) return true;
    }
    return false;
}

static void queue(struct remote_device *device, struct upload *upload) {
    struct uploads *uploads = &device->uploads;
    pthread_mutex_lock(&uploads_lock);
    if (upload->bytes) {
        while (uploads->copied_bytes >= MAX_COPIED_BYTES) pthread_cond_wait(&uploads_changed, &uploads_lock);
        uploads->copied_bytes += extent_bytes(upload->target);
    }
    *(uploads->first ? &uploads->last->next : &uploads->first) = upload;
    uploads->last = upload;
    if (!uploads->next_to_offer) uploads->next_to_offer = upload;
    upload_threads_start(device);
    pthread_cond_broadcast(&uploads_changed);
    pthread_mutex_unlock(&uploads_lock);
}

void uploads_finish_first(struct uploads *uploads) {
    struct upload *upload = uploads->first;
    uploads->first = upload->next;
    if (upload->bytes) uploads->copied_bytes -= extent_bytes(upload->target);
    free(upload->bytes);
    writer_free(&upload->leaf);
    free(upload);
}

static struct upload *upload_new(struct remote_device *device, const struct ggml_tensor *tensor,
                                 struct origin *origin, struct extent target, bool completes_tensor) {
    struct upload *upload = alloc_zeroed(1, sizeof *upload);
    upload->buffer = location_of(tensor, 0).buffer;
    upload->target = upload->source = target;
    upload->origin = origin;
    struct error ignored;
    if (completes_tensor && device->description->is_cpu && ggml_is_quantized(tensor->type) &&
        flatten_leaf(&device->flattener, tensor, &ignored) == STATUS_OK) {
        upload->lay_out = flat_graph_message(MESSAGE_LAY_OUT, &device->flattener.graph, &upload->leaf);
    }
    return upload;
}

static void queue_copies(struct remote_device *device, const struct ggml_tensor *tensor, const uint8_t *data,
                         struct extent source, struct extent target, bool is_whole) {
    for (uint64_t done = 0; done < extent_bytes(target) && !cluster.failed;) {
        struct extent part = extent_part(target, done, PIECE_BYTES);
        struct extent rows = extent_part(source, done, PIECE_BYTES);
        done += extent_bytes(part);
        struct upload *upload =
            upload_new(device, tensor, origins_for_memory(), part, is_whole && done == extent_bytes(target));
        upload->source.offset -= location_of(tensor, 0).offset;
        memcpy(upload->tensor, tensor->name, sizeof upload->tensor - 1);
        upload->bytes = alloc_resized(NULL, extent_bytes(part));
        for (uint64_t row = 0; row < rows.count; row++)
            memcpy(upload->bytes + row * rows.size, data + rows.offset + row * rows.stride, rows.size);
        queue(device, upload);
    }
}

// GGUF's convention. No cache or input has such a name, and the scheduler's copies end in a number.
static bool is_named_as_weights(const struct ggml_tensor *tensor) {
    const char *suffix = strrchr(tensor->name, '.');
    return tensor->op == GGML_OP_NONE && suffix &&
           (strcmp(suffix, ".weight") == 0 || strcmp(suffix, ".bias") == 0);
}

bool uploads_take(struct remote_device *device, const struct ggml_tensor *tensor, const uint8_t *data,
                  struct extent target, size_t host_stride) {
    uint64_t buffer = location_of(tensor, 0).buffer;
    if (loading) {
        pthread_mutex_lock(&uploads_lock);
        while (any_upload_meets(&device->uploads, buffer, target))
            pthread_cond_wait(&uploads_changed, &uploads_lock);
        pthread_mutex_unlock(&uploads_lock);
    }
    if (!tensor->buffer || cluster.failed ||
        (target.count > 1 && MIN(target.stride, host_stride) < target.size))
        return false;
    // Under tensor split no buffer is marked, so there weights are known by their file or their name. Looking
    // the file up is too slow for the inputs of every token, which go to buffers that graphs have used.
    bool is_marked = tensor->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    bool may_be_unmarked = tensor->buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY &&
                           !handle_set_has(&device->graphed_handles, buffer);
    struct extent source = {0, target.size, target.count, target.count > 1 ? host_stride : 0};
    struct origin *origin = is_marked || may_be_unmarked ? origins_for_mapping(data, &source) : NULL;
    if (!origin && !is_marked && !(may_be_unmarked && is_named_as_weights(tensor))) return false;
    loading = true;
    progress_expect(device->rank, buffer, tensor->buffer->size, extent_bytes(target));
    bool is_whole = !tensor->view_src && extent_bytes(target) == ggml_nbytes(tensor);
    if (origin) {
        struct upload *upload = upload_new(device, tensor, origin, target, is_whole);
        upload->source = source;
        queue(device, upload);
    } else {
        queue_copies(device, tensor, data, source, target, is_whole);
    }
    return true;
}

void uploads_settle(struct remote_device *device) {
    if (!loading) return;
    pthread_mutex_lock(&uploads_lock);
    while (device->uploads.thread_count) pthread_cond_wait(&uploads_changed, &uploads_lock);
    loading = false;
    for (size_t rank = 0; rank < cluster.device_count; rank++)
        loading |= cluster.devices[rank].uploads.thread_count > 0;
    pthread_mutex_unlock(&uploads_lock);
    if (loading) return;
    origins_close_all();
    progress_finish();
}

void uploads_cancel(struct remote_device *device, uint64_t buffer) {
    pthread_mutex_lock(&uploads_lock);
    for (struct upload *upload = device->uploads.first; upload; upload = upload->next) {
        if (upload->buffer == buffer) upload->cancelled = true;
    }
    pthread_mutex_unlock(&uploads_lock);
}
