// The devices that a plan can choose from: the workers', and this machine's through workers of its own.
#pragma once

#include "cluster/local_workers.h"
#include "cluster/measurements.h"

// Starts zeroed, and may be gathered again.
struct fleet {
    struct local_workers own; // the first of the members
    struct measuring measuring;
};

// What comes of a worker that does not answer. One that the user did not name never fails a plan.
enum absence { ABSENCE_FAILS, ABSENCE_IS_LOGGED, ABSENCE_IS_KNOWN };

// Lists the members and their devices. This machine gets no worker of its own if a member already runs here.
MUST_CHECK status fleet_gather(struct fleet *fleet, const char *rpc, bool uses_this_machine,
                               enum absence absence, struct error *error);

void fleet_release(struct fleet *fleet);

static inline bool fleet_started(const struct fleet *fleet, size_t worker) {
    return worker < fleet->own.count;
}

// Its address, or "this machine".
struct address_text fleet_worker_name(const struct fleet *fleet, size_t worker);
