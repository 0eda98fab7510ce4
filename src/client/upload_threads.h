// The two threads that carry out a device's uploads. One cuts them into pieces, hashes those and offers them
// in batches; the other takes the worker's answers and sends what it lacks. Several batches are under way at
// once, so hashing overlaps sending, and nothing waits a round trip.
#pragma once

struct remote_device;

// With `uploads_lock`, after an upload has been queued. Each thread ends when it runs out of work.
void upload_threads_start(struct remote_device *device);
