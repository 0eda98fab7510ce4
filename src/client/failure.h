// A failure is permanent: it is logged once, every session is closed, and from then on writes are dropped,
// graphs and allocations fail, and anything that needs bytes back ends the program.
#pragma once

#include "client/cluster.h"

// Notes the terminal's settings, to restore them if the program must end.
void failure_prepare(void);

// `remote` is NULL if the fault lies on this machine.
void failure_raise(const struct remote *remote, const char *cause);
void failure_raise_locked(const struct remote *remote, const char *cause); // with the hub's lock

// From now on an assertion in ggml ends the program with a status rather than an abort: it follows from
// something that we have already reported.
void failure_expect_assertion(void);

// For where ggml has no status to return. The cause has been logged.
_Noreturn void failure_end_program(void);
