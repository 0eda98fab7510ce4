// One descriptor that is readable while any of several others is, or once an alarm has rung.
#pragma once

#include "base/status.h"

#include <stdint.h>

struct watch;

MUST_CHECK status watch_open(struct watch **watch, struct error *error);
void watch_close(struct watch *watch); // accepts NULL

MUST_CHECK status watch_add(struct watch *watch, int descriptor, struct error *error);
void watch_remove(struct watch *watch, int descriptor);

// Replaces the alarm, rung or not; NEVER_NS is none. Call it before each sleep on the descriptor it returns.
int watch_prepare(struct watch *watch, int64_t alarm_ns);
