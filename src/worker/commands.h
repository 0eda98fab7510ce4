// What each command does to a device. Called without the hub's lock.
#pragma once

#include "wire/shadows.h"
#include "worker/graphs.h"
#include "worker/weights.h"

// All that one executor's commands work on.
struct workbench {
    struct device device;
    struct graphs graphs;
    struct weights weights;
    struct keeper keeper;
    struct shadows shadows;
    struct writer scratch;
};

// `bench` starts zeroed, and gets the session's device of that index.
MUST_CHECK status workbench_open(struct workbench *bench, size_t index, struct error *error);

MUST_CHECK status command_run(struct workbench *bench, const struct message *command, struct error *error);

// Fills in an ANSWER. It reads only what never changes in the device, so any thread may call it.
MUST_CHECK status question_answer(const struct device *device, const struct message *question,
                                  struct message *answer, struct error *error);
