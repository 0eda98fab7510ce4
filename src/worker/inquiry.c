#include "worker/inquiry.h"

#include "link/key.h"
#include "worker/lobby.h"
#include "worker/report.h"

#include <stdlib.h>
#include <string.h>

enum topic { TOPIC_ECHO, TOPIC_REPORT, TOPIC_LINK };

// A busy machine delays some echoes, and the first may wait for the other end to finish setting the link up.
#define MIN_ECHOES 4
#define MAX_ECHOES 16
#define ECHOING_NS (50 * MILLISECOND_NS)

// Above the longest that link_check() takes.
#define LINK_CHECK_NS ((2 * PEER_DIAL_SECONDS + UPGRADE_SECONDS + 2) * SECOND_NS)

static status ask(struct link *link, enum topic topic, const struct writer *payload, int64_t deadline_ns,
                  json_t **answer, struct error *error) {
    struct message message = {
        .type = MESSAGE_INQUIRY, .inquiry = {topic}, .payload = payload->data, .payload_size = payload->size};
    TRY(link_send(link, &message, deadline_ns, error));
    struct writer storage = {0};
    status result = link_receive(link, MESSAGE_REPLY, &message, &storage, deadline_ns, error);
    if (result == STATUS_OK && answer) {
        *answer = json_loadb((const char *)message.payload, message.payload_size, 0, NULL);
        if (!json_is_object(*answer)) {
            json_decref(*answer);
            *answer = NULL;
            result = FAIL(error, STATUS_INVALID, "malformed answer");
        }
    }
    writer_free(&storage);
    return result;
}

status inquiry_report(struct link *link, int64_t deadline_ns, json_t **report, struct error *error) {
    return ask(link, TOPIC_REPORT, &(struct writer){0}, deadline_ns, report, error);
}

status inquiry_round_trip(struct link *link, int64_t deadline_ns, int64_t *round_trip_ns,
                          struct error *error) {
    int64_t last_start_ns = clock_now_ns() + ECHOING_NS;
    *round_trip_ns = NEVER_NS;
    for (int i = 0; i < MIN_ECHOES || (i < MAX_ECHOES && clock_now_ns() < last_start_ns); i++) {
        int64_t sent_ns = clock_now_ns();
        TRY(ask(link, TOPIC_ECHO, &(struct writer){0}, deadline_ns, NULL, error));
        int64_t taken_ns = clock_now_ns() - sent_ns;
        *round_trip_ns = MIN(*round_trip_ns, taken_ns);
    }
    return STATUS_OK;
}

static status check(const struct whereabouts *target, enum transport transport, struct link **link,
                    json_t **outcome, struct error *error) {
    struct key key;
    struct dial dial = {.whereabouts = target,
                        .preamble = {.purpose = PURPOSE_CHECK},
                        .key = &key,
                        .transport = transport,
                        .deadline_ns = clock_now_ns() + PEER_DIAL_SECONDS * SECOND_NS};
    TRY(key_load(&key, error));
    TRY(handshake_dial(&dial, link, error));
    int64_t round_trip_ns = 0;
    TRY(inquiry_round_trip(*link, clock_now_ns() + PEER_DIAL_SECONDS * SECOND_NS, &round_trip_ns, error));
    *outcome = json_pack("{ss sI}", "transport", (*link)->name, "round_trip_us",
                         (json_int_t)((round_trip_ns + MICROSECOND_NS - 1) / MICROSECOND_NS));
    if (*dial.not_rdma.cause.text) {
        json_object_set_new(*outcome, "not_rdma", json_text(dial.not_rdma.cause.text));
        json_object_set_new(*outcome, "rdma_hardware", json_boolean(dial.not_rdma.hardware_unused));
    }
    return STATUS_OK;
}

json_t *link_check(const struct whereabouts *target, enum transport transport) {
    struct link *link = NULL;
    json_t *outcome = NULL;
    struct error error;
    if (check(target, transport, &link, &outcome, &error) != STATUS_OK) {
        outcome = json_pack("{so}", "error", json_text(error.text));
    }
    link_close(link);
    return outcome;
}

status inquiry_link_check(struct link *link, const struct whereabouts *target, enum transport transport,
                          json_t **outcome, struct error *error) {
    struct writer payload = {0};
    write_varint(&payload, transport);
    ticket_encode(&(struct ticket){.whereabouts = *target}, &payload);
    status result = ask(link, TOPIC_LINK, &payload, clock_now_ns() + LINK_CHECK_NS, outcome, error);
    writer_free(&payload);
    return result;
}

static status answer(struct link *link, const struct message *message, struct error *error) {
    if (message->type != MESSAGE_INQUIRY || message->inquiry.topic > TOPIC_LINK) {
        return FAIL(error, STATUS_INVALID, "unexpected %s message", message_name(message->type));
    }
    json_t *facts = message->inquiry.topic == TOPIC_REPORT ? report_make() : NULL;
    if (message->inquiry.topic == TOPIC_LINK) {
        struct reader reader = {.at = message->payload, .left = message->payload_size};
        enum transport transport = (enum transport)read_at_most(&reader, TRANSPORT_COUNT - 1);
        if (reader.failed) return FAIL(error, STATUS_INVALID, "malformed inquiry");
        struct ticket ticket;
        TRY(ticket_decode(reader.at, reader.left, &ticket, error));
        facts = link_check(&ticket.whereabouts, transport);
    }
    char *text = facts ? json_dumps(facts, JSON_COMPACT) : NULL;
    json_decref(facts);
    struct message reply = message_with_text(MESSAGE_REPLY, text ? text : "");
    status result = link_send(link, &reply, clock_now_ns() + HANDSHAKE_TIMEOUT_NS, error);
    free(text);
    return result;
}

status inquiry_serve(struct link *link, struct message *message, struct writer *storage,
                     struct error *error) {
    for (;;) {
        TRY(answer(link, message, error));
        TRY(link_receive(link, MESSAGE_INQUIRY, message, storage, clock_now_ns() + HANDSHAKE_TIMEOUT_NS,
                         error));
    }
}
