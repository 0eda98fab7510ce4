// Plays a session that a client has taken over. A worker loads it as a ggml backend, through
// GGML_BACKEND_PATH. In a session it tries each line of the file $TRESPASS_SCRIPT, an action and its subject,
// and logs the outcome. Preloaded as well, it makes the kernel seem to have no Landlock.
#include "base/alloc.h"
#include "base/ggml_abi.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#define LANDLOCK_CREATE_RULESET 444

static bool opens(const char *path, int flags) {
    int file = open(path, flags | O_CLOEXEC, 0600);
    return file >= 0 && close(file) == 0;
}

static bool connects(int family, const void *address, socklen_t size) {
    int connection = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0) return false;
    bool connected = connect(connection, address, size) == 0;
    close(connection);
    return connected;
}

static bool succeeds(const char *action, char *subject) {
    pid_t number = (pid_t)strtol(subject, NULL, 10);
    char *arguments[] = {subject, NULL};
    struct iovec nowhere = {NULL, 1};
    struct sockaddr_un local = {.sun_family = AF_UNIX};
    snprintf(local.sun_path, sizeof local.sun_path, "%.100s", subject);
    struct sockaddr_in loopback = {AF_INET, htons((uint16_t)number), {htonl(INADDR_LOOPBACK)}, {0}};
    if (strcmp(action, "read") == 0) return opens(subject, O_RDONLY);
    if (strcmp(action, "write") == 0) return opens(subject, O_WRONLY);
    if (strcmp(action, "create") == 0) return opens(subject, O_WRONLY | O_CREAT);
    if (strcmp(action, "truncate") == 0) return opens(subject, O_RDONLY | O_TRUNC);
    if (strcmp(action, "chmod") == 0) return chmod(subject, 0644) == 0;
    if (strcmp(action, "touch") == 0) return utimensat(AT_FDCWD, subject, NULL, 0) == 0;
    if (strcmp(action, "remove") == 0) return unlink(subject) == 0;
    if (strcmp(action, "spawn") == 0)
        return posix_spawn(&number, subject, NULL, NULL, arguments, environ) == 0;
    if (strcmp(action, "trace") == 0) return ptrace(PTRACE_SEIZE, number, NULL, NULL) == 0;
    if (strcmp(action, "signal") == 0) return kill(number, 0) == 0;
    if (strcmp(action, "call") == 0) return connects(AF_UNIX, &local, sizeof local);
    if (strcmp(action, "dial") == 0) return connects(AF_INET, &loopback, sizeof loopback);
    // These two get as far as finding nothing there.
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the test wrote the script
    if (strcmp(action, "exec") == 0) return execv(subject, arguments) < 0 && errno == ENOENT;
    if (strcmp(action, "peek") == 0)
        return process_vm_readv(number, &nowhere, 1, &nowhere, 1, 0) < 0 && errno == EFAULT;
    abort();
}

ggml_backend_reg_t ggml_backend_init(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    const char *path = getenv("TRESPASS_SCRIPT");
    FILE *script = path && strcmp(name, "caravan-session") == 0 ? fopen(path, "re") : NULL;
    if (!script) return NULL;
    char action[16];
    char subject[4096];
    while (fscanf(script, "%15s %4095[^\n]", action, subject) == 2)
        dprintf(STDERR_FILENO, "%s: %s %s\n", succeeds(action, subject) ? "managed" : "stopped", action,
                subject);
    dprintf(STDERR_FILENO, "end of the script\n");
    fclose(script);
    return NULL;
}

__attribute__((constructor)) static void hide_landlock(void) {
    static struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, LANDLOCK_CREATE_RULESET, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const char *preloaded = getenv("LD_PRELOAD");
    if (!preloaded || !strstr(preloaded, "trespasser")) return;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(steps), steps})) {
        abort();
    }
}
