#include "base/watch.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/descriptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

struct watch {
    int set;
    int timer;
    int64_t alarm_ns;
};

status watch_add(struct watch *watch, int descriptor, struct error *error) {
    if (!epoll_ctl(watch->set, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){.events = EPOLLIN}))
        return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "cannot watch a descriptor: %s", strerror(errno));
}

void watch_remove(struct watch *watch, int descriptor) {
    epoll_ctl(watch->set, EPOLL_CTL_DEL, descriptor, NULL);
}

status watch_open(struct watch **watch, struct error *error) {
    struct watch *self = alloc_zeroed(1, sizeof *self);
    *self =
        (struct watch){epoll_create1(EPOLL_CLOEXEC), timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), NEVER_NS};
    status result = self->set < 0 || self->timer < 0
                        ? FAIL(error, STATUS_SYSTEM, "cannot watch descriptors: %s", strerror(errno))
                        : watch_add(self, self->timer, error);
    if (result == STATUS_OK) {
        *watch = self;
    } else {
        watch_close(self);
    }
    return result;
}

void watch_close(struct watch *watch) {
    if (!watch) return;
    descriptor_close(&watch->set);
    descriptor_close(&watch->timer);
    free(watch);
}

int watch_prepare(struct watch *watch, int64_t alarm_ns) {
    if (alarm_ns == watch->alarm_ns) return watch->set;
    watch->alarm_ns = alarm_ns;
    struct itimerspec setting = {0};
    if (alarm_ns != NEVER_NS)
        setting.it_value = (struct timespec){alarm_ns / SECOND_NS, alarm_ns % SECOND_NS};
    timerfd_settime(watch->timer, TFD_TIMER_ABSTIME, &setting, NULL);
    return watch->set;
}
