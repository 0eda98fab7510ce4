#include "wire/message.h"

#include <stdio.h>
#include <string.h>

#define FIELD_BYTES 8

#define MESSAGE_FORMAT(name, member, has_payload)                                                            \
    {#name, sizeof(((struct message *)0)->member) / FIELD_BYTES, has_payload},

static const struct {
    const char *name;
    size_t field_count;
    bool has_payload;
} formats[] = {MESSAGES(MESSAGE_FORMAT)};

uint8_t *message_encode(const struct message *message, struct writer *frames) {
    size_t start = frames->size;
    write_span(frames, FRAME_HEADER_BYTES);
    write_fixed(frames, message->type, 1);
    write_fixed(frames, message->device, 1);
    for (size_t i = 0; i < formats[message->type].field_count; i++) write_varint(frames, message->fields[i]);
    uint8_t *payload = write_span(frames, message->payload_size);
    if (message->payload) memcpy(payload, message->payload, message->payload_size);
    store_fixed(frames->data + start, frames->size - start - FRAME_HEADER_BYTES, FRAME_HEADER_BYTES);
    return payload;
}

status message_decode(const uint8_t *body, size_t size, struct message *message, struct error *error) {
    struct reader reader = {.at = body, .left = size};
    unsigned type = (unsigned)read_fixed(&reader, 1);
    if (type >= MESSAGE_TYPE_COUNT) return FAIL(error, STATUS_INVALID, "unknown message type %u", type);
    *message = (struct message){.type = (enum message_type)type, .device = (uint8_t)read_fixed(&reader, 1)};
    for (size_t i = 0; i < formats[type].field_count; i++) message->fields[i] = read_varint(&reader);
    if (formats[type].has_payload) {
        message->payload_size = reader.left;
        message->payload = read_span(&reader, reader.left);
    }
    if (reader_finished(&reader)) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "malformed %s message", formats[type].name);
}

const char *message_name(enum message_type type) {
    return formats[type].name;
}

void message_text(const struct message *message, char *text, size_t capacity) {
    snprintf(text, capacity, "%.*s", (int)MIN(message->payload_size, capacity),
             (const char *)message->payload);
}

struct message message_with_text(enum message_type type, const char *text) {
    return (struct message){.type = type, .payload = (const uint8_t *)text, .payload_size = strlen(text)};
}
