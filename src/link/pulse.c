#include "link/pulse.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/parse.h"

#include <stdlib.h>
#include <string.h>

#define MAX_DEADLINE_SECONDS 604800
#define SLOWEST_PACE_NS (DEFAULT_DEADLINE_SECONDS * SECOND_NS)

// Shares of the pace. By default they come to 1, 4 and 10 seconds.
#define TICK_FRACTION 60
#define BEAT_FRACTION 15
#define FAINT_FRACTION 6

status deadline_from_environment(int64_t *patience_ns, struct error *error) {
    const char *value = getenv(DEADLINE_VARIABLE);
    char *copy = strdup(value ? value : "");
    const char *text = copy ? text_trim(copy) : "";
    uint64_t seconds = DEFAULT_DEADLINE_SECONDS;
    status result = STATUS_OK;
    if (*text) result = parse_number(DEADLINE_VARIABLE, text, 1, MAX_DEADLINE_SECONDS, &seconds, error);
    free(copy);
    *patience_ns = (int64_t)seconds * SECOND_NS;
    return result;
}

struct pulse pulse_start(int64_t patience_ns, int64_t now_ns) {
    return (struct pulse){.patience_ns = patience_ns,
                          .pace_ns = MIN(patience_ns, SLOWEST_PACE_NS),
                          .ticked_ns = now_ns,
                          .beat_ns = now_ns};
}

void pulse_keep_pace(struct pulse *pulse, uint64_t their_patience_ms) {
    if (their_patience_ms >= (uint64_t)(pulse->pace_ns / MILLISECOND_NS)) return;
    pulse->pace_ns = MAX((int64_t)their_patience_ms * MILLISECOND_NS, SECOND_NS);
}

bool pulse_tick(struct pulse *pulse, int64_t now_ns) {
    int64_t period_ns = pulse->pace_ns / BEAT_FRACTION;
    int64_t watched_ns = MIN(now_ns - pulse->ticked_ns, period_ns);
    pulse->silent_ns = pulse->heard ? 0 : pulse->silent_ns + watched_ns;
    pulse->link_silent_ns = pulse->heard ? 0 : pulse->link_silent_ns + watched_ns;
    pulse->heard = false;
    pulse->ticked_ns = now_ns;
    if (now_ns - pulse->beat_ns < period_ns) return false;
    pulse->beat_ns = now_ns;
    return true;
}

int64_t pulse_due_ns(const struct pulse *pulse) {
    return pulse->ticked_ns + pulse->pace_ns / TICK_FRACTION;
}

bool pulse_is_faint(const struct pulse *pulse) {
    return !pulse->heard &&
           pulse->link_silent_ns >= MIN(pulse->patience_ns, SLOWEST_PACE_NS) / FAINT_FRACTION;
}
