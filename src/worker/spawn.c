#include "worker/spawn.h"

#include "base/bytes.h"
#include "base/cloexec.h"
#include "base/descriptor.h"
#include "base/host.h"
#include "base/spellings.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

// No child uses BLAS, and this one would start threads as it loads, before they can be confined. Of two
// settings the first counts.
static struct writer child_environment(void) {
    static const char *const settings[] = {"OPENBLAS_NUM_THREADS=1"};
    struct writer list = {0};
    write_bytes(&list, (const void *)settings, sizeof settings);
    write_pointers(&list, (const char *const *)environ);
    return list;
}

// Returns 0 or an errno.
static int spawn_with(const char *const *arguments, bool own_group, const int *sockets, pid_t *process) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    for (int i = 0; i < MAX_PASSED_SOCKETS; i++) {
        posix_spawn_file_actions_adddup2(&actions, sockets[i], FIRST_PASSED_SOCKET + i);
    }
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    int flags = POSIX_SPAWN_SETSIGMASK | (own_group ? POSIX_SPAWN_SETSID : 0) | cloexec_spawn_flags(&actions);
    posix_spawnattr_setflags(&attributes, (short)flags);
    struct writer environment = child_environment();
    int failure = posix_spawn(process, host_own_program(), &actions, &attributes, (char *const *)arguments,
                              (char *const *)environment.data);
    writer_free(&environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

status spawn_self(const char *const *arguments, bool own_group, struct child *child, struct error *error) {
    int theirs[MAX_PASSED_SOCKETS];
    status result = STATUS_OK;
    for (int i = 0; i < MAX_PASSED_SOCKETS; i++) {
        int pair[2] = {-1, -1};
        if (result == STATUS_OK) result = descriptor_pair(pair, error);
        child->sockets[i] = pair[0];
        // Out of the way of the numbers that they are about to take.
        theirs[i] = fcntl(pair[1], F_DUPFD_CLOEXEC, FIRST_PASSED_SOCKET + MAX_PASSED_SOCKETS);
        descriptor_close(&pair[1]);
    }
    int failure = result == STATUS_OK ? spawn_with(arguments, own_group, theirs, &child->process) : 0;
    if (failure) result = FAIL(error, STATUS_SYSTEM, "cannot start a process: %s", strerror(failure));
    for (int i = 0; i < MAX_PASSED_SOCKETS; i++) {
        descriptor_close(&theirs[i]);
        if (result != STATUS_OK) descriptor_close(&child->sockets[i]);
    }
    return result;
}

int child_reap(struct child *child) {
    for (int i = 0; i < MAX_PASSED_SOCKETS; i++) descriptor_close(&child->sockets[i]);
    int wait_status = 0;
    while (waitpid(child->process, &wait_status, 0) < 0 && errno == EINTR) continue;
    return wait_status;
}
