// The two halves of the measuring process. Both time ordinary ggml calls on the plugin's devices.
#pragma once

#include "base/alloc.h"
#include "base/clock.h"
#include "cluster/measurements.h"

#include <ggml-backend.h>

#define ROUNDS 3
#define LEAST_FREE_BYTES (4.0 * MIB)

static inline double seconds_since(int64_t start_ns) {
    return (double)(clock_now_ns() - start_ns) / (double)SECOND_NS;
}

// Sorts the samples. Of an even count, the lower.
double median_of(double *samples, size_t count);

// Both take one backend for each device, and pass over a device that is full. What they allocate lasts until
// the process ends. Links are measured first.
void measure_links(ggml_backend_t *backends, struct measurements *measurements);
void measure_devices(ggml_backend_t *backends, struct measuring *measuring);
