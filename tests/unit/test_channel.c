// Two watched channels, over links in memory that break at any byte, and with the time as an argument.
#include "base/clock.h"
#include "check.h"
#include "link/channel.h"

#include <string.h>

#define PATIENCE_NS (60 * SECOND_NS)
#define PIPE_BYTES (300 * KIB)

static uint64_t seed = 1;

struct pipe {
    uint8_t bytes[PIPE_BYTES];
    size_t start;
    size_t end;
    bool loses_the_rest;
};

struct end {
    struct link link;
    struct pipe *in;
    struct pipe *out;
    bool link_fails;
    struct channel *channel;
    uint64_t sent_count;
    uint64_t received_count;
    status broken;
    struct error cause;
    int64_t now_ns;
};

static struct pipe pipes[2];
static struct end ends[2];

static status pipe_read(struct link *link, void *bytes, size_t capacity, size_t *count, struct error *error) {
    struct end *end = (struct end *)link;
    struct pipe *pipe = end->in;
    *count = MIN(capacity, pipe->end - pipe->start);
    if (*count) *count = (size_t)random_between(&seed, 1, (int64_t)*count);
    memcpy(bytes, pipe->bytes + pipe->start, *count);
    pipe->start += *count;
    if (pipe->start == pipe->end) pipe->start = pipe->end = 0;
    return !*count && end->link_fails ? FAIL(error, STATUS_CLOSED, "snapped") : STATUS_OK;
}

// As with TLS, what a failing write took may still arrive.
static status pipe_write(struct link *link, const void *bytes, size_t size, size_t *count,
                         struct error *error) {
    struct end *end = (struct end *)link;
    *count = MIN(size, PIPE_BYTES - end->out->end);
    if (*count) memcpy(end->out->bytes + end->out->end, bytes, *count);
    if (!end->out->loses_the_rest) end->out->end += *count;
    return end->link_fails ? FAIL(error, STATUS_CLOSED, "snapped") : STATUS_OK;
}

static void pipe_close(struct link *link) {
    (void)link;
}

static uint8_t byte_of(uint64_t number, size_t at) {
    return (uint8_t)(number * 31 + at + (at >> 8));
}

static status received(struct channel *channel, struct packet *packet, struct error *error) {
    (void)error;
    struct end *end = channel->owner;
    const struct message *message = &packet->message;
    CHECK(message->type == MESSAGE_WRITE && message->rows.count == end->received_count++);
    CHECK(message->rows.size == message->payload_size);
    for (size_t at = 0; at < message->payload_size; at += 97)
        CHECK(message->payload[at] == byte_of(message->rows.count, at));
    free(packet);
    return STATUS_OK;
}

static void broken(struct channel *channel, status cause, const struct error *error) {
    struct end *end = channel->owner;
    end->broken = cause;
    end->cause = *error;
}

static void send_one(struct end *end, size_t size) {
    struct message message = {
        .type = MESSAGE_WRITE, .rows = {.size = size, .count = end->sent_count++}, .payload_size = size};
    uint8_t *payload = channel_send(end->channel, &message);
    for (size_t at = 0; at < size; at += 97) payload[at] = byte_of(message.rows.count, at);
    channel_mark_due(end->channel);
}

static void empty_pipes(void) {
    for (size_t i = 0; i < 2; i++) {
        pipes[i].start = pipes[i].end = 0;
        pipes[i].loses_the_rest = ends[i].link_fails = false;
    }
}

static void turn(struct end *end) {
    channel_transmit(end->channel);
    channel_receive(end->channel);
}

static void settle(void) {
    for (int quiet = 0; quiet < 4; quiet++) {
        struct channel *channel = ends[quiet % 2].channel;
        if (channel_transmit(channel) || channel_receive(channel)) quiet = -1;
    }
}

static void start(int64_t second_patience_ns) {
    static const struct link_methods methods = {pipe_read, pipe_write, NULL, pipe_close, NULL};
    static const struct channel_handlers handlers = {received, broken};
    empty_pipes();
    for (size_t i = 0; i < 2; i++) {
        struct end *end = &ends[i];
        if (end->channel) channel_free(end->channel);
        *end =
            (struct end){.link = {.methods = &methods, .name = "pipe"}, .in = &pipes[i], .out = &pipes[!i]};
        end->channel = alloc_zeroed(1, sizeof *end->channel);
        *end->channel =
            (struct channel){.link = &end->link, .handlers = &handlers, .owner = end, .label = ""};
        channel_watch(end->channel, "the other end", i ? second_patience_ns : PATIENCE_NS);
        end->now_ns = end->channel->pulse.ticked_ns;
    }
    settle();
}

static void relink(void) {
    empty_pipes();
    for (size_t i = 0; i < 2; i++) channel_relink(ends[i].channel, &ends[i].link);
}

// For the first `count` ends; the other is frozen.
static void pass_time(size_t count, int seconds) {
    for (int step = 0; step < 20 * seconds; step++) {
        for (struct end *end = ends; end < ends + count; end++) {
            end->now_ns += SECOND_NS / 20;
            turn(end);
            if (end->now_ns >= pulse_due_ns(&end->channel->pulse)) channel_tick(end->channel, end->now_ns);
        }
    }
}

// A link may fail on either end or both, with or without what was under way, and also while resuming.
static void test_every_message_arrives_once_and_in_order(void) {
    start(PATIENCE_NS);
    for (int cuts = 0; cuts < 300;) {
        struct end *end = &ends[random_between(&seed, 0, 1)];
        int64_t action = random_between(&seed, 0, 99);
        if (action < 30 && channel_backlog(end->channel) < MIB) {
            send_one(end, (size_t)random_between(&seed, 0, (int64_t)1 << random_between(&seed, 0, 20)));
        } else if (action < 94) {
            turn(end);
        } else if (action < 97) {
            end->link_fails = true;
            end->in->loses_the_rest |= action == 96;
            if (action == 96) end->in->end = (end->in->start + end->in->end) / 2;
        } else {
            relink();
            cuts++;
        }
    }
    settle();
    CHECK_THAT(!ends[0].broken && !ends[1].broken, "%s%s", ends[0].cause.text, ends[1].cause.text);
    for (size_t i = 0; i < 2; i++)
        CHECK(ends[i].sent_count > 500 && ends[i].sent_count == ends[!i].received_count);
}

static uint64_t kept_bytes(const struct end *end) {
    return spool_end(&end->channel->outgoing) - end->channel->outgoing.released;
}

static void test_what_is_kept_is_bounded(void) {
    start(PATIENCE_NS);
    for (int i = 0; i < 200; i++) {
        send_one(&ends[0], CHUNK_BYTES);
        settle();
        CHECK(kept_bytes(&ends[0]) <= MIB);
    }
    pass_time(2, 10);
    CHECK(kept_bytes(&ends[0]) < 100 && ends[0].channel->outgoing.spare_count <= 1);

    // The other end reads, and never acknowledges.
    while (channel_backlog(ends[0].channel) == 0) {
        CHECK(kept_bytes(&ends[0]) <= UNACKNOWLEDGED_LIMIT_BYTES);
        send_one(&ends[0], CHUNK_BYTES);
        while (channel_transmit(ends[0].channel)) empty_pipes();
    }
}

static void test_silence(void) {
    start(PATIENCE_NS);
    pass_time(2, 600);
    CHECK(!ends[0].broken && !ends[1].broken && !channel_wants_link(ends[0].channel));
    pass_time(1, 5);
    CHECK(!channel_wants_link(ends[0].channel));
    pass_time(1, 50);
    CHECK(!ends[0].broken && channel_wants_link(ends[0].channel));
    pass_time(1, 7);
    CHECK(ends[0].broken == STATUS_TIMEOUT && strstr(ends[0].cause.text, "no contact for 60 s"));
    pass_time(2, 2);
    CHECK(ends[1].broken == STATUS_TIMEOUT && strstr(ends[1].cause.text, "heard nothing from here for 60 s"));
}

static void test_new_links_do_not_put_the_deadline_off(void) {
    start(PATIENCE_NS);
    for (int i = 0; i < 13 && !ends[0].broken; i++) {
        relink();
        CHECK(!channel_wants_link(ends[0].channel));
        pass_time(1, 5);
    }
    CHECK(ends[0].broken == STATUS_TIMEOUT);
}

static void test_an_end_that_slept_does_not_blame_the_other(void) {
    start(PATIENCE_NS);
    pass_time(2, 10);
    for (size_t i = 0; i < 2; i++) ends[i].now_ns += 3600 * SECOND_NS;
    pass_time(1, 1);
    pass_time(2, 10);
    CHECK(!ends[0].broken && !ends[1].broken);
}

static void test_the_shorter_deadline_sets_the_pace(void) {
    start(SECOND_NS);
    pass_time(2, 120);
    CHECK(!ends[0].broken && !ends[1].broken);
}

static void test_a_goodbye_makes_the_end_of_the_link_final(void) {
    start(PATIENCE_NS);
    channel_say_goodbye(ends[0].channel, "");
    send_one(&ends[0], 10);
    settle();
    CHECK(ends[1].received_count == 1 && !ends[1].broken);
    ends[1].link_fails = true;
    turn(&ends[1]);
    CHECK(ends[1].broken == STATUS_CLOSED);
}

static void test_impossible_positions(void) {
    struct error error;
    start(PATIENCE_NS);
    channel_send(ends[0].channel, &(struct message){.type = MESSAGE_HEARTBEAT, .heartbeat = {MIB, 0}});
    channel_mark_due(ends[0].channel);
    settle();
    CHECK(ends[1].broken == STATUS_INVALID);
    for (uint64_t position = 0; position <= 4 * MIB; position += 4 * MIB) {
        start(PATIENCE_NS);
        send_one(&ends[1], 2 * MIB);
        settle();
        channel_relink(ends[1].channel, &ends[1].link);
        struct message resume = {.type = MESSAGE_RESUME, .resume = {position}};
        CHECK_OK(link_send(&ends[0].link, &resume, 0, &error));
        turn(&ends[1]);
        CHECK(ends[1].broken);
    }
}

int main(void) {
    test_every_message_arrives_once_and_in_order();
    test_what_is_kept_is_bounded();
    test_silence();
    test_new_links_do_not_put_the_deadline_off();
    test_an_end_that_slept_does_not_blame_the_other();
    test_the_shorter_deadline_sets_the_pace();
    test_a_goodbye_makes_the_end_of_the_link_final();
    test_impossible_positions();
    for (size_t i = 0; i < 2; i++) channel_free(ends[i].channel);
    return 0;
}
