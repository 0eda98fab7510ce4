#include "client/failure.h"

#include "base/log.h"
#include "base/plugin_extras.h"
#include "link/rdma/teardown.h"

#include <stdio.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

static struct termios terminal;
static bool has_terminal;

void failure_prepare(void) {
    has_terminal = tcgetattr(STDIN_FILENO, &terminal) == 0;
}

// exit() would run the program's destructors under its running threads, which tends to abort.
void failure_end_program(void) {
    if (has_terminal && tcgetpgrp(STDIN_FILENO) == getpgrp()) tcsetattr(STDIN_FILENO, TCSANOW, &terminal);
    if (ftrylockfile(stdout) == 0) fflush(stdout);
    if (cluster.hub && !cluster.failed) hub_halt(cluster.hub);
    teardown_before_exit();
    _Exit(getenv(LOSS_VARIABLE) ? LOSS_STATUS : 1);
}

static void ggml_aborted(const char *text) {
    log_line("ggml cannot go on: %s", text);
    failure_end_program();
}

void failure_expect_assertion(void) {
    ggml_set_abort_callback(ggml_aborted);
}

void failure_raise_locked(const struct remote *remote, const char *cause) {
    if (cluster.failed) return;
    struct error error;
    error_format(&error, "%s", cause);
    if (remote) error_format(&error, "worker %s: %s", remote->name.text, cause);
    log_line("%s", error.text);
    failure_expect_assertion();
    cluster.failed = true;
    struct message farewell = message_with_text(MESSAGE_FAILURE, error.text);
    for (size_t i = 0; i < cluster.remote_count; i++) {
        struct remote *other = &cluster.remotes[i];
        if (!other->channel) continue;
        if (other != remote) channel_send(other->channel, &farewell);
        hub_detach(cluster.hub, other->channel);
        other->channel = NULL;
    }
    if (getenv(LOSS_VARIABLE)) failure_end_program();
    hub_notify(cluster.hub);
}

void failure_raise(const struct remote *remote, const char *cause) {
    hub_lock(cluster.hub);
    failure_raise_locked(remote, cause);
    hub_unlock(cluster.hub);
}
