// A client that holds the key and breaks the protocol gets an error that names the cause. Other sessions go
// on.
#include "base/clock.h"
#include "check.h"
#include "link/handshake.h"
#include "link/key.h"
#include "unit/workers.h"
#include "wire/graph.h"

#include <stdlib.h>
#include <string.h>

#define BUFFER_BYTES 4096

static struct error error;
static struct whereabouts worker = {.address_count = 1};
static struct writer storage;

static int64_t deadline(void) {
    return clock_now_ns() + 30 * SECOND_NS;
}

static void say(struct link *link, struct message message) {
    CHECK_OK(link_send(link, &message, deadline(), &error));
}

static struct message hear(struct link *link, enum message_type type) {
    struct message message;
    CHECK_OK(link_receive(link, type, &message, &storage, deadline(), &error));
    return message;
}

// The session holds buffer 1, of zeros.
static struct link *open_session(void) {
    struct key key;
    struct link *link = NULL;
    CHECK_OK(key_load(&key, &error));
    struct dial dial = {.whereabouts = &worker, .key = &key, .deadline_ns = deadline()};
    CHECK_OK(handshake_dial(&dial, &link, &error));
    hear(link, MESSAGE_DESCRIPTION);
    say(link, (struct message){.type = MESSAGE_OPEN});
    struct message message = hear(link, MESSAGE_TICKET);
    struct ticket ticket;
    CHECK_OK(ticket_decode(message.payload, message.payload_size, &ticket, &error));
    link_close(link);
    dial.preamble.purpose = PURPOSE_CLIENT;
    CHECK(handshake_dial(&dial, &link, &error) == STATUS_DENIED && strstr(error.text, "no such session"));
    memcpy(dial.preamble.session, ticket.session, SESSION_ID_BYTES);
    CHECK(handshake_dial(&dial, &link, &error) == STATUS_DENIED); // the cluster key does not open a session
    key = ticket.key;
    CHECK_OK(handshake_dial(&dial, &link, &error));
    say(link, (struct message){.type = MESSAGE_START});
    say(link, (struct message){.type = MESSAGE_ALLOCATE, .allocate = {1, BUFFER_BYTES}});
    CHECK(hear(link, MESSAGE_REPLY).payload[0] == 1);
    return link;
}

static void ends_with(struct link *link, const char *cause) {
    struct message message;
    say(link, (struct message){.type = MESSAGE_FENCE});
    CHECK_THAT(link_receive(link, MESSAGE_REPLY, &message, &storage, deadline(), &error) == STATUS_DENIED,
               "no failure for: %s", cause);
    CHECK_THAT(strstr(error.text, cause), "'%s' lacks '%s'", error.text, cause);
    link_close(link);
}

static void test_bad_commands(void) {
    static const struct {
        struct message message;
        const char *cause;
    } cases[] = {
        {{.type = MESSAGE_ALLOCATE, .allocate = {1, 64}}, "cannot make buffer 1"},
        {{.type = MESSAGE_ALLOCATE, .allocate = {MAX_BUFFERS, 64}}, "cannot make buffer"},
        {{.type = MESSAGE_RELEASE, .release = {2}}, "no buffer 2"}, // the bystander has one
        {{.type = MESSAGE_FENCE, .device = 1}, "no device 1"},
        {{.type = MESSAGE_READ, .rows = {{1, BUFFER_BYTES}, 1, 1, 0}}, "exceed a buffer"},
        {{.type = MESSAGE_READ, .rows = {{1, 0}, 1, 3, (uint64_t)1 << 63}}, "impossible rows"},
        {{.type = MESSAGE_WRITE, .rows = {{1, 0}, 8, 1, 0}}, "does not match"},
        {{.type = MESSAGE_WRITE_PACKED, .packed = {{1, 0}, 8, 99}}, "names no shadow"},
        {{.type = MESSAGE_FILL, .fill = {{1, UINT64_MAX}, 2, 0}}, "exceed a buffer"},
        {{.type = MESSAGE_COPY, .copy = {{1, 0}, {1, 1}, BUFFER_BYTES}}, "exceed a buffer"},
        {{.type = MESSAGE_RUN, .kept = {0}}, "no graph is kept"},
        {{.type = MESSAGE_GRAPH, .graph = {0, 0, MAX_GRAPH_TENSORS + 1}}, "it may have"},
        {{.type = MESSAGE_GRAPH, .graph = {0, 5, 1}}, "no graph is kept"},
        {{.type = MESSAGE_SEND, .transfer = {{1, 0}, 4, 3, 0, 0}}, "no route"},
        {{.type = MESSAGE_SUM, .sum = {{1, 0}, 4, 6, 0, 1}}, "impossible ranks"},
        {{.type = MESSAGE_TICKET}, "unexpected TICKET"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct link *link = open_session();
        say(link, cases[i].message);
        ends_with(link, cases[i].cause);
    }
}

// One node of the given op that reads a row of floats, and then an index. One field of it is overwritten.
static struct link *session_with_damage(enum ggml_op op, enum ggml_type type, size_t field, uint64_t value) {
    struct tensor_record records[] = {
        {.type = GGML_TYPE_F32, .at = {1, 0}, .counts = {8, 1, 1, 1}, .strides = {4, 32, 32, 32}},
        {.type = GGML_TYPE_I32, .at = {1, 64}, .counts = {1, 1, 1, 1}, .strides = {4, 4, 4, 4}},
        {.type = type,
         .op = op,
         .flags = GGML_TENSOR_FLAG_COMPUTE,
         .at = {1, 128},
         .counts = {8, 1, 1, 1},
         .strides = {4, 32, 32, 32},
         .sources = {3, 2}},
    };
    memcpy((char *)&records[2] + field, &value, sizeof value);
    struct writer payload = {0};
    flat_graph_encode(&(struct flat_graph){records, 3}, NULL, &payload);
    struct link *link = open_session();
    say(link, (struct message){.type = MESSAGE_GRAPH,
                               .graph = {0, 0, 3},
                               .payload = payload.data,
                               .payload_size = payload.size});
    writer_free(&payload);
    return link;
}

#define FIELD(name) offsetof(struct tensor_record, name)

static struct link *session_with_graph(enum ggml_op op, enum ggml_type type) {
    return session_with_damage(op, type, FIELD(type), type);
}

static void test_bad_fields(void) {
    static const struct {
        size_t field;
        uint64_t value;
        const char *cause;
    } cases[] = {
        {FIELD(type), 999, "unknown type"},
        {FIELD(op), 999, "unknown op"},
        {FIELD(counts[0]), 7, "do not agree"},
        {FIELD(strides[0]), 1 << 20, "exceed a buffer"},
        {FIELD(at.offset), BUFFER_BYTES, "exceed a buffer"},
        {FIELD(sources[0]), REFERENCE_SELF, "does not precede"},
        {FIELD(at.buffer), 2, "no buffer 2"}, // the bystander's
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        ends_with(session_with_damage(GGML_OP_GET_ROWS, GGML_TYPE_F32, cases[i].field, cases[i].value),
                  cases[i].cause);
}

static struct message index_write(const int32_t *index) {
    return (struct message){.type = MESSAGE_WRITE,
                            .rows = {{1, 64}, sizeof *index, 1, 0},
                            .payload = (const uint8_t *)index,
                            .payload_size = sizeof *index};
}

// A good index is replaced in each of the ways that a client has.
static void test_bad_indices(void) {
    static const int32_t good = 0, past_the_end = 1, negative = -1;
    const struct {
        struct message change;
        const char *cause;
    } cases[] = {
        {index_write(&past_the_end), "GET_ROWS was given row 1 of "},
        {index_write(&negative), "GET_ROWS was given row -1 of "},
        {{.type = MESSAGE_FILL, .fill = {{1, 65}, 1, 1}}, "GET_ROWS was given row 256 of "},
        {{.type = MESSAGE_COPY, .copy = {{1, 1024}, {1, 64}, 1}}, "GET_ROWS was given row 7 of "},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct link *link = session_with_graph(GGML_OP_GET_ROWS, GGML_TYPE_F32);
        say(link, (struct message){.type = MESSAGE_FILL, .fill = {{1, 1024}, 1, 7}});
        say(link, index_write(&good));
        say(link, (struct message){.type = MESSAGE_RUN});
        say(link, (struct message){.type = MESSAGE_FENCE});
        hear(link, MESSAGE_REPLY);
        say(link, cases[i].change);
        say(link, (struct message){.type = MESSAGE_RUN});
        ends_with(link, cases[i].cause);
    }
}

static void test_bad_graphs(void) {
    struct message run = {.type = MESSAGE_RUN};
    struct link *link = session_with_graph(GGML_OP_GET_ROWS, GGML_TYPE_F32);
    say(link, (struct message){.type = MESSAGE_RELEASE, .release = {1}});
    say(link, run);
    ends_with(link, "no graph is kept");

    ends_with(session_with_graph(GGML_OP_CUSTOM, GGML_TYPE_F32), "custom ops");

    link = session_with_graph(GGML_OP_SQR, GGML_TYPE_I32); // ggml asserts on these types
    say(link, run);
    ends_with(link, "ggml stopped");
}

static void test_device(const char *name) {
    worker.addresses[0] = worker_start(name, "--cache");
    struct link *bystander = open_session();
    say(bystander, (struct message){.type = MESSAGE_ALLOCATE, .allocate = {2, BUFFER_BYTES}});
    hear(bystander, MESSAGE_REPLY);
    say(bystander, (struct message){.type = MESSAGE_FILL, .fill = {{2, 0}, BUFFER_BYTES, 42}});
    test_bad_commands();
    test_bad_fields();
    test_bad_indices();
    test_bad_graphs();
    say(bystander, (struct message){.type = MESSAGE_READ, .rows = {{2, 100}, 1, 1, 0}});
    CHECK(hear(bystander, MESSAGE_REPLY).payload[0] == 42);
    link_close(bystander);
}

int main(void) {
    test_device("CPU");
    setenv("GGML_BACKEND_PATH", MOCK_GPU, 1);
    test_device("Mock0");
    writer_free(&storage);
    return 0;
}
