#include "base/cgroup.h"
#include "worker/sandbox/calls.h"
#include "worker/sandbox/landlock.h"
#include "worker/sandbox/paths.h"
#include "worker/sandbox/switchboard.h"

#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

const char *confinement_shortfall(void) {
    if (!calls_can_be_limited())
        return "this kernel has no seccomp, so sessions can do all that this user can";
    if (!landlock_version())
        return "this kernel has no Landlock, so sessions can reach this user's files, the cluster key among "
               "them";
    return NULL;
}

// Root keeps pinning memory for RDMA, and reaching models and a store that other users own. Landlock decides
// which files those are.
static bool drop_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[2] = {0};
    if (syscall(SYS_capget, &header, held)) return false;
    uint32_t kept = held[0].effective & (1u << CAP_IPC_LOCK | 1u << CAP_DAC_OVERRIDE);
    if (kept == held[0].permitted && !held[1].permitted) return true;
    struct __user_cap_data_struct wanted[2] = {{.effective = kept, .permitted = kept}};
    return syscall(SYS_capset, &header, wanted) == 0;
}

status confinement_enter(const struct needs *needs, struct error *error) {
    // Each limit binds the calling thread and those that it starts.
    uint64_t thread_count = 1;
    kernel_file_number("/proc/self", "status", "Threads:", &thread_count);
    if (thread_count > 1)
        return FAIL(error, STATUS_UNSUPPORTED, "a library started a thread as it was loaded");
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || !drop_capabilities())
        return FAIL(error, STATUS_SYSTEM, "cannot give up privileges: %s", strerror(errno));
    if (landlock_version()) {
        struct landlock landlock;
        TRY(landlock_begin(&landlock, error));
        paths_grant(&landlock, needs);
        TRY(landlock_enforce(&landlock, error));
    }
    if (!calls_can_be_limited()) return STATUS_OK;
    switchboard_take_over();
    return calls_limit(needs, error);
}
