// Weights load in the background. ggml hands them over one device after another, so each write is only noted
// here, and then every device's threads (upload_threads.h) work at once.
//
// An upload takes its place in the device's stream later than it was made. That is invisible because any
// command that could tell waits for the uploads first.
#pragma once

#include "client/origins.h"
#include "wire/piece.h"

struct remote_device;

// One write of weights.
struct upload {
    struct upload *next;
    uint64_t buffer;
    struct extent target;
    struct origin *origin;
    struct extent source; // in the origin's file, or else in the tensor
    char tensor[GGML_MAX_NAME];
    uint8_t *bytes;         // a copy, if there is no file
    struct message lay_out; // to follow an upload that completes its tensor
    struct writer leaf;     // its payload; empty if there is none
    _Atomic bool cancelled;
};

// A device's uploads, under `uploads_lock`. Starts zeroed.
struct uploads {
    struct upload *first; // the oldest that is not finished
    struct upload *last;
    struct upload *next_to_offer;
    size_t copied_bytes;
    struct batch *first_batch;
    struct batch *last_batch;
    size_t batch_count;
    int thread_count;
    bool offering;
};

extern pthread_mutex_t uploads_lock;
extern pthread_cond_t uploads_changed;

// With `order`, for a write of `target.count` rows that lie `host_stride` apart. Returns true if it is
// weights, and has been taken on. Otherwise the caller sends it; no upload to the same bytes is still under
// way.
bool uploads_take(struct remote_device *device, const struct ggml_tensor *tensor, const uint8_t *data,
                  struct extent target, size_t host_stride);

// With `order`. Waits until the device's uploads are all in its stream.
void uploads_settle(struct remote_device *device);

// With `order`, for a buffer that is about to be released.
void uploads_cancel(struct remote_device *device, uint64_t buffer);

// With `uploads_lock`, for the upload threads.
void uploads_finish_first(struct uploads *uploads);
