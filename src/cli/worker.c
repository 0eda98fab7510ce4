#include "worker/worker.h"
#include "base/host.h"
#include "base/parse.h"
#include "cli/command.h"
#include "cpu/engine.h"
#include "worker/spawn.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define MAX_THREADS 512

enum { OPTION_CPU_ENGINE = 256, OPTION_LIFELINE };

static status set_host(struct address *address, const char *text, struct error *error) {
    size_t length = strlen(text);
    bool bracketed = length > 2 && text[0] == '[' && text[length - 1] == ']';
    const char *colon = strchr(text, ':');
    if (!length || length >= sizeof address->host || (colon && colon == strrchr(text, ':')) ||
        (*text == '[' && !bracketed)) {
        return FAIL(error, STATUS_INVALID,
                    "--host takes a name or an address, not '%s'; the port goes in --port", text);
    }
    snprintf(address->host, sizeof address->host, "%.*s", (int)length - 2 * bracketed, text + bracketed);
    return STATUS_OK;
}

static status apply(struct worker_options *options, int option, const char *value, struct error *error) {
    uint64_t number = 0;
    switch (option) {
    case 'H':
        return set_host(&options->address, value, error);
    case 'p':
        TRY(parse_number("--port", value, 0, UINT16_MAX, &number, error));
        options->address.port = (uint16_t)number;
        break;
    case 'd':
        options->devices = value;
        break;
    case 't':
        TRY(parse_number("--threads", value, 1, MAX_THREADS, &number, error));
        options->thread_count = (int)number;
        break;
    case 'm':
        TRY(parse_number("--mem (in MiB)", value, 1, UINT32_MAX, &number, error));
        options->memory_limit_bytes = number * MIB;
        break;
    case OPTION_CPU_ENGINE:
        options->use_engine = strcmp(value, "caravan") == 0;
        if (options->use_engine || strcmp(value, "ggml") == 0) break;
        return FAIL(error, STATUS_INVALID, "--cpu-engine must be caravan or ggml, not '%s'", value);
    case OPTION_LIFELINE:
        host_name_process("caravan");
        options->lifeline = FIRST_PASSED_SOCKET;
        fcntl(options->lifeline, F_SETFD, FD_CLOEXEC);
        break;
    default:
        break;
    }
    return STATUS_OK;
}

static status run(int count, char **arguments, struct error *error) {
    static const struct option long_options[] = {
        {"help", no_argument, NULL, 'h'},
        {"host", required_argument, NULL, 'H'},
        {"port", required_argument, NULL, 'p'},
        {"device", required_argument, NULL, 'd'},
        {"threads", required_argument, NULL, 't'},
        {"mem", required_argument, NULL, 'm'},
        {"cache", no_argument, NULL, 'c'},
        {"cpu-engine", required_argument, NULL, OPTION_CPU_ENGINE},
        {"internal-lifeline", no_argument, NULL, OPTION_LIFELINE},
        {0},
    };
    struct worker_options options = {.address = {"127.0.0.1", DEFAULT_PORT},
                                     .devices = "",
                                     .thread_count = engine_default_thread_count(),
                                     .memory_limit_bytes = NO_MEMORY_LIMIT,
                                     .use_engine = true,
                                     .lifeline = -1};
    for (;;) {
        int option = 0;
        TRY(command_next_option(&worker_command, count, arguments, "H:p:d:t:m:c", long_options, &option,
                                error));
        if (option == -1) break;
        TRY(apply(&options, option, optarg, error));
    }
    if (optind < count) {
        return FAIL(error, STATUS_INVALID, "unexpected '%s'; see `caravan worker --help`", arguments[optind]);
    }
    return supervisor_run(&options, error);
}

const struct command worker_command = {
    .name = "worker",
    .summary = "offer this machine's CPU or GPUs to clients",
    .help = "usage: caravan worker [OPTION..]\n\n"
            "Offers this machine's devices to clients that hold the cluster key.\n\n"
            "  -H, --host HOST       address to listen on (127.0.0.1); 0.0.0.0 or :: for all\n"
            "  -p, --port PORT       port to listen on (50052); 0 for any free one\n"
            "  -d, --device DEV,..   devices to offer (the GPUs, or the CPU if there are none)\n"
            "  -t, --threads N       threads for each CPU device (one per core)\n"
            "  -m, --mem MIB         most memory for each device, over all clients\n"
            "  -c, --cache           accepted for rpc-server's sake; changes nothing\n"
            "  --cpu-engine ENGINE   caravan (default) or ggml\n",
    .run = run,
};
