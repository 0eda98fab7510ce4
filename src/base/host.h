// Facts about this machine and process that POSIX has no call for.
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct host_memory {
    uint64_t available_bytes; // what can be taken without swapping or hitting a cgroup's limit
    uint64_t total_bytes;
};

struct host_memory host_memory_read(void);

// The anonymous memory that a process has touched; 0 if unknown.
uint64_t host_resident_bytes(pid_t process);

// A path that runs this very program; on Linux, even after an upgrade replaced its file.
const char *host_own_program(void);

// The name that tools such as top show.
void host_name_process(const char *name);

// The calling thread then gets about a tenth of a core that another wants.
void host_lower_thread_priority(void);
