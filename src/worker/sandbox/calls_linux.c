#include "worker/sandbox/calls.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

// The kernel looks only at the low half of an int.
#define MASKED(argument, mask, value) {argument, SCMP_CMP_MASKED_EQ, mask, value}
#define INT_IS(argument, value) MASKED(argument, UINT32_MAX, value)
#define IS_NULL(argument) MASKED(argument, UINT64_MAX, 0)
#define TYPE_IS(type) MASKED(1, 0xf, type)

// Which files they may touch is up to Landlock. That has no say over modes, owners and attributes, so the
// calls that change those are missing.
static const char plain_calls[] =
    // Memory
    "brk mmap munmap mremap mprotect madvise mincore msync mlock mlock2 munlock mlockall munlockall "
    "membarrier "
    "memfd_create mbind get_mempolicy set_mempolicy pkey_alloc pkey_free pkey_mprotect map_shadow_stack "
    // Threads, signals and time
    "futex futex_waitv rseq set_robust_list set_tid_address arch_prctl prctl exit exit_group restart_syscall "
    "sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_getscheduler sched_setscheduler "
    "sched_getattr sched_get_priority_min sched_get_priority_max getpriority setpriority getcpu rt_sigaction "
    "rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause alarm "
    "setitimer "
    "getitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time timer_create "
    "timer_settime "
    "timer_delete timerfd_create timerfd_settime timerfd_gettime "
    // Facts about itself and the machine
    "getpid gettid getppid getuid geteuid getgid getegid getresuid getresgid getgroups capget getrlimit "
    "getrusage "
    "times uname sysinfo getrandom "
    // Descriptors
    "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close dup dup2 dup3 "
    "fcntl "
    "ioctl pipe pipe2 eventfd eventfd2 poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl "
    "epoll_wait "
    "epoll_pwait epoll_pwait2 sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg shutdown getsockname "
    "getpeername "
    "getsockopt setsockopt "
    // Files
    "open openat stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink "
    "readlinkat "
    "getcwd getdents64 mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 flock fsync fdatasync "
    "ftruncate fallocate fadvise64 readahead umask";

struct rule {
    int call;
    unsigned count;
    struct scmp_arg_cmp conditions[2];
};

struct filter {
    scmp_filter_ctx context;
    int failure; // the first, as libseccomp's negative errno
};

bool calls_can_be_limited(void) {
    return seccomp_api_get() >= 2;
}

static void add_rules(struct filter *filter, uint32_t action, const struct rule *rules, size_t count) {
    for (const struct rule *rule = rules; rule < rules + count && !filter->failure; rule++)
        filter->failure =
            seccomp_rule_add_array(filter->context, action, rule->call, rule->count, rule->conditions);
}

static void allow_named(struct filter *filter, const char *names) {
    char *copy = strdup(names);
    for (char *rest = copy; rest;) {
        // Negative for one that this architecture lacks.
        struct rule rule = {.call = seccomp_syscall_resolve_name(strsep(&rest, " "))};
        if (rule.call >= 0) add_rules(filter, SCMP_ACT_ALLOW, &rule, 1);
    }
    free(copy);
}

static struct filter filter_begin(uint32_t default_action) {
    struct filter filter = {seccomp_init(default_action), 0};
    if (!filter.context) filter.failure = -ENOMEM;
    return filter;
}

static status filter_enforce(struct filter *filter, struct error *error) {
    // Before Linux 5.16 any filter would otherwise slow every store to memory.
    seccomp_attr_set(filter->context, SCMP_FLTATR_CTL_SSB, 1);
    if (!filter->failure) filter->failure = seccomp_load(filter->context);
    seccomp_release(filter->context);
    return filter->failure ? FAIL(error, STATUS_SYSTEM, "seccomp: %s", strerror(-filter->failure))
                           : STATUS_OK;
}

// Uses of allowed calls that would reach past the other limits.
static status refuse_misuses(struct error *error) {
    static const struct rule misuses[] = {
        {SCMP_SYS(ioctl), 1, {INT_IS(1, TIOCSTI)}}, // types into the worker's terminal
        {SCMP_SYS(ioctl), 1, {INT_IS(1, TIOCLINUX)}},
        {SCMP_SYS(fcntl), 1, {INT_IS(1, F_SETOWN)}}, // has another process signalled
        {SCMP_SYS(fcntl), 1, {INT_IS(1, F_SETOWN_EX)}},
        {SCMP_SYS(ioctl), 1, {INT_IS(1, FIOSETOWN)}},
        {SCMP_SYS(ioctl), 1, {INT_IS(1, SIOCSPGRP)}},
        // Before Linux 6.2, Landlock takes these for harmless.
        {SCMP_SYS(open), 1, {MASKED(1, O_ACCMODE | O_TRUNC, O_RDONLY | O_TRUNC)}},
        {SCMP_SYS(open), 1, {MASKED(1, O_ACCMODE | O_TRUNC, O_ACCMODE | O_TRUNC)}},
        {SCMP_SYS(openat), 1, {MASKED(2, O_ACCMODE | O_TRUNC, O_RDONLY | O_TRUNC)}},
        {SCMP_SYS(openat), 1, {MASKED(2, O_ACCMODE | O_TRUNC, O_ACCMODE | O_TRUNC)}},
    };
    struct filter filter = filter_begin(SCMP_ACT_ALLOW);
    add_rules(&filter, SCMP_ACT_ERRNO(EPERM), misuses, COUNT_OF(misuses));
    return filter_enforce(&filter, error);
}

// There are no local stream sockets: through them D-Bus, Docker and the like would start any program.
status calls_limit(const struct needs *needs, struct error *error) {
    uint32_t self = (uint32_t)getpid();
    const struct rule own_process[] = {
        {SCMP_SYS(clone), 1, {MASKED(0, CLONE_THREAD, CLONE_THREAD)}},
        {SCMP_SYS(kill), 1, {INT_IS(0, self)}},
        {SCMP_SYS(tgkill), 1, {INT_IS(0, self)}},
        {SCMP_SYS(prlimit64), 1, {INT_IS(0, 0)}},
        {SCMP_SYS(utimensat), 1, {IS_NULL(1)}}, // of a file that it could open
        {SCMP_SYS(socketpair), 2, {INT_IS(0, AF_UNIX), TYPE_IS(SOCK_STREAM)}},
        {SCMP_SYS(socketpair), 2, {INT_IS(0, AF_UNIX), TYPE_IS(SOCK_SEQPACKET)}},
    };
    // Peers are dialled over TCP. Finding addresses and RDMA's routes takes UDP and netlink.
    static const struct rule network[] = {{SCMP_SYS(socket), 1, {INT_IS(0, AF_INET)}},
                                          {SCMP_SYS(socket), 1, {INT_IS(0, AF_INET6)}},
                                          {SCMP_SYS(socket), 1, {INT_IS(0, AF_NETLINK)}}};
    // CUDA does not start unless it can listen on one of these.
    static const struct rule driver_socket = {
        SCMP_SYS(socket), 2, {INT_IS(0, AF_UNIX), TYPE_IS(SOCK_SEQPACKET)}};
    TRY(refuse_misuses(error));
    struct filter filter = filter_begin(SCMP_ACT_ERRNO(ENOSYS));
    allow_named(&filter, plain_calls);
    add_rules(&filter, SCMP_ACT_ALLOW, own_process, COUNT_OF(own_process));
    if (!needs->is_stock) {
        add_rules(&filter, SCMP_ACT_ALLOW, network, COUNT_OF(network));
        allow_named(&filter, "connect bind");
    }
    if (needs->has_gpu) {
        add_rules(&filter, SCMP_ACT_ALLOW, &driver_socket, 1);
        allow_named(&filter, "bind listen");
    }
    return filter_enforce(&filter, error);
}
