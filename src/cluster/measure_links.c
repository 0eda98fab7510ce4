#include "base/alloc.h"
#include "base/plugin_extras.h"
#include "cluster/measuring.h"

#include <ggml-alloc.h>
#include <math.h>
#include <stdlib.h>

#define SMALL_BYTES 4
#define FIRST_BULK_BYTES (64 * KIB)
#define MAX_BULK_BYTES MIB
#define BULK_SECONDS 0.02 // a transfer that takes this long is large enough
#define TRIPS 9
#define LATENCY_SECONDS 0.04 // fewer trips are made once they have taken this long
#define BOUNCES 4            // between two devices, for each trip from the client

struct ends {
    ggml_backend_t *backends;
    struct measurements *measurements;
    struct ggml_tensor *tensors[MAX_DEVICES]; // NULL on a device that is full
    uint8_t bytes[MAX_BULK_BYTES];
};

static int compare_numbers(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

double median_of(double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, compare_numbers);
    return samples[(count - 1) / 2];
}

// It must pass for an activation: the plugin sends an input that has not changed as a few bytes.
static struct ggml_tensor front_of(const struct ggml_tensor *tensor, size_t size) {
    struct ggml_tensor front = *tensor;
    front.op = GGML_OP_ADD;
    front.ne[0] = (int64_t)(size / sizeof(float));
    front.nb[1] = front.nb[2] = front.nb[3] = size;
    return front;
}

// The client asks `from` for the bytes.
static double time_read(struct ends *ends, size_t from, size_t size) {
    int64_t start_ns = clock_now_ns();
    ggml_backend_tensor_get(ends->tensors[from], ends->bytes, 0, size);
    return seconds_since(start_ns);
}

// The bytes go to and fro between two devices, an odd number of times.
static double time_copies(struct ends *ends, size_t from, size_t to, size_t size, int copies) {
    struct ggml_tensor fronts[2] = {front_of(ends->tensors[from], size), front_of(ends->tensors[to], size)};
    int64_t start_ns = clock_now_ns();
    for (int i = 0; i < copies; i++) ggml_backend_tensor_copy(&fronts[i % 2], &fronts[1 - i % 2]);
    time_read(ends, to, SMALL_BYTES);
    return seconds_since(start_ns);
}

static double time_transfer(struct ends *ends, size_t from, size_t to, size_t size) {
    return to == CLIENT ? time_read(ends, from, size) : time_copies(ends, from, to, size, 1);
}

static double find_latency(struct ends *ends, size_t from, size_t to, double *transfer_seconds) {
    double transfers[TRIPS];
    double bounces[TRIPS];
    time_transfer(ends, from, to, SMALL_BYTES); // this one may have to connect
    size_t count = 0;
    for (int64_t start_ns = clock_now_ns();
         count < TRIPS && (count < 2 || seconds_since(start_ns) < LATENCY_SECONDS); count++) {
        transfers[count] = time_transfer(ends, from, to, SMALL_BYTES);
        if (to != CLIENT) bounces[count] = time_copies(ends, from, to, SMALL_BYTES, 1 + BOUNCES);
    }
    *transfer_seconds = median_of(transfers, count);
    if (to == CLIENT) return *transfer_seconds / 2;
    return fmax(median_of(bounces, count) - *transfer_seconds, 0) / BOUNCES;
}

// The sizes on the way up also open TCP's window.
static double find_rate(struct ends *ends, size_t from, size_t to, double empty_seconds) {
    size_t size = FIRST_BULK_BYTES;
    double best = time_transfer(ends, from, to, size);
    while (size < MAX_BULK_BYTES && best < 4 * empty_seconds + BULK_SECONDS) {
        size *= 4;
        best = time_transfer(ends, from, to, size);
    }
    for (int round = 1; round < ROUNDS && best < 10 * BULK_SECONDS; round++)
        best = fmin(best, time_transfer(ends, from, to, size));
    return (double)size / fmax(best - empty_seconds, best / 20);
}

static void measure_link(struct ends *ends, size_t from, size_t to) {
    struct link_facts *link = &ends->measurements->links[from][to];
    double empty_seconds = 0;
    link->seconds = find_latency(ends, from, to, &empty_seconds);
    link->bytes_per_second = find_rate(ends, from, to, empty_seconds);
    ggml_backend_dev_t device = ggml_backend_get_device(ends->backends[from]);
    transport_function *name_transport = (transport_function *)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), TRANSPORT_FUNCTION);
    name_transport(device, to == CLIENT ? NULL : ggml_backend_get_device(ends->backends[to]), link->transport,
                   sizeof link->transport);
    ends->measurements->links[to][from] = *link;
}

void measure_links(ggml_backend_t *backends, struct measurements *measurements) {
    struct ends *ends = alloc_zeroed(1, sizeof *ends);
    ends->backends = backends;
    ends->measurements = measurements;
    for (size_t i = 0; i < measurements->device_count; i++) {
        if (measurements->devices[i].free_bytes < LEAST_FREE_BYTES) continue;
        struct ggml_context *context =
            ggml_init((struct ggml_init_params){ggml_tensor_overhead(), NULL, true});
        struct ggml_tensor *tensor =
            ggml_new_tensor_1d(context, GGML_TYPE_F32, MAX_BULK_BYTES / sizeof(float));
        ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backends[i]);
        if (!buffer) continue;
        ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
        ends->tensors[i] = tensor;
    }
    for (size_t i = 0; i < measurements->device_count; i++) {
        if (!ends->tensors[i]) continue;
        measure_link(ends, i, CLIENT);
        for (size_t j = 0; j < i; j++) {
            if (ends->tensors[j]) measure_link(ends, j, i);
        }
    }
    free(ends);
}
