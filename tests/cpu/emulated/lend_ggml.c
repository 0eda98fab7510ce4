// Usage: lend-ggml PROGRAM [ARGUMENT..]
// Runs a program that is linked with borrowed_ggml.c, and succeeds if that does.
#include "base/alloc.h"
#include "relay.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

static void send_types(int descriptor) {
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
        const struct ggml_type_traits *traits = ggml_get_type_traits(type);
        struct lent_type lent = {"", traits->blck_size, traits->type_size, traits->is_quantized,
                                 traits->to_float != NULL};
        snprintf(lent.name, sizeof lent.name, "%s", traits->type_name ? traits->type_name : "");
        relay_send(descriptor, &lent, sizeof lent);
    }
}

static void answer(int descriptor, struct relay_request request) {
    size_t size = ggml_row_size(request.type, request.count);
    void *blocks = alloc_zeroed(1, size);
    float *values = alloc_zeroed(request.count, sizeof *values);
    CHECK(relay_receive(descriptor, blocks, size));
    ggml_get_type_traits(request.type)->to_float(blocks, values, request.count);
    relay_send(descriptor, values, request.count * sizeof *values);
    free(blocks);
    free(values);
}

int main(int argc, char **argv) {
    CHECK_THAT(argc > 1, "usage: %s PROGRAM [ARGUMENT..]", argv[0]);
    int ends[2], outcome;
    pid_t child;
    posix_spawn_file_actions_t actions;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(posix_spawn_file_actions_init(&actions) == 0);
    CHECK(posix_spawn_file_actions_addclose(&actions, ends[0]) == 0);
    CHECK(posix_spawn_file_actions_adddup2(&actions, ends[1], RELAY_DESCRIPTOR) == 0);
    CHECK_THAT(posix_spawnp(&child, argv[1], &actions, NULL, argv + 1, environ) == 0, "cannot run %s",
               argv[1]);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    send_types(ends[0]);
    for (struct relay_request request; relay_receive(ends[0], &request, sizeof request);) {
        answer(ends[0], request);
    }
    CHECK(waitpid(child, &outcome, 0) == child);
    CHECK_THAT(outcome == 0, "%s ended with wait status %#x", argv[1], outcome);
    return 0;
}
