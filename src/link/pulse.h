// When to send a heartbeat, and how long the other end has been silent. No I/O; the time is an argument.
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

#define DEADLINE_VARIABLE "CARAVAN_DEADLINE"
#define DEFAULT_DEADLINE_SECONDS 60

// How long the other end of a link may be silent or out of reach.
MUST_CHECK status deadline_from_environment(int64_t *patience_ns, struct error *error);

struct pulse {
    int64_t patience_ns;
    int64_t pace_ns; // the shorter patience of the two ends, and no more than the default
    bool heard;      // the owner sets it whenever bytes arrive
    int64_t silent_ns;
    int64_t link_silent_ns; // the part of that on the present link; the owner zeroes it for a new one
    int64_t ticked_ns;
    int64_t beat_ns;
};

struct pulse pulse_start(int64_t patience_ns, int64_t now_ns);

// The other end has said how long it waits.
void pulse_keep_pace(struct pulse *pulse, uint64_t their_patience_ms);

// Brings `silent_ns` up to date, and returns whether a heartbeat is due. Time for which the caller was frozen
// or asleep is not held against the other end.
bool pulse_tick(struct pulse *pulse, int64_t now_ns);

// When to tick next. Sooner does no harm.
int64_t pulse_due_ns(const struct pulse *pulse);

// Several heartbeats in a row have not come over the present link.
bool pulse_is_faint(const struct pulse *pulse);
