#include "base/parse.h"
#include "cli/command.h"
#include "cluster/launch.h"
#include "cluster/local_workers.h"
#include "cpu/engine.h"
#include "link/handshake.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct launch {
    struct writer workers; // every --rpc, comma-separated; it has no data if there was none
    uint64_t local_count;
};

static void add_workers(struct launch *launch, const char *list) {
    if (launch->workers.size) launch->workers.data[launch->workers.size - 1] = ',';
    write_bytes(&launch->workers, list, strlen(list) + 1);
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
    return take_rpc_arguments(launch, arguments + optind, error);
}

static status share_this_machine(size_t count, struct members *members, struct error *error) {
    char threads[16];
    snprintf(threads, sizeof threads, "%d", MAX(engine_default_thread_count() / (int)count, 1));
    struct local_workers workers = {0};
    TRY(local_workers_start(&workers, count, (const char *[]){"-d", "CPU", "-t", threads, NULL}, members,
                            error));
    local_workers_bequeath(&workers);
    return STATUS_OK;
}

static status launch_program(struct launch *launch, int count, char **arguments, struct error *error) {
    TRY(read_options(launch, count, arguments, error));
    const char *rpc = (const char *)launch->workers.data;
    struct members members;
    TRY(members_find(rpc, &members, error));
    if (!members.count && !launch->local_count && !members_named(rpc)) return STATUS_INVALID;
    if (launch->local_count) TRY(share_this_machine(launch->local_count, &members, error));
    return launch_exec(&members, (const char *const *)arguments + optind, error);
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
        "--rpc may also stand among PROGRAM's arguments. Without it, LLAMA_ARG_RPC or CARAVAN_RPC is used,\n"
        "and without those, the workers in the hosts file and those that mDNS finds. `--rpc ''` names none.\n"
        "The exit status is PROGRAM's.\n",
    .run = run,
};
