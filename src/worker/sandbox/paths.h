// The files that a session needs.
#pragma once

#include "worker/sandbox/landlock.h"
#include "worker/sandbox/sandbox.h"

// Also makes the folders that the session may write in, and points the GPU drivers' caches at theirs.
void paths_grant(struct landlock *landlock, const struct needs *needs);
