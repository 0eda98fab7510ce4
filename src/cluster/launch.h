// Runs a llama.cpp program with the plugin loaded. `program` is its arguments, ending with NULL; a bare name
// is looked for among llama.cpp's programs first.
#pragma once

#include "cluster/members.h"

#include <sys/types.h>

// Whether the plugin can be loaded.
MUST_CHECK status launch_check(struct error *error);

// The program takes this process's place, so signals and its exit status need no passing on. Returns only if
// the plugin is unusable. A program that cannot be run ends the process with a shell's status, 126 or 127.
MUST_CHECK status launch_exec(const struct members *members, const char *const *program, struct error *error);

// The program runs as a child, for the caller to reap. Its stdout and stderr are `output` and `log`, or ours
// for -1. It reports a failure to launch as launch_exec() does. Our own environment stays as it is.
MUST_CHECK status launch_spawn(const struct members *members, const char *const *program, int output, int log,
                               pid_t *process, struct error *error);
