// The backend's methods, through ggml's public calls, on real workers: RPC0 and RPC1 share one.
#include "base/ggml_abi.h"
#include "check.h"
#include "unit/workers.h"

#include <ggml-alloc.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#ifdef __SANITIZE_THREAD__
#define LARGE_COUNT 300000 // it checks every byte
#define MANY_GRAPHS 300
#else
#define LARGE_COUNT 5000000
#define MANY_GRAPHS (MAX_KEPT_GRAPHS + 100)
#endif

#define DEVICE_COUNT 4

static ggml_backend_t backends[DEVICE_COUNT];

struct scene {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
};

static struct scene scene_open(void) {
    return (struct scene){ggml_init((struct ggml_init_params){.mem_size = 4 * MIB, .no_alloc = true}), NULL};
}

static void scene_place(struct scene *scene, int device) {
    scene->buffer = ggml_backend_alloc_ctx_tensors(scene->context, backends[device]);
    CHECK(scene->buffer);
}

static void scene_close(struct scene *scene) {
    ggml_backend_buffer_free(scene->buffer);
    ggml_free(scene->context);
}

static struct ggml_tensor *vector_on(int device, size_t count, struct scene *scene) {
    *scene = scene_open();
    struct ggml_tensor *tensor = ggml_new_tensor_1d(scene->context, GGML_TYPE_F32, (int64_t)count);
    scene_place(scene, device);
    return tensor;
}

static float *random_floats(uint64_t *seed, size_t count) {
    float *values = alloc_zeroed(count, sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = random_float(seed);
    return values;
}

static void check_holds(const struct ggml_tensor *tensor, const void *expected) {
    void *actual = alloc_zeroed(ggml_nbytes(tensor), 1);
    ggml_backend_tensor_get(tensor, actual, 0, ggml_nbytes(tensor));
    CHECK(memcmp(actual, expected, ggml_nbytes(tensor)) == 0);
    free(actual);
}

// Random writes, fills and reads, strided and not, against a copy on the host.
static void *test_memory(void *argument) {
    enum { SIZE = 3 << 20 };
    uint64_t seed = *(const uint64_t *)argument;
    int device = (int)(seed % DEVICE_COUNT);
    ggml_backend_t backend = ggml_backend_dev_init(backends[device]->device, NULL);
    ggml_backend_event_t event = ggml_backend_event_new(backend->device);
    struct scene scene;
    struct ggml_tensor *tensor = vector_on(device, SIZE / 4, &scene);
    uint8_t *model = alloc_zeroed(SIZE, 1);
    uint8_t *host = (uint8_t *)random_floats(&seed, SIZE / 4);
    uint8_t *read = alloc_zeroed(SIZE, 1);
    check_holds(tensor, model);
    for (int round = 0; round < 150; round++) {
        size_t size =
            (size_t)random_between(&seed, 1, 1 << random_between(&seed, 0, 19)) * (round % 2 ? 1 : 2);
        size_t stride = size + (size_t)random_between(&seed, 0, 2);
        size_t host_stride = size + (size_t)random_between(&seed, 0, 2);
        size_t rows = (size_t)random_between(&seed, 1, (int64_t)MIN(SIZE / 2 / (size + 2), 3000));
        size_t offset = (size_t)random_between(&seed, 0, 3) * 1001;
        switch (round % 5) {
        case 0:
            ggml_backend_tensor_memset(tensor, (uint8_t)round, offset, size);
            memset(model + offset, round, size);
            break;
        case 1:
        case 2:
            ggml_backend_tensor_set_2d_async(backend, tensor, host, offset, size, rows, stride, host_stride);
            for (size_t i = 0; i < rows; i++)
                memcpy(model + offset + i * stride, host + i * host_stride, size);
            memset(host + size / 3, round, size / 3); // the write has been copied already
            break;
        default:
            ggml_backend_tensor_get_2d_async(backend, tensor, read, offset, size, rows, stride, host_stride);
            ggml_backend_event_record(event, backend);
            if (round % 2) {
                ggml_backend_synchronize(backend);
            } else {
                ggml_backend_event_synchronize(event);
            }
            for (size_t i = 0; i < rows; i++)
                CHECK(memcmp(read + i * host_stride, model + offset + i * stride, size) == 0);
        }
    }
    check_holds(tensor, model);
    ggml_backend_buffer_clear(scene.buffer, 7);
    check_holds(tensor, memset(model, 7, SIZE));
    free(model), free(host), free(read);
    scene_close(&scene);
    ggml_backend_event_free(event);
    ggml_backend_free(backend);
    return NULL;
}

static void test_threads(void) {
    static uint64_t seeds[] = {0, 1, 2, 4};
    pthread_t threads[COUNT_OF(seeds)];
    for (size_t i = 0; i < COUNT_OF(seeds); i++) pthread_create(&threads[i], NULL, test_memory, &seeds[i]);
    for (size_t i = 0; i < COUNT_OF(seeds); i++) pthread_join(threads[i], NULL);
}

// A copy takes effect at its place in both streams, though its source is overwritten at once.
static void test_copy(int from, int to, size_t count) {
    uint64_t seed = count;
    struct scene scenes[2];
    struct ggml_tensor *source = vector_on(from, count, &scenes[0]);
    struct ggml_tensor *target = vector_on(to, count, &scenes[1]);
    float *values = random_floats(&seed, count);
    ggml_backend_tensor_set(source, values, 0, count * sizeof(float));
    ggml_backend_tensor_memset(target, 1, 0, count * sizeof(float));
    ggml_backend_tensor_copy_async(backends[from], backends[to], source, target);
    ggml_backend_tensor_memset(source, 2, 0, count * sizeof(float));
    check_holds(target, values);
    free(values);
    scene_close(&scenes[0]), scene_close(&scenes[1]);
}

static void test_sum(int ranks, size_t count) {
    ggml_backend_reg_t registry = backends[0]->device->registry;
    void *group = ((ggml_backend_comm_init_t)ggml_backend_reg_get_proc_address(
        registry, "ggml_backend_comm_init"))(backends, (size_t)ranks);
    uint64_t seed = count;
    struct scene scenes[DEVICE_COUNT];
    struct ggml_tensor *tensors[DEVICE_COUNT];
    float *expected = alloc_zeroed(count, sizeof(float));
    for (int rank = 0; rank < ranks; rank++) {
        tensors[rank] = vector_on(rank, count, &scenes[rank]);
        if (ranks == 4 && rank == 2) { // an empty slice, over memory full of NaNs
            ggml_backend_buffer_clear(scenes[rank].buffer, 0xff);
            continue;
        }
        tensors[rank]->flags |= GGML_TENSOR_FLAG_COMPUTE;
        float *values = random_floats(&seed, count);
        ggml_backend_tensor_set(tensors[rank], values, 0, count * sizeof(float));
        for (size_t i = 0; i < count; i++) expected[i] += values[i];
        free(values);
    }
    CHECK(((ggml_backend_comm_allreduce_tensor_t)ggml_backend_reg_get_proc_address(
        registry, "ggml_backend_comm_allreduce_tensor"))(group, tensors));
    for (int rank = 0; rank < ranks; rank++) {
        check_holds(tensors[rank], expected);
        scene_close(&scenes[rank]);
    }
    ((ggml_backend_comm_free_t)ggml_backend_reg_get_proc_address(registry, "ggml_backend_comm_free"))(group);
    free(expected);
}

// More distinct graphs than a device keeps, twice over, and then again in a buffer that reuses the handle.
static void test_graph_cache(int length, int variants) {
    for (int life = 1; life <= 2; life++) {
        struct scene scene = scene_open();
        struct ggml_tensor *input = ggml_new_tensor_1d(scene.context, GGML_TYPE_F32, 1);
        struct ggml_tensor *output = input;
        for (int i = 0; i < length; i++) output = ggml_scale_bias(scene.context, output, 1, 1);
        struct ggml_cgraph *graph = ggml_new_graph(scene.context);
        ggml_build_forward_expand(graph, output);
        scene_place(&scene, 0);
        ggml_backend_tensor_set(input, &(float){(float)life}, 0, sizeof(float));
        for (int round = 0; round < 2 * variants; round++) {
            float factor = (float)(round * 7 % variants);
            memcpy(output->op_params, &factor, sizeof factor);
            CHECK(ggml_backend_graph_compute(backends[0], graph) == GGML_STATUS_SUCCESS);
            check_holds(output, &(float){(float)(life + length - 1) * factor + 1});
        }
        scene_close(&scene);
    }
}

static void custom(struct ggml_tensor *result, const struct ggml_tensor *source, int thread, int count,
                   void *context) {
    (void)result, (void)source, (void)thread, (void)count, (void)context;
}

static void test_answers(void) {
    struct scene scene = scene_open();
    struct ggml_tensor *floats = ggml_new_tensor_2d(scene.context, GGML_TYPE_F32, 256, 2);
    CHECK(ggml_backend_supports_op(backends[0], ggml_cast(scene.context, floats, GGML_TYPE_Q8_0)));
    CHECK(!ggml_backend_supports_op(backends[0], ggml_cast(scene.context, floats, GGML_TYPE_IQ1_S)));
    CHECK(!ggml_backend_supports_op(backends[0], ggml_map_custom1(scene.context, floats, custom, 1, NULL)));
    CHECK(!ggml_backend_supports_buft(backends[0], ggml_backend_get_default_buffer_type(backends[1])));
    CHECK(!ggml_backend_alloc_buffer(backends[0], (size_t)1 << 39) &&
          !ggml_backend_alloc_buffer(backends[0], SIZE_MAX));
    scene_close(&scene);
}

// One worker's session ends for want of use while its peer's goes on, and they link up again.
static void test_session_comes_back(void) {
    struct scene kept;
    struct ggml_tensor *tensor = vector_on(0, 1, &kept);
    ggml_backend_tensor_set(tensor, &(float){5}, 0, sizeof(float));
    test_copy(0, 2, 400000);
    sleep(3);
    test_copy(0, 2, LARGE_COUNT);
    test_copy(2, 0, LARGE_COUNT);
    check_holds(tensor, &(float){5});
    scene_close(&kept);
}

int main(void) {
    struct address workers[] = {worker_start("CPU,CPU", "--cache"), worker_start("CPU", "--cache"), {{0}, 0}};
    setenv("CARAVAN_TRANSPORT", "tcp", 1);
    workers[2] = worker_start("CPU", "--cache");
    unsetenv("CARAVAN_TRANSPORT");
    plugin_load(workers, COUNT_OF(workers));
    for (int i = 0; i < DEVICE_COUNT; i++) {
        char name[16];
        snprintf(name, sizeof name, "RPC%d", i);
        backends[i] = ggml_backend_init_by_name(name, NULL);
        CHECK(backends[i]);
    }
    test_answers();
    test_threads();
    static const size_t counts[] = {1, 2048, 65537, LARGE_COUNT + 1};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        for (int to = 0; to < DEVICE_COUNT; to++) test_copy(0, to, counts[i]);
        test_copy(3, 1, counts[i]);
        for (int ranks = 2; ranks <= DEVICE_COUNT; ranks++) test_sum(ranks, counts[i]);
    }
    test_graph_cache(1, MANY_GRAPHS);
    test_graph_cache(500, 60);
    test_session_comes_back();
    for (int i = 0; i < DEVICE_COUNT; i++) ggml_backend_free(backends[i]);
    return 0;
}
