// Commands on ggml's devices and buffers.
#include "driver.h"

#include "base/alloc.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIDE 8

static ggml_backend_buffer_t buffers[MAX_SLOTS];

static ggml_backend_dev_t device_named(const char *name) {
    ggml_backend_dev_t device = ggml_backend_dev_by_name(name);
    require(device, "no such device");
    return device;
}

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
}

// DEVICE: its free MiB.
static void free_memory(char **arguments) {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    ggml_backend_dev_memory(device_named(arguments[0]), &free_bytes, &total_bytes);
    printf("%zu", free_bytes / MIB);
}

// SLOT DEVICE MIB: "granted" or "refused".
static void allocate(char **arguments) {
    ggml_backend_buffer_t *buffer = &buffers[number(arguments[0], MAX_SLOTS)];
    *buffer = ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(device_named(arguments[1])),
                                             number(arguments[2], 1 << 20) * MIB);
    printf(*buffer ? "granted" : "refused");
}

// SLOT
static void release(char **arguments) {
    ggml_backend_buffer_free(buffers[number(arguments[0], MAX_SLOTS)]);
}

// SLOT TEXT COUNT: touches the whole buffer, and writes the text so many times. How many are read back.
static void echo(char **arguments) {
    ggml_backend_buffer_t buffer = buffers[number(arguments[0], MAX_SLOTS)];
    size_t length = strlen(arguments[1]);
    size_t size = length * number(arguments[2], 1 << 20);
    char *bytes = alloc_zeroed(size, 1);
    for (size_t at = 0; at < size; at++) bytes[at] = arguments[1][at % length];
    struct ggml_context *context = new_context();
    struct ggml_tensor *tensor = ggml_new_tensor_1d(context, GGML_TYPE_I8, (int64_t)size);
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
    ggml_backend_buffer_clear(buffer, 1);
    ggml_backend_tensor_set(tensor, bytes, 0, size);
    memset(bytes, 0, size);
    ggml_backend_tensor_get(tensor, bytes, 0, size);
    size_t intact = 0;
    for (size_t at = 0; at < size; at += length) intact += memcmp(bytes + at, arguments[1], length) == 0;
    printf("%zu", intact);
    ggml_free(context);
    free(bytes);
}

// SLOT: writes the whole buffer as one tensor of weights, of zeros and a mark every 64 MiB. How many marks
// are read back.
static void load_marks(char **arguments) {
    ggml_backend_buffer_t buffer = buffers[number(arguments[0], MAX_SLOTS)];
    size_t size = ggml_backend_buffer_get_size(buffer);
    char *bytes = alloc_zeroed(size, 1); // what is never written takes no memory
    for (size_t at = 0; at < size; at += 64 * MIB) bytes[at] = (char)(1 + at / (64 * MIB));
    struct ggml_context *context = new_context();
    struct ggml_tensor *tensor = ggml_new_tensor_1d(context, GGML_TYPE_I8, (int64_t)size);
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_set(tensor, bytes, 0, size);
    size_t intact = 0;
    for (size_t at = 0; at < size; at += 64 * MIB) {
        char mark = 0;
        ggml_backend_tensor_get(tensor, &mark, at, 1);
        intact += mark == bytes[at];
    }
    printf("%zu", intact);
    ggml_free(context);
    free(bytes);
}

// DEVICE COUNT: appends a tensor of COUNT ones, which may be none, to [5], doubles that and sums it.
static void sum_ones(char **arguments) {
    ggml_backend_t backend = ggml_backend_dev_init(device_named(arguments[0]), NULL);
    struct ggml_context *context = new_context();
    struct ggml_tensor *five = ggml_new_tensor_1d(context, GGML_TYPE_F32, 1);
    struct ggml_tensor *ones =
        ggml_new_tensor_1d(context, GGML_TYPE_F32, (int64_t)number(arguments[1], 1024));
    struct ggml_tensor *sum = ggml_sum(
        context, ggml_concat(context, ggml_scale(context, five, 2), ggml_scale(context, ones, 2), 0));
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, sum);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backend);
    require(buffer, "cannot allocate");
    float value = 5;
    ggml_backend_tensor_set(five, &value, 0, sizeof value);
    value = 1;
    for (size_t at = 0; at < ggml_nbytes(ones); at += sizeof value)
        ggml_backend_tensor_set(ones, &value, at, sizeof value);
    require(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS, "cannot compute");
    ggml_backend_tensor_get(sum, &value, 0, sizeof value);
    printf("%g", value);
    ggml_backend_buffer_free(buffer);
    ggml_free(context);
    ggml_backend_free(backend);
}

// DEVICE DEVICE DEVICE: each holds a matrix of its own numbers. For each ordered pair, a view of a row of
// one is copied into a view of a row of the other. All three matrices.
static void trade_rows(char **arguments) {
    struct {
        struct ggml_context *context;
        ggml_backend_buffer_t buffer;
        struct ggml_tensor *matrix, *rows[SIDE];
    } sides[3];
    float values[SIDE * SIDE];
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        struct ggml_context *context = sides[i].context = new_context();
        struct ggml_tensor *matrix = sides[i].matrix = ggml_new_tensor_2d(context, GGML_TYPE_F32, SIDE, SIDE);
        for (size_t row = 0; row < SIDE; row++)
            sides[i].rows[row] = ggml_view_1d(context, matrix, SIDE, row * matrix->nb[1]);
        sides[i].buffer = ggml_backend_alloc_ctx_tensors_from_buft(
            context, ggml_backend_dev_buffer_type(device_named(arguments[i])));
        require(sides[i].buffer, "cannot allocate");
        for (size_t at = 0; at < COUNT_OF(values); at++) values[at] = (float)(100 * i + at);
        ggml_backend_tensor_set(matrix, values, 0, sizeof values);
    }
    for (size_t from = 0; from < COUNT_OF(sides); from++) {
        for (size_t to = 0; to < COUNT_OF(sides); to++)
            ggml_backend_tensor_copy(sides[from].rows[1 + to], sides[to].rows[2 + 2 * from]);
    }
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        ggml_backend_tensor_get(sides[i].matrix, values, 0, sizeof values);
        for (size_t at = 0; at < COUNT_OF(values); at++) printf("%g ", values[at]);
        ggml_backend_buffer_free(sides[i].buffer);
        ggml_free(sides[i].context);
    }
}

const struct command buffer_commands[] = {{"free_memory", 1, free_memory}, {"allocate", 3, allocate},
                                          {"release", 1, release},         {"echo", 3, echo},
                                          {"load_marks", 1, load_marks},   {"sum_ones", 2, sum_ones},
                                          {"trade_rows", 3, trade_rows},   {0}};
