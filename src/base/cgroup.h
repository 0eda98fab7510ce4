// This process's control groups (Linux, versions 1 and 2). Elsewhere there are none.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Calls `visit` with the folder of this process's group for `controller`, and of each group above it.
void cgroup_visit(const char *controller, void (*visit)(const char *folder, void *context), void *context);

// The number that follows `label` at the start of a line of a kernel text file; "" takes the first line's.
// False if there is none, as for "max" or -1.
bool kernel_file_number(const char *folder, const char *file, const char *label, uint64_t *number);
