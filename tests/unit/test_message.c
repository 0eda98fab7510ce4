// Messages, descriptions and preambles survive the trip, and damaged ones are refused.
#include "check.h"
#include "wire/description.h"
#include "wire/message.h"

#include <string.h>

static struct error error;

static void test_varints(void) {
    struct writer writer = {0};
    for (int bit = 0; bit < 64; bit++) write_varint(&writer, (uint64_t)1 << bit);
    write_varint(&writer, UINT64_MAX);
    struct reader reader = {.at = writer.data, .left = writer.size};
    for (int bit = 0; bit < 64; bit++) CHECK(read_varint(&reader) == (uint64_t)1 << bit);
    CHECK(read_varint(&reader) == UINT64_MAX && reader_finished(&reader));
    CHECK(read_varint(&reader) == 0 && reader.failed);
    writer.data[writer.size - 1] = 2; // a 65th bit
    reader = (struct reader){.at = writer.data + writer.size - 10, .left = 10};
    CHECK(read_varint(&reader) == 0 && reader.failed);
    writer_free(&writer);
}

static void test_every_type(void) {
    uint64_t seed = 1;
    for (enum message_type type = 0; type < MESSAGE_TYPE_COUNT; type++) {
        struct message sent = {.type = type, .device = 3};
        for (size_t i = 0; i < COUNT_OF(sent.fields); i++) sent.fields[i] = random_next(&seed) >> 9 * i;
        struct writer frame = {0};
        message_encode(&sent, &frame);
        size_t size = frame.size - FRAME_HEADER_BYTES;
        CHECK(load_fixed(frame.data, FRAME_HEADER_BYTES) == size);
        struct message received;
        CHECK_OK(message_decode(frame.data + FRAME_HEADER_BYTES, size, &received, &error));
        CHECK(received.type == type && received.device == 3);
        for (size_t i = 0; i < COUNT_OF(sent.fields); i++)
            CHECK(!received.fields[i] || received.fields[i] == sent.fields[i]);
        if (type == MESSAGE_SUM) CHECK(memcmp(received.fields, sent.fields, sizeof sent.fields) == 0);
        for (size_t cut = 0; cut < size; cut++) {
            CHECK(message_decode(frame.data + FRAME_HEADER_BYTES, cut, &received, &error) == STATUS_INVALID);
        }
        writer_free(&frame);
    }
    struct message message;
    CHECK(message_decode((const uint8_t[]){MESSAGE_TYPE_COUNT, 0}, 2, &message, &error) == STATUS_INVALID);
    CHECK(message_decode((const uint8_t[]){MESSAGE_FENCE, 0, 7}, 3, &message, &error) == STATUS_INVALID);
    const uint8_t reply[] = {MESSAGE_REPLY, 0, 7};
    CHECK_OK(message_decode(reply, 3, &message, &error));
    CHECK(message.payload_size == 1 && message.payload[0] == 7);
}

static void test_description(void) {
    static struct description sent = {.device_count = 1,
                                      .devices = {{.name = "CPU", .alignment = 64}},
                                      .whereabouts = {"name", 1, {{"::1", 9}}}};
    static struct description received;
    struct writer bytes = {0};
    description_encode(&sent, &bytes);
    CHECK_OK(description_decode(bytes.data, bytes.size, &received, &error));
    CHECK(strcmp(received.whereabouts.addresses[0].host, "::1") == 0 && received.devices[0].alignment == 64);
    for (int op = 0; op < GGML_OP_COUNT; op++) CHECK(received.vocabulary.ops[op] == op);
    for (size_t cut = 0; cut < bytes.size; cut += 97)
        CHECK(description_decode(bytes.data, cut, &received, &error) != STATUS_OK);

    // A worker whose ggml numbers two ops the other way round, and lacks a third.
    uint8_t *add = memmem(bytes.data, bytes.size, "\3ADD", 4);
    uint8_t *mul = memmem(bytes.data, bytes.size, "\3MUL", 4);
    uint8_t *log = memmem(bytes.data, bytes.size, "\3LOG", 4);
    CHECK(add && mul && log);
    for (int i = 1; i < 4; i++) {
        uint8_t letter = add[i];
        add[i] = mul[i];
        mul[i] = letter;
    }
    log[1] = 'F';
    CHECK_OK(description_decode(bytes.data, bytes.size, &received, &error));
    CHECK(received.vocabulary.ops[GGML_OP_ADD] == GGML_OP_MUL &&
          received.vocabulary.ops[GGML_OP_MUL] == GGML_OP_ADD);
    CHECK(received.vocabulary.ops[GGML_OP_LOG] == WORD_UNKNOWN);
    writer_free(&bytes);
}

static void test_preamble(void) {
    struct preamble sent = {PURPOSE_PEER, 5, 70000, {1, 2, 3}};
    struct preamble received;
    uint8_t bytes[PREAMBLE_BYTES];
    preamble_encode(&sent, bytes);
    CHECK_OK(preamble_decode(bytes, &received, &error));
    CHECK(received.purpose == PURPOSE_PEER && received.rank == 5 && received.attempt == 70000 &&
          received.session[2] == 3);
    bytes[4]++;
    CHECK(preamble_decode(bytes, &received, &error) == STATUS_UNSUPPORTED &&
          strstr(error.text, "update Caravan here"));
    CHECK(preamble_decode((const uint8_t *)"GET / HTTP/1.1\r\nHost: caravan\r\n", &received, &error) ==
          STATUS_INVALID);
}

int main(void) {
    test_varints();
    test_every_type();
    test_description();
    test_preamble();
    return 0;
}
