#include "cluster/launch.h"

#include "base/ggml_build.h"
#include "base/host.h"
#include "base/log.h"
#include "base/spellings.h"
#include "cluster/layout.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The loader and ggml both only log a library that is missing, so they are looked for here first.
static status check_libraries(const struct layout *layout, struct error *error) {
    if (strpbrk(layout->libraries, ":;")) {
        return FAIL(error, STATUS_SYSTEM, "the loader cannot search %s; move it to a path without ':' or ';'",
                    layout->libraries);
    }
    if (dlopen(layout->plugin, RTLD_NOW | RTLD_LOCAL) && dlopen(layout->preload, RTLD_NOW | RTLD_LOCAL)) {
        return STATUS_OK;
    }
    return FAIL(error, STATUS_SYSTEM, "cannot load the plugin (%s); run `make` again", dlerror());
}

status launch_check(struct error *error) {
    struct layout layout;
    TRY(layout_find(&layout, error));
    return check_libraries(&layout, error);
}

// Sets a colon-separated variable to two parts, either of which may be NULL or empty.
static void set_joined(const char *variable, const char *first, const char *second) {
    struct writer joined = {0};
    if (first) write_bytes(&joined, first, strlen(first));
    if (joined.size && second && *second) write_bytes(&joined, ":", 1);
    if (second) write_bytes(&joined, second, strlen(second));
    write_fixed(&joined, 0, 1);
    setenv(variable, (const char *)joined.data, 1);
    writer_free(&joined);
}

status launch_exec(const struct members *members, const char *const *program, struct error *error) {
    struct layout layout;
    TRY(layout_find(&layout, error));
    TRY(check_libraries(&layout, error));
    setenv("CARAVAN_RPC", members_format(members).text, 1);
    setenv("GGML_BACKEND_PATH", layout.plugin, 1);
    unsetenv("LLAMA_ARG_RPC");
    set_joined("PATH", layout.programs, getenv("PATH"));
    // By its bare name, since LD_PRELOAD cannot hold a path with spaces.
    set_joined(PRELOAD_VARIABLE, getenv(PRELOAD_VARIABLE), PRELOAD_NAME);
    set_joined(LIBRARY_PATH_VARIABLE, getenv(LIBRARY_PATH_VARIABLE), layout.libraries);
    set_joined(LIBRARY_PATH_VARIABLE, getenv(LIBRARY_PATH_VARIABLE), ggml_build_library_folder());
    execvp(program[0], (char *const *)program);
    int failure = errno;
    log_line("cannot run '%s': %s", program[0], strerror(failure));
    _Exit(failure == ENOENT ? 127 : 126);
}

// The child is `caravan run`, which then execs the program.
status launch_spawn(const struct members *members, const char *const *program, int output, int log,
                    pid_t *process, struct error *error) {
    struct members_text list = members_format(members);
    const char *launcher[] = {"caravan", "run", "--rpc", list.text, "--"};
    struct writer arguments = {0};
    write_bytes(&arguments, (const void *)launcher, sizeof launcher);
    write_pointers(&arguments, program);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (output >= 0) posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (log >= 0) posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int failure = posix_spawn(process, host_own_program(), &actions, &attributes,
                              (char *const *)arguments.data, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    writer_free(&arguments);
    return failure ? FAIL(error, STATUS_SYSTEM, "cannot start a process: %s", strerror(failure)) : STATUS_OK;
}
