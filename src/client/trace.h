// CARAVAN_TRACE: one timeline of the client and its workers, in the JSON trace-event format that Perfetto
// opens. Every call does nothing while tracing is off, and is safe from any thread.
#pragma once

#include "client/cluster.h"

// After the devices are known.
MUST_CHECK status trace_open(const char *path, struct error *error);
bool trace_is_on(void);

// With `order`, on a new session: measures how far the worker's clock is from ours.
void trace_align_clock(struct remote *remote);

// From `start_ns` until now.
void trace_client_span(const char *name, const struct remote_device *device, int64_t start_ns);

// With the hub's lock.
void trace_worker_span(const struct remote_device *device, const struct message *span);
