#include "worker/executor.h"

#include "base/clock.h"
#include "base/thread.h"
#include "worker/commands.h"
#include "worker/session.h"

#include <stdlib.h>

struct executor {
    struct workbench bench;
    // Under the hub's lock:
    struct packet_queue queue;
    size_t uncredited_bytes; // received, and not yet credited back
    size_t finished_bytes;   // the part of that which has been run
    struct packet *question;
};

status executor_enqueue(struct executor *executor, struct packet **packet, struct error *error) {
    if (executor->uncredited_bytes >= COMMAND_WINDOW_BYTES) {
        return FAIL(error, STATUS_INVALID, "the client sent more than its credit allows");
    }
    const struct message *command = &(*packet)->message;
    executor->uncredited_bytes += message_cost(command);
    bool is_bulk = command->type == MESSAGE_WRITE && command->payload_size > CHUNK_BYTES / 2;
    pacing_note_arrival(&executor->bench.weights.pacing, command->payload_size,
                        is_bulk && executor->uncredited_bytes < COMMAND_WINDOW_BYTES);
    packet_queue_push(&executor->queue, *packet);
    *packet = NULL;
    return STATUS_OK;
}

static void finish(struct executor *executor, const struct message *command, int64_t start_ns) {
    if (session.tracing) {
        struct message span = {
            .type = MESSAGE_SPAN,
            .device = command->device,
            .span = {command->type, (uint64_t)start_ns, (uint64_t)(clock_now_ns() - start_ns)}};
        channel_send(session.client, &span);
    }
    executor->finished_bytes += message_cost(command);
    if (executor->finished_bytes < COMMAND_WINDOW_BYTES / CREDIT_FRACTION) return;
    struct message credit = {
        .type = MESSAGE_CREDIT, .device = command->device, .credit = {executor->finished_bytes}};
    executor->uncredited_bytes -= executor->finished_bytes;
    executor->finished_bytes = 0;
    channel_send(session.client, &credit);
    hub_flush(session.hub);
}

static void *execute(void *argument) {
    struct executor *executor = argument;
    hub_lock(session.hub);
    for (;;) {
        while (session.failed || !executor->queue.first) session_wait(0);
        struct packet *packet = packet_queue_pop(&executor->queue);
        hub_unlock(session.hub);
        int64_t start_ns = session.tracing ? clock_now_ns() : 0;
        struct error error;
        if (command_run(&executor->bench, &packet->message, &error) != STATUS_OK) session_abandon(&error);
        hub_lock(session.hub);
        finish(executor, &packet->message, start_ns);
        free(packet);
    }
    return NULL;
}

status executor_start(size_t index, struct executor **executor, struct error *error) {
    *executor = alloc_zeroed(1, sizeof **executor);
    TRY(workbench_open(&(*executor)->bench, index, error));
    thread_start(execute, *executor);
    return STATUS_OK;
}

static void *answer(void *argument) {
    struct executor *executor = argument;
    struct message reply = {.type = MESSAGE_ANSWER, .device = executor->question->message.device};
    struct error error;
    if (question_answer(&executor->bench.device, &executor->question->message, &reply, &error) != STATUS_OK) {
        session_abandon(&error);
    }
    hub_lock(session.hub);
    free(executor->question);
    executor->question = NULL;
    channel_send(session.client, &reply);
    hub_flush(session.hub);
    hub_unlock(session.hub);
    return NULL;
}

status executor_ask(struct executor *executor, struct packet **packet, struct error *error) {
    if (executor->question)
        return FAIL(error, STATUS_INVALID, "a question came before the last was answered");
    executor->question = *packet;
    *packet = NULL;
    thread_start(answer, executor);
    return STATUS_OK;
}
