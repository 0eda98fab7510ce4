#include "base/host.h"

#include "base/alloc.h"

#include <libproc.h>
#include <mach/mach.h>
#include <pthread.h>
#include <pthread/qos.h>
#include <sys/resource.h>
#include <sys/sysctl.h>
#include <unistd.h>

static char own_program[PROC_PIDPATHINFO_MAXSIZE];

struct host_memory host_memory_read(void) {
    struct host_memory memory = {0};
    sysctlbyname("hw.memsize", &memory.total_bytes, &(size_t){sizeof memory.total_bytes}, NULL, 0);
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    mach_port_t host = mach_host_self();
    if (host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages, &count) == KERN_SUCCESS) {
        // Pages of files give way. Those read ahead are counted both among them and among the free ones.
        uint64_t available = (uint64_t)pages.free_count + pages.purgeable_count + pages.external_page_count;
        available -= MIN(available, pages.speculative_count);
        memory.available_bytes = available * (uint64_t)sysconf(_SC_PAGESIZE);
    }
    mach_port_deallocate(mach_task_self(), host);
    return memory;
}

uint64_t host_resident_bytes(pid_t process) {
    struct rusage_info_v0 usage;
    return proc_pid_rusage(process, RUSAGE_INFO_V0, (rusage_info_t *)&usage) ? 0 : usage.ri_phys_footprint;
}

static void find_own_program(void) {
    proc_pidpath(getpid(), own_program, sizeof own_program);
}

const char *host_own_program(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_own_program);
    return own_program;
}

// Only threads can be renamed.
void host_name_process(const char *name) {
    pthread_setname_np(name);
}

void host_lower_thread_priority(void) {
    pthread_set_qos_class_self_np(QOS_CLASS_UTILITY, 0);
}
