#include "wire/description.h"

#include <string.h>

static void whereabouts_write(struct writer *writer, const struct whereabouts *whereabouts) {
    write_text(writer, whereabouts->local_name);
    write_varint(writer, whereabouts->address_count);
    for (size_t i = 0; i < whereabouts->address_count; i++) {
        write_text(writer, whereabouts->addresses[i].host);
        write_varint(writer, whereabouts->addresses[i].port);
    }
}

static void whereabouts_read(struct reader *reader, struct whereabouts *whereabouts) {
    read_text(reader, whereabouts->local_name, sizeof whereabouts->local_name);
    whereabouts->address_count = read_at_most(reader, MAX_ANNOUNCED_ADDRESSES);
    for (size_t i = 0; i < whereabouts->address_count; i++) {
        read_text(reader, whereabouts->addresses[i].host, HOST_BYTES);
        whereabouts->addresses[i].port = (uint16_t)read_at_most(reader, UINT16_MAX);
    }
}

static void device_write(struct writer *writer, const struct device_description *device) {
    write_text(writer, device->name);
    write_text(writer, device->description);
    write_varint(writer, device->is_cpu);
    write_varint(writer, device->pads_tensors);
    write_varint(writer, device->alignment);
    write_varint(writer, device->max_buffer_bytes);
    write_varint(writer, device->total_bytes);
}

static void device_read(struct reader *reader, struct device_description *device) {
    read_text(reader, device->name, sizeof device->name);
    read_text(reader, device->description, sizeof device->description);
    device->is_cpu = read_at_most(reader, 1);
    device->pads_tensors = read_at_most(reader, 1);
    device->alignment = read_at_most(reader, MIB);
    device->max_buffer_bytes = read_at_most(reader, MAX_BUFFER_BYTES);
    device->total_bytes = read_varint(reader);
    if (!device->alignment || device->alignment & (device->alignment - 1)) reader->failed = true;
}

void description_encode(const struct description *description, struct writer *writer) {
    write_bytes(writer, description->instance, sizeof description->instance);
    write_text(writer, description->ggml_version);
    write_varint(writer, description->device_count);
    for (size_t i = 0; i < description->device_count; i++) device_write(writer, &description->devices[i]);
    whereabouts_write(writer, &description->whereabouts);
    vocabulary_write(writer);
}

status description_decode(const uint8_t *bytes, size_t size, struct description *description,
                          struct error *error) {
    struct reader reader = {.at = bytes, .left = size};
    memset(description, 0, sizeof *description);
    read_bytes(&reader, description->instance, sizeof description->instance);
    read_text(&reader, description->ggml_version, sizeof description->ggml_version);
    description->device_count = read_at_most(&reader, MAX_DEVICES);
    for (size_t i = 0; i < description->device_count; i++) device_read(&reader, &description->devices[i]);
    whereabouts_read(&reader, &description->whereabouts);
    vocabulary_read(&reader, &description->vocabulary);
    if (reader_finished(&reader) && description->device_count) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "malformed description");
}

void ticket_encode(const struct ticket *ticket, struct writer *writer) {
    write_bytes(writer, ticket->session, sizeof ticket->session);
    write_bytes(writer, ticket->key.bytes, KEY_BYTES);
    whereabouts_write(writer, &ticket->whereabouts);
}

status ticket_decode(const uint8_t *bytes, size_t size, struct ticket *ticket, struct error *error) {
    struct reader reader = {.at = bytes, .left = size};
    read_bytes(&reader, ticket->session, sizeof ticket->session);
    read_bytes(&reader, ticket->key.bytes, KEY_BYTES);
    whereabouts_read(&reader, &ticket->whereabouts);
    return reader_finished(&reader) ? STATUS_OK : FAIL(error, STATUS_INVALID, "malformed ticket");
}
