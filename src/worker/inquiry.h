// Questions that a key holder can ask a supervisor without starting a session: both ends of the INQUIRY
// message. These calls block.
#pragma once

#include "link/handshake.h"

#include <jansson.h>

// Answers `message` and every later INQUIRY, until the caller leaves or falls silent.
MUST_CHECK status inquiry_serve(struct link *link, struct message *message, struct writer *storage,
                                struct error *error);

// The worker's report (report.h). The caller owns it.
MUST_CHECK status inquiry_report(struct link *link, int64_t deadline_ns, json_t **report,
                                 struct error *error);

// The shortest of a few round trips.
MUST_CHECK status inquiry_round_trip(struct link *link, int64_t deadline_ns, int64_t *round_trip_ns,
                                     struct error *error);

// Links to a worker as a session would, over whatever transport results. Returns an object with `transport`,
// `round_trip_us` and, on TCP, `not_rdma` and `rdma_hardware`; or with `error`.
json_t *link_check(const struct whereabouts *target, enum transport transport);

// Has the worker at the other end do link_check().
MUST_CHECK status inquiry_link_check(struct link *link, const struct whereabouts *target,
                                     enum transport transport, json_t **outcome, struct error *error);
