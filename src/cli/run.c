#include "base/descriptor.h"
#include "base/host.h"
#include "base/log.h"
#include "base/parse.h"
#include "base/spellings.h"
#include "cli/command.h"
#include "cpu/engine.h"
#include "link/address.h"
#include "link/handshake.h"
#include "link/key.h"
#include "worker/spawn.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PRELOAD_NAME "libcaravan-preload.so"

struct launch {
    struct writer workers; // comma-separated, not terminated
    bool any_named;        // an empty list counts: it asks for a run without workers
    uint64_t local_count;
};

static void add_workers(struct launch *launch, const char *list) {
    write_bytes(&launch->workers, list, strlen(list));
    write_bytes(&launch->workers, ",", 1);
    launch->any_named = true;
}

static const char *worker_list(struct launch *launch) {
    *write_span(&launch->workers, 1) = '\0';
    launch->workers.size--;
    return (const char *)launch->workers.data;
}

// The packaged programs reject --rpc, so it is taken out of their arguments.
static status take_rpc_arguments(struct launch *launch, char **program, struct error *error) {
    char **kept = program + 1;
    for (char **argument = kept; *argument; argument++) {
        if (strncmp(*argument, "--rpc=", strlen("--rpc=")) == 0) {
            add_workers(launch, *argument + strlen("--rpc="));
        } else if (strcmp(*argument, "--rpc") != 0 && strcmp(*argument, "-rpc") != 0) {
            *kept++ = *argument;
        } else if (argument[1]) {
            add_workers(launch, *++argument);
        } else {
            return FAIL(error, STATUS_INVALID, "%s needs a value", *argument);
        }
    }
    *kept = NULL;
    return STATUS_OK;
}

// Each lives until the program, which inherits the other end of its lifeline, has gone. They are outside the
// terminal's reach because llama.cpp's chat programs survive Ctrl-C.
static status start_local_workers(struct launch *launch, struct error *error) {
    struct key key;
    TRY(key_load(&key, error));
    char threads[16];
    snprintf(threads, sizeof threads, "%d", MAX(engine_default_thread_count() / (int)launch->local_count, 1));
    const char *arguments[] = {"caravan", "worker", "-p",    "0",          "-d",
                               "CPU",     "-t",     threads, "--no-cache", "--internal-lifeline",
                               NULL};
    struct child children[MAX_DEVICES];
    for (size_t i = 0; i < launch->local_count; i++) TRY(spawn_self(arguments, true, &children[i], error));
    for (size_t i = 0; i < launch->local_count; i++) {
        struct address address = {.host = "127.0.0.1"};
        if (!descriptor_receive(children[i].sockets[0], &address.port, sizeof address.port, NULL)) {
            return FAIL(error, STATUS_SYSTEM, "a local worker did not start");
        }
        fcntl(children[i].sockets[0], F_SETFD, 0);
        add_workers(launch, address_format(&address).text);
    }
    return STATUS_OK;
}

// The loader and ggml both only log a library that is missing, so they are looked for here first.
static status find_libraries(char folder[PATH_MAX], char plugin[PATH_MAX], struct error *error) {
    char path[PATH_MAX];
    if (!realpath(host_own_program(), path)) {
        return FAIL(error, STATUS_SYSTEM, "cannot find caravan's own folder: %s", strerror(errno));
    }
    const char *prefix = dirname(dirname(path));
    char preload[PATH_MAX];
    snprintf(folder, PATH_MAX, "%s/lib", prefix);
    snprintf(plugin, PATH_MAX, "%s/lib/libggml-caravan.so", prefix);
    snprintf(preload, PATH_MAX, "%s/lib/" PRELOAD_NAME, prefix);
    if (strpbrk(folder, ":;")) {
        return FAIL(error, STATUS_SYSTEM, "the loader cannot search %s; move it to a path without ':' or ';'",
                    folder);
    }
    if (dlopen(plugin, RTLD_NOW | RTLD_LOCAL) && dlopen(preload, RTLD_NOW | RTLD_LOCAL)) return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "cannot load the plugin (%s); run `make` again", dlerror());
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

static status read_options(struct launch *launch, int count, char **arguments, struct error *error) {
    static const struct option long_options[] = {{"help", no_argument, NULL, 'h'},
                                                 {"rpc", required_argument, NULL, 'r'},
                                                 {"local", required_argument, NULL, 'l'},
                                                 {"trusted-fabric", no_argument, NULL, 't'},
                                                 {0}};
    for (int option = 0; option != -1;) {
        TRY(command_next_option(&run_command, count, arguments, "", long_options, &option, error));
        if (option == 'r') add_workers(launch, optarg);
        if (option == 't') setenv(TRUST_VARIABLE, "1", 1);
        if (option == 'l') TRY(parse_number("--local", optarg, 0, MAX_DEVICES, &launch->local_count, error));
    }
    if (optind == count) return FAIL(error, STATUS_INVALID, "no program is named; see `caravan run --help`");
    TRY(take_rpc_arguments(launch, arguments + optind, error));
    static const char *const variables[] = {"LLAMA_ARG_RPC", "CARAVAN_RPC"};
    for (size_t i = 0; i < COUNT_OF(variables) && !launch->any_named; i++) {
        const char *list = getenv(variables[i]);
        if (list) add_workers(launch, list);
    }
    if (launch->any_named || launch->local_count) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "no workers are named; add --rpc HOST:PORT or --local N");
}

static status launch_program(struct launch *launch, int count, char **arguments, struct error *error) {
    TRY(read_options(launch, count, arguments, error));
    struct address addresses[MAX_DEVICES];
    size_t address_count = 0;
    TRY(address_parse_list(worker_list(launch), addresses, &address_count, error));
    char folder[PATH_MAX];
    char plugin[PATH_MAX];
    TRY(find_libraries(folder, plugin, error));
    if (launch->local_count) TRY(start_local_workers(launch, error));
    setenv("CARAVAN_RPC", worker_list(launch), 1);
    setenv("GGML_BACKEND_PATH", plugin, 1);
    unsetenv("LLAMA_ARG_RPC");
    set_joined("PATH", LLAMA_BIN_DIR, getenv("PATH"));
    // By its bare name, since LD_PRELOAD cannot hold a path with spaces.
    set_joined(PRELOAD_VARIABLE, getenv(PRELOAD_VARIABLE), PRELOAD_NAME);
    set_joined(LIBRARY_PATH_VARIABLE, getenv(LIBRARY_PATH_VARIABLE), folder);
    // The program takes this process's place, so signals and its exit status need no passing on.
    execvp(arguments[optind], arguments + optind);
    int failure = errno;
    log_line("cannot run '%s': %s", arguments[optind], strerror(failure));
    _Exit(failure == ENOENT ? 127 : 126);
}

static status run(int count, char **arguments, struct error *error) {
    struct launch launch = {0};
    status result = launch_program(&launch, count, arguments, error);
    writer_free(&launch.workers);
    return result;
}

const struct command run_command = {
    .name = "run",
    .summary = "run a llama.cpp program on workers",
    .help =
        "usage: caravan run [--rpc HOST:PORT,..] [--local N] -- PROGRAM [ARG..]\n\n"
        "Runs any llama.cpp program, which sees the workers' devices as RPC0, RPC1, ...\n\n"
        "  --rpc HOST:PORT,..   workers, in split order; the port defaults to 50052\n"
        "  --local N            add N workers that share this machine's CPU, for this run\n"
        "  --trusted-fabric     do not encrypt RDMA to workers that also have this option\n\n"
        "--rpc may also stand among PROGRAM's arguments. Without it, LLAMA_ARG_RPC or CARAVAN_RPC is used.\n"
        "The exit status is PROGRAM's.\n",
    .run = run,
};
