// An output head under ggml's tensor split, tied or not, against the same graph on one device.
#include "base/alloc.h"
#include "check.h"
#include "unit/workers.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <math.h>
#include <string.h>

#define DEVICE_COUNT 3
#define DEPTH 96

struct shape {
    bool is_tied;
    bool has_soft_cap;
    int64_t rows;
    int64_t tokens;
};

struct scene {
    struct ggml_context *weights;
    struct ggml_context *nodes;
    ggml_backend_buffer_t buffer;
    ggml_gallocr_t allocator;
    struct ggml_tensor *logits;
};

static struct ggml_backend_meta_split_state split_of(const struct ggml_tensor *tensor, void *unused) {
    (void)unused;
    struct ggml_backend_meta_split_state state = {.axis = GGML_BACKEND_SPLIT_AXIS_MIRRORED, .n_segments = 1};
    if (strcmp(tensor->name, "untied") != 0) return state;
    state.axis = GGML_BACKEND_SPLIT_AXIS_1;
    for (int rank = 0; rank < DEVICE_COUNT; rank++) state.ne[rank] = tensor->ne[1] / DEVICE_COUNT;
    return state;
}

static void fill_randomly(struct ggml_tensor *tensor, uint64_t seed) {
    float *values = alloc_zeroed(ggml_nelements(tensor), sizeof *values);
    void *bytes = alloc_zeroed(ggml_nbytes(tensor), 1);
    for (int64_t i = 0; i < ggml_nelements(tensor); i++) values[i] = random_float(&seed);
    ggml_quantize_chunk(tensor->type, values, bytes, 0, tensor->ne[1], tensor->ne[0], NULL);
    ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
    free(bytes);
    free(values);
}

static struct scene compute(ggml_backend_t backend, struct shape shape) {
    struct ggml_init_params parameters = {.mem_size = MIB, .no_alloc = true};
    struct scene scene = {.weights = ggml_init(parameters), .nodes = ggml_init(parameters)};
    struct ggml_tensor *head = ggml_new_tensor_2d(scene.weights, GGML_TYPE_Q8_0, DEPTH, shape.rows);
    struct ggml_tensor *state = ggml_new_tensor_2d(scene.weights, GGML_TYPE_F32, DEPTH, shape.tokens);
    ggml_set_name(head, shape.is_tied ? "tied" : "untied");
    scene.buffer = ggml_backend_alloc_ctx_tensors(scene.weights, backend);
    fill_randomly(head, 1);
    fill_randomly(state, 2);
    scene.logits = ggml_mul_mat(scene.nodes, head, ggml_rms_norm(scene.nodes, state, 1e-5f));
    if (shape.has_soft_cap) {
        scene.logits = ggml_tanh(scene.nodes, ggml_scale(scene.nodes, scene.logits, 1.0f / 30));
        scene.logits = ggml_scale(scene.nodes, scene.logits, 30);
    }
    ggml_set_output(scene.logits);
    struct ggml_cgraph *graph = ggml_new_graph(scene.nodes);
    ggml_build_forward_expand(graph, scene.logits);
    scene.allocator = ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend));
    CHECK(ggml_gallocr_alloc_graph(scene.allocator, graph));
    ggml_backend_buffer_set_usage(scene.logits->buffer, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    return scene;
}

static void scene_close(struct scene *scene) {
    ggml_gallocr_free(scene->allocator);
    ggml_backend_buffer_free(scene->buffer);
    ggml_free(scene->nodes);
    ggml_free(scene->weights);
}

static void check_close(const float *actual, const float *expected, size_t count) {
    for (size_t i = 0; i < count; i++) CHECK(fabsf(actual[i] - expected[i]) < 1e-4f);
}

static void test_head(ggml_backend_t split, ggml_backend_t single, struct shape shape) {
    struct scene whole = compute(single, shape);
    struct scene shared = compute(split, shape);
    size_t count = shape.rows * shape.tokens;
    float *expected = alloc_zeroed(count, sizeof(float));
    float *actual = alloc_zeroed(count, sizeof(float));
    ggml_backend_tensor_get(whole.logits, expected, 0, count * sizeof(float));
    ggml_backend_tensor_get_async(split, shared.logits, actual, 0, count * sizeof(float));
    ggml_backend_synchronize(split);
    check_close(actual, expected, count);
    uint64_t seed = count;
    for (int round = 0; shape.is_tied && round < 30; round++) {
        size_t first = (size_t)random_between(&seed, 0, (int64_t)count - 1);
        size_t length = (size_t)random_between(&seed, 1, (int64_t)(count - first));
        ggml_backend_tensor_get(shared.logits, actual, first * sizeof(float), length * sizeof(float));
        check_close(actual, expected + first, length);
    }
    free(actual);
    free(expected);
    scene_close(&shared);
    scene_close(&whole);
}

int main(void) {
    struct address workers[] = {worker_start("CPU,CPU", "--no-cache"), worker_start("CPU", "--no-cache")};
    plugin_load(workers, COUNT_OF(workers));
    ggml_backend_dev_t devices[DEVICE_COUNT] = {
        ggml_backend_dev_by_name("RPC0"), ggml_backend_dev_by_name("RPC1"), ggml_backend_dev_by_name("RPC2")};
    ggml_backend_t single = ggml_backend_dev_init(devices[1], NULL);
    ggml_backend_t split =
        ggml_backend_dev_init(ggml_backend_meta_device(devices, DEVICE_COUNT, split_of, NULL), NULL);
    static const struct shape shapes[] = {{true, false, 3, 1},    {true, true, 201, 5},
                                          {true, true, 768, 1},   {true, false, 3003, 5},
                                          {false, false, 768, 1}, {false, true, 3003, 5}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) test_head(split, single, shapes[i]);
    ggml_backend_free(split);
    ggml_backend_free(single);
    return 0;
}
