#include "client/extras.h"

#include "base/thread.h"
#include "client/cluster.h"
#include "client/failure.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LOG_GRACE_MS 300

static pid_t parent;

static const char *between(const struct remote *first, const struct remote *second) {
    if (!second) return first->channel ? first->channel->link->name : "none";
    if (first == second) return "same worker";
    const struct dial_report *there = &first->dials[second->first_rank];
    const struct dial_report *back = &second->dials[first->first_rank];
    return there->linked ? there->text : back->linked ? back->text : "through this machine";
}

void extras_name_transport(ggml_backend_dev_t first, ggml_backend_dev_t second, char *name, size_t size) {
    const struct remote_device *one = first->context;
    const struct remote_device *other = second ? second->context : NULL;
    hub_lock(cluster.hub);
    const char *text = between(one->remote, other ? other->remote : NULL);
    // A worker's report goes on to the address that it reached.
    const char *address = strstr(text, " to ");
    snprintf(name, size, "%.*s", (int)(address ? (size_t)(address - text) : strlen(text)), text);
    hub_unlock(cluster.hub);
}

static void end_after_log(int number) {
    (void)number;
    poll(NULL, 0, LOG_GRACE_MS);
    _Exit(1);
}

static void *follow_parent(void *unused) {
    (void)unused;
    while (getppid() == parent) sleep(1);
    if (cluster.hub) failure_raise(NULL, "`caravan serve` has gone"); // which takes leave of the workers
    failure_end_program();
}

void extras_prepare(void) {
    parent = getppid();
    if (getenv(LOSS_VARIABLE)) thread_start(follow_parent, NULL);
    if (getenv(SOFT_ABORT_VARIABLE))
        sigaction(SIGABRT, &(struct sigaction){.sa_handler = end_after_log}, NULL);
}
