// How many threads are worth running.
#include "base/alloc.h"
#include "base/cgroup.h"
#include "cpu/engine.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// The first two numbers in a file; 0 for each that is missing.
static void read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char path[PATH_MAX + 64], line[128] = "", *rest;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof line, file)) line[0] = '\0';
    if (file) fclose(file);
    numbers[0] = strtoll(line, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

// A core goes by the number of its first hardware thread.
static int physical_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    bool is_counted[CPU_SETSIZE] = {false};
    int count = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char folder[64];
        uint64_t core = cpu;
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
        if (!kernel_file_number(folder, "thread_siblings_list", "", &core) || core >= CPU_SETSIZE) core = cpu;
        count += !is_counted[core];
        is_counted[core] = true;
    }
    return count;
}

static void apply_group_limit(const char *folder, void *context) {
    int *count = context;
    long long quota[2], period[2];
    read_numbers(folder, "cpu.max", quota);
    if (quota[0] <= 0) {
        read_numbers(folder, "cpu.cfs_quota_us", quota);
        read_numbers(folder, "cpu.cfs_period_us", period);
        quota[1] = period[0];
    }
    if (quota[0] > 0 && quota[1] > 0) *count = (int)MIN((quota[0] + quota[1] - 1) / quota[1], *count);
}

int engine_default_thread_count(void) {
    int count = physical_cores();
    cgroup_visit("cpu", apply_group_limit, &count);
    return MAX(count, 1);
}
