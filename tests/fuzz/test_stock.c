// A stock client's graphs give on a worker what they give on ggml's CPU backend, and a bad request ends that
// client's session alone.
#include "base/clock.h"
#include "base/descriptor.h"
#include "fuzz/scene.h"
#include "fuzz/stock_requests.h"
#include "link/socket.h"
#include "link/tcp.h"
#include "unit/workers.h"

#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

// Where a tensor's description holds these.
enum {
    AT_TYPE = 8,
    AT_BUFFER = 12,
    AT_COUNTS = 20,
    AT_STRIDES = 36,
    AT_OP = 52,
    AT_SOURCES = 124,
    AT_DATA = 220
};

struct client {
    struct link *link;
    struct stock_buffer buffer;
};

static struct error error;
static struct address worker;
static int worker_log;
static struct writer request;
static uint8_t reply[SCENE_BUFFER_BYTES];

static int64_t deadline(void) {
    return clock_now_ns() + 30 * SECOND_NS;
}

static void begin(enum stock_command command) {
    request.size = 0;
    stock_begin(&request, command);
}

static status say(const struct client *client) {
    stock_end(&request, STOCK_HEADER_BYTES);
    return link_write_all(client->link, request.data, request.size, deadline(), &error);
}

// Returns the reply's first number.
static uint64_t ask(const struct client *client, size_t reply_size) {
    CHECK_OK(say(client));
    CHECK_OK(link_read_all(client->link, reply, STOCK_SIZE_BYTES, deadline(), &error));
    CHECK(load_fixed(reply, STOCK_SIZE_BYTES) == reply_size);
    CHECK_OK(link_read_all(client->link, reply, reply_size, deadline(), &error));
    return load_fixed(reply, MIN(reply_size, 8));
}

static struct stock_buffer allocate(const struct client *client, uint32_t device) {
    begin(STOCK_ALLOCATE);
    write_fixed(&request, device, 4);
    write_fixed(&request, SCENE_BUFFER_BYTES, 8);
    uint64_t id = ask(client, 16);
    CHECK(id && load_fixed(reply + 8, 8) == SCENE_BUFFER_BYTES);
    begin(STOCK_BASE);
    write_fixed(&request, id, 8);
    return (struct stock_buffer){id, ask(client, 8)};
}

static struct client connect_client(void) {
    struct client client;
    struct tcp_race race;
    int socket = -1;
    tcp_race_start(&race, &worker, 1);
    CHECK_OK(tcp_race_next(&race, deadline(), &socket, &error));
    tcp_race_end(&race);
    CHECK_OK(socket_link_open(socket, &client.link, &error));
    descriptor_close(&socket);
    begin(STOCK_HELLO);
    write_bytes(&request, (uint8_t[STOCK_HELLO_BYTES]){0}, STOCK_HELLO_BYTES);
    CHECK((uint8_t)ask(&client, 4 + STOCK_HELLO_BYTES) == RPC_PROTO_MAJOR_VERSION);
    client.buffer = allocate(&client, 0);
    return client;
}

static void begin_on(enum stock_command command, const struct client *client,
                     const struct ggml_tensor *tensor, uint64_t offset) {
    begin(command);
    stock_write_tensor(&request, tensor, client->buffer);
    write_fixed(&request, offset, 8);
}

static const uint8_t *fetch(const struct client *client, const struct ggml_tensor *tensor) {
    begin_on(STOCK_READ, client, tensor, 0);
    write_fixed(&request, ggml_nbytes(tensor), 8);
    ask(client, ggml_nbytes(tensor));
    return reply;
}

static void upload(const struct client *client, const struct ggml_tensor *tensor) {
    begin_on(STOCK_WRITE, client, tensor, 0);
    write_bytes(&request, tensor->data, ggml_nbytes(tensor));
    CHECK_OK(say(client));
}

static void randomise(struct ggml_tensor *tensor, uint64_t *seed) {
    static float values[SCENE_BUFFER_BYTES / sizeof(float)];
    CHECK(ggml_nelements(tensor) <= (int64_t)COUNT_OF(values));
    for (int64_t i = 0; i < ggml_nelements(tensor); i++) {
        values[i] = 1 + random_float(seed) / 2;
        if (tensor->type == GGML_TYPE_I32) ((int32_t *)tensor->data)[i] = (int32_t)(1 - i);
        if (tensor->type == GGML_TYPE_I64) ((int64_t *)tensor->data)[i] = 1 - i;
    }
    if (tensor->type == GGML_TYPE_I32 || tensor->type == GGML_TYPE_I64) return;
    ggml_quantize_chunk(tensor->type, values, tensor->data, 0, ggml_nrows(tensor), tensor->ne[0], NULL);
}

static float value_at(enum ggml_type type, const uint8_t *bytes, int64_t index) {
    union {
        float f32;
        int32_t i32;
        ggml_fp16_t f16;
    } value = {0};
    memcpy(&value, bytes + index * ggml_type_size(type), ggml_type_size(type));
    if (type == GGML_TYPE_F16) return ggml_fp16_to_fp32(value.f16);
    return type == GGML_TYPE_F32 ? value.f32 : (float)value.i32;
}

// The second round has new inputs, and only asks for the last graph again.
static void test_graph(const struct client *client, ggml_backend_t cpu, int number) {
    struct ggml_context *context = NULL;
    struct ggml_cgraph *graph = scene_graph(number, &context);
    const struct ggml_tensor *result = ggml_graph_node(graph, -1);
    begin(STOCK_ALLOC_SIZE);
    stock_write_question(&request, result, client->buffer);
    CHECK(ask(client, 8) == ggml_nbytes(result));
    for (uint64_t round = 0, seed = 1; round < 2; round++) {
        for (int i = 0; i < graph->leaf_count; i++) {
            randomise(graph->leaves[i], &seed);
            upload(client, graph->leaves[i]);
        }
        begin(round ? STOCK_RECOMPUTE : STOCK_COMPUTE);
        if (round) write_fixed(&request, 0, 4);
        if (!round) stock_write_graph(&request, graph, client->buffer);
        CHECK_OK(say(client));
        CHECK(ggml_backend_graph_compute(cpu, graph) == GGML_STATUS_SUCCESS);
        const uint8_t *theirs = fetch(client, result);
        for (int64_t i = 0; i < ggml_nelements(result); i++) {
            float wanted = value_at(result->type, result->data, i);
            CHECK_THAT(fabsf(value_at(result->type, theirs, i) - wanted) <= 0.01f * fabsf(wanted) + 1e-3f,
                       "graph %d differs at %d", number, (int)i);
        }
    }
    ggml_free(context);
}

static void test_buffers(const struct client *client, const struct ggml_cgraph *graph) {
    const struct ggml_tensor *input = graph->leaves[1];
    struct client second = {client->link, allocate(client, 0)};
    CHECK(client->buffer.base == stock_buffer_base(0, 1) && second.buffer.base == stock_buffer_base(0, 2));
    CHECK(fetch(&second, input)[0] == 0);
    begin(STOCK_CLEAR);
    write_fixed(&request, second.buffer.id, 8);
    write_fixed(&request, 42, 1);
    ask(client, 0);
    for (uint32_t device = 0; device < SCENE_DEVICES; device++) {
        struct client third = {client->link, allocate(client, device)};
        begin(STOCK_COPY);
        stock_write_tensor(&request, input, second.buffer);
        stock_write_tensor(&request, input, third.buffer);
        CHECK(ask(client, 1) == (device == 0));
        CHECK(fetch(&third, input)[ggml_nbytes(input) - 1] == (device == 0 ? 42 : 0));
    }
    if (RPC_PROTO_MAJOR_VERSION >= 5) {
        begin_on(STOCK_FILL, &second, input, 1);
        write_fixed(&request, 2, 8);
        write_fixed(&request, 7, 1);
        ask(client, 0);
        CHECK(memcmp(fetch(&second, input), (uint8_t[]){42, 7, 7, 42}, 4) == 0);
    }
    begin(STOCK_INIT_TENSOR);
    stock_write_tensor(&request, graph->leaves[0], client->buffer);
    ask(client, 0);
    begin_on(STOCK_WRITE_BY_HASH, client, input, 0);
    write_fixed(&request, 0, 8);
    CHECK(ask(client, 1) == 0);
}

static void check_ends(struct client *client, const char *cause) {
    CHECK(ftruncate(worker_log, 0) == 0);
    CHECK_OK(say(client));
    CHECK(link_read_all(client->link, reply, 1, deadline(), &error) == STATUS_CLOSED);
    link_close(client->link);
    char logged[1024] = "";
    CHECK(pread(worker_log, logged, sizeof logged - 1, 0) >= 0);
    CHECK_THAT(strstr(logged, cause), "'%s' lacks '%s'", logged, cause);
}

// The graph is a product, whose description comes last.
static void test_bad_graphs(const struct ggml_cgraph *graph, struct stock_buffer foreign) {
    const struct {
        const char *cause;
        size_t at, width;
        uint64_t value;
    } cases[] = {
        {"unknown type", AT_TYPE, 4, GGML_TYPE_COUNT},
        {"unknown op", AT_OP, 4, GGML_OP_COUNT},
        {"custom ops", AT_OP, 4, GGML_OP_MAP_CUSTOM2},
        {"do not agree", AT_COUNTS, 4, 9},
        {"exceed a buffer", AT_STRIDES + 4, 4, SCENE_BUFFER_BYTES},
        {"exceed a buffer", AT_DATA, 8, foreign.base - 64},
        {"not in this device's memory", AT_BUFFER, 8, foreign.id},
        {"does not precede", AT_SOURCES, 8, (uintptr_t)graph->nodes[0]},
        {"does not describe", AT_SOURCES, 8, 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct client client = connect_client();
        begin(STOCK_COMPUTE);
        stock_write_graph(&request, graph, client.buffer);
        store_fixed(request.data + request.size - STOCK_TENSOR_BYTES + cases[i].at, cases[i].value,
                    cases[i].width);
        check_ends(&client, cases[i].cause);
    }
}

static void test_bad_requests(const struct ggml_cgraph *graph) {
    struct client client = connect_client();
    begin_on(STOCK_READ, &client, graph->leaves[0], 1);
    write_fixed(&request, SCENE_BUFFER_BYTES, 8);
    check_ends(&client, "exceed a buffer");

    client = connect_client();
    begin(STOCK_COMPUTE);
    stock_write_graph(&request, graph, client.buffer);
    CHECK_OK(say(&client));
    begin(STOCK_RELEASE);
    write_fixed(&request, client.buffer.id, 8);
    ask(&client, 0);
    begin(STOCK_RECOMPUTE);
    write_fixed(&request, 0, 4);
    check_ends(&client, "no graph is kept");
}

static void start_worker(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/log", test_home());
    worker_log = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    int own_log = dup(STDERR_FILENO);
    CHECK(worker_log >= 0 && own_log >= 0 && dup2(worker_log, STDERR_FILENO) >= 0);
    worker = worker_start("CPU,CPU", "--stock-clients");
    CHECK(dup2(own_log, STDERR_FILENO) >= 0);
}

int main(void) {
    ggml_backend_load_all();
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    start_worker();
    struct client client = connect_client();
    struct ggml_context *context = NULL;
    const struct ggml_cgraph *product = scene_graph(0, &context);
    test_buffers(&client, product);
    test_bad_graphs(product, client.buffer);
    test_bad_requests(product);
    for (int number = 0; number < SCENE_GRAPHS; number++) test_graph(&client, cpu, number);
    link_close(client.link);
    ggml_free(context);
    ggml_backend_free(cpu);
    ggml_quantize_free();
    writer_free(&request);
    return 0;
}
