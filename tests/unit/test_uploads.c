// Weights load in the background, yet every read sees what the writes would have left in order.
#include "base/descriptor.h"
#include "base/ggml_abi.h"
#include "base/host.h"
#include "check.h"
#include "unit/workers.h"

#include <fcntl.h>
#include <ggml-alloc.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct weights {
    struct ggml_context *context;
    struct ggml_tensor *tensor;
    ggml_backend_buffer_t buffer;
};

static struct weights weights_on(const char *device, size_t size) {
    struct weights weights = {.context =
                                  ggml_init((struct ggml_init_params){.mem_size = KIB, .no_alloc = true})};
    weights.tensor = ggml_new_tensor_1d(weights.context, GGML_TYPE_I8, (int64_t)size);
    weights.buffer = ggml_backend_alloc_ctx_tensors_from_buft(
        weights.context, ggml_backend_dev_buffer_type(ggml_backend_dev_by_name(device)));
    CHECK(weights.buffer);
    ggml_backend_buffer_set_usage(weights.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return weights;
}

static void weights_free(struct weights *weights) {
    ggml_backend_buffer_free(weights->buffer);
    ggml_free(weights->context);
}

// A file that is zero but for `content`, which is repeated at its end.
static const uint8_t *map_model(const char *name, const uint8_t *content, size_t content_size, size_t size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", test_home(), name);
    int file = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
    CHECK(descriptor_write_at(file, content, content_size, 0) &&
          descriptor_write_at(file, content, content_size, size - content_size));
    close(file);
    file = open(path, O_RDONLY);
    const uint8_t *mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    CHECK(file >= 0 && mapped != MAP_FAILED);
    close(file);
    return mapped;
}

// The second round finds pieces on the worker, while the writes that they overlap are still being sent.
static void test_overlapping_writes(const char *device, const uint8_t *content, size_t size) {
    const uint8_t *mapped = map_model(device, content, size, size);
    uint8_t *expected = alloc_zeroed(size, 1);
    uint8_t *actual = alloc_zeroed(size, 1);
    for (int round = 0; round < 2; round++) {
        struct weights weights = weights_on(device, size);
        memset(expected, 0, size);
        for (uint64_t write = 0; write < 60; write++) {
            uint64_t seed = write % 2 ? write : 100 * (uint64_t)round + write;
            size_t length = (size_t)random_between(&seed, 1, 1 << random_between(&seed, 4, 23));
            size_t stride =
                write % 4 < 2 && length < 4096 ? 4096 : length + (size_t)random_between(&seed, 0, 1) * 70;
            size_t host_stride = length + (size_t)random_between(&seed, 0, 2) * 3000;
            size_t rows =
                (size_t)random_between(&seed, 1, (int64_t)MAX(size / 2 / MAX(stride, host_stride), 1));
            size_t offset = (size_t)random_between(&seed, 0, (int64_t)size / 3);
            const uint8_t *source =
                (write % 5 ? mapped : content) + random_between(&seed, 0, (int64_t)size / 3);
            ggml_backend_tensor_set_2d(weights.tensor, source, offset, length, rows, stride, host_stride);
            for (size_t i = 0; i < rows; i++)
                memcpy(expected + offset + i * stride, source + i * host_stride, length);
        }
        if (round) munmap((void *)mapped, size);
        ggml_backend_tensor_get(weights.tensor, actual, 0, size);
        CHECK(memcmp(actual, expected, size) == 0);
        weights_free(&weights);
    }
    free(expected);
    free(actual);
}

#ifdef __SANITIZE_ADDRESS__
#define HUGE_BYTES (256 * MIB) // the same steps, in a tenth of the time
#else
#define HUGE_BYTES (3 * KIB * MIB)
#endif

static void test_huge_tensor(const uint8_t *content) {
    const size_t size = HUGE_BYTES;
    const uint8_t *mapped = map_model("huge", content, KIB, size);
    struct weights weights = weights_on("RPC2", size);
    uint64_t before = host_resident_bytes(getpid());
    ggml_backend_tensor_set(weights.tensor, mapped, 0, size);
    munmap((void *)mapped, size);
    usleep(300000);
    uint64_t during = host_resident_bytes(getpid());
    uint8_t tail[KIB];
    ggml_backend_tensor_get(weights.tensor, tail, size - KIB, KIB);
    CHECK(memcmp(tail, content, KIB) == 0);
    CHECK(before > 0 && MAX(during, host_resident_bytes(getpid())) < before + 32 * MIB);
    weights_free(&weights);
}

int main(void) {
    const size_t size = 24 * MIB;
    uint64_t seed = 4;
    uint8_t *content = alloc_zeroed(size, 1);
    for (size_t i = 0; i < size; i++) content[i] = (uint8_t)random_next(&seed);
    memcpy(content, (const uint8_t[]){'G', 'G', 'U', 'F'}, 4);
    struct address workers[3] = {worker_start("CPU", "--cache")};
    setenv("CARAVAN_TRANSPORT", "tcp", 1);
    workers[1] = worker_start("CPU", "--cache");
    workers[2] = worker_start("CPU", "--no-cache");
    unsetenv("CARAVAN_TRANSPORT");
    plugin_load(workers, COUNT_OF(workers));
    test_overlapping_writes("RPC0", content, size);
    test_overlapping_writes("RPC1", content, size);
    test_huge_tensor(content);
    free(content);
    return 0;
}
