#include "link/link.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "link/rdma/lanes.h"

#define MAX_SETUP_MESSAGE_BYTES (64 * KIB)

static status none_read(struct link *link, void *bytes, size_t capacity, size_t *count, struct error *error) {
    (void)link, (void)bytes, (void)capacity, (void)error;
    *count = 0;
    return STATUS_OK;
}

static status none_write(struct link *link, const void *bytes, size_t size, size_t *count,
                         struct error *error) {
    (void)bytes;
    return none_read(link, NULL, size, count, error);
}

static bool none_arm(struct link *link, short events, struct pollfd *watch) {
    (void)link, (void)events;
    *watch = (struct pollfd){.fd = -1};
    return false;
}

static void none_close(struct link *link) {
    (void)link;
}

struct link *link_none(void) {
    static const struct link_methods methods = {none_read, none_write, none_arm, none_close, NULL};
    static struct link none = {.methods = &methods, .name = "none"};
    return &none;
}

void link_linger(struct link *link) {
    if (link->methods->linger) link->methods->linger(link);
}

void link_close(struct link *link) {
    if (!link) return;
    lanes_close(link->lanes);
    link->methods->close(link);
}

status link_wait(struct link *link, short events, int64_t deadline_ns, struct error *error) {
    struct pollfd watch;
    bool in_time = clock_now_ns() < deadline_ns && (link->methods->arm(link, events, &watch) ||
                                                    descriptor_wait(watch.fd, watch.events, deadline_ns));
    return in_time ? STATUS_OK : FAIL(error, STATUS_TIMEOUT, "no answer in time");
}

status link_read_all(struct link *link, void *bytes, size_t size, int64_t deadline_ns, struct error *error) {
    for (size_t done = 0, count = 0; done < size; done += count) {
        TRY(link->methods->read(link, (char *)bytes + done, size - done, &count, error));
        if (!count) TRY(link_wait(link, POLLIN, deadline_ns, error));
    }
    return STATUS_OK;
}

status link_write_all(struct link *link, const void *bytes, size_t size, int64_t deadline_ns,
                      struct error *error) {
    for (size_t done = 0, count = 0;;) {
        TRY(link->methods->write(link, (const char *)bytes + done, size - done, &count, error));
        done += count;
        if (done == size && !link->holds_bytes) return STATUS_OK;
        if (!count) TRY(link_wait(link, POLLOUT, deadline_ns, error));
    }
}

status link_send(struct link *link, const struct message *message, int64_t deadline_ns, struct error *error) {
    struct writer frame = {0};
    message_encode(message, &frame);
    status result = link_write_all(link, frame.data, frame.size, deadline_ns, error);
    writer_free(&frame);
    return result;
}

status link_receive(struct link *link, enum message_type expected, struct message *message,
                    struct writer *storage, int64_t deadline_ns, struct error *error) {
    uint8_t header[FRAME_HEADER_BYTES];
    TRY(link_read_all(link, header, sizeof header, deadline_ns, error));
    size_t size = load_fixed(header, sizeof header);
    if (size > MAX_SETUP_MESSAGE_BYTES)
        return FAIL(error, STATUS_TOO_LARGE, "an opening message is too large");
    storage->size = 0;
    uint8_t *body = write_span(storage, size);
    TRY(link_read_all(link, body, size, deadline_ns, error));
    TRY(message_decode(body, size, message, error));
    if (message->type == expected || expected == MESSAGE_ANY) return STATUS_OK;
    if (message->type != MESSAGE_FAILURE) {
        return FAIL(error, STATUS_INVALID, "unexpected %s message", message_name(message->type));
    }
    message_text(message, error->text, sizeof error->text);
    return STATUS_DENIED;
}
