#include "base/host.h"

#include "base/alloc.h"
#include "base/cgroup.h"

#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

static void apply_group_limit(const char *folder, void *context) {
    static const struct {
        const char *limit, *usage, *active_cache, *inactive_cache;
    } versions[] = {
        {"memory.max", "memory.current", "active_file ", "inactive_file "},
        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ", "total_inactive_file "},
    };
    struct host_memory *memory = context;
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        uint64_t limit = 0;
        if (!kernel_file_number(folder, versions[i].limit, "", &limit)) continue;
        uint64_t usage = 0;
        uint64_t active = 0;
        uint64_t inactive = 0;
        kernel_file_number(folder, versions[i].usage, "", &usage);
        kernel_file_number(folder, "memory.stat", versions[i].active_cache, &active);
        kernel_file_number(folder, "memory.stat", versions[i].inactive_cache, &inactive);
        usage -= MIN(usage, active + inactive); // the file cache gives way
        memory->total_bytes = MIN(memory->total_bytes, limit);
        memory->available_bytes = MIN(memory->available_bytes, limit - MIN(limit, usage));
    }
}

struct host_memory host_memory_read(void) {
    uint64_t available_kib = 0;
    uint64_t total_kib = 0;
    kernel_file_number("/proc", "meminfo", "MemAvailable:", &available_kib);
    kernel_file_number("/proc", "meminfo", "MemTotal:", &total_kib);
    struct host_memory machine = {available_kib * KIB, total_kib * KIB};
    cgroup_visit("memory", apply_group_limit, &machine);
    return machine;
}

uint64_t host_resident_bytes(pid_t process) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d", (int)process);
    uint64_t resident_kib = 0;
    kernel_file_number(folder, "status", "RssAnon:", &resident_kib);
    return resident_kib * KIB;
}

const char *host_own_program(void) {
    return "/proc/self/exe";
}

void host_name_process(const char *name) {
    prctl(PR_SET_NAME, name);
}

void host_lower_thread_priority(void) {
    setpriority(PRIO_PROCESS, (id_t)gettid(), 10);
}
