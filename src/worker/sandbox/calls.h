// The system calls that a session needs. Any other fails as if the kernel lacked it: a driver that tries one
// can then do without, where a kill would end the session.
#pragma once

#include "worker/sandbox/sandbox.h"

bool calls_can_be_limited(void);
MUST_CHECK status calls_limit(const struct needs *needs, struct error *error);
