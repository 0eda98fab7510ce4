#include "base/watch.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/event.h>

struct watch {
    int queue;
};

static bool change(const struct watch *watch, struct kevent event) {
    return kevent(watch->queue, &event, 1, NULL, 0, NULL) == 0;
}

status watch_add(struct watch *watch, int descriptor, struct error *error) {
    if (change(watch,
               (struct kevent){.ident = (uintptr_t)descriptor, .filter = EVFILT_READ, .flags = EV_ADD}))
        return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "cannot watch a descriptor: %s", strerror(errno));
}

void watch_remove(struct watch *watch, int descriptor) {
    change(watch, (struct kevent){.ident = (uintptr_t)descriptor, .filter = EVFILT_READ, .flags = EV_DELETE});
}

status watch_open(struct watch **watch, struct error *error) {
    int queue = kqueue();
    if (queue < 0) return FAIL(error, STATUS_SYSTEM, "cannot watch descriptors: %s", strerror(errno));
    fcntl(queue, F_SETFD, FD_CLOEXEC);
    *watch = alloc_zeroed(1, sizeof **watch);
    (*watch)->queue = queue;
    return STATUS_OK;
}

void watch_close(struct watch *watch) {
    if (!watch) return;
    descriptor_close(&watch->queue);
    free(watch);
}

int watch_prepare(struct watch *watch, int64_t alarm_ns) {
    change(watch, (struct kevent){.filter = EVFILT_TIMER, .flags = EV_DELETE});
    // A queue forgets that a descriptor was readable only when it is asked for its events.
    struct kevent events[4];
    kevent(watch->queue, NULL, 0, events, COUNT_OF(events), &(struct timespec){0});
    if (alarm_ns == NEVER_NS) return watch->queue;
    int64_t delay_ns = alarm_ns - clock_now_ns();
    change(watch, (struct kevent){.filter = EVFILT_TIMER,
                                  .flags = EV_ADD | EV_ONESHOT,
                                  .fflags = NOTE_NSECONDS | NOTE_CRITICAL,
                                  .data = MAX(delay_ns, 1)});
    return watch->queue;
}
