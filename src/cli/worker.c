#include "worker/worker.h"
#include "base/host.h"
#include "base/parse.h"
#include "cli/command.h"
#include "cpu/engine.h"
#include "link/address.h"
#include "link/handshake.h"
#include "worker/sandbox/sandbox.h"
#include "worker/spawn.h"
#include "worker/stock_door.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_THREADS 512

enum {
    OPTION_CPU_ENGINE = 256,
    OPTION_NO_CACHE,
    OPTION_CACHE_DIR,
    OPTION_CACHE_SIZE,
    OPTION_MODELS,
    OPTION_METRICS,
    OPTION_NO_ANNOUNCE,
    OPTION_VRAM_BUDGET,
    OPTION_FREEZE_EXPERTS,
    OPTION_TRUSTED_FABRIC,
    OPTION_STOCK_CLIENTS,
    OPTION_NO_SANDBOX,
    OPTION_LIFELINE
};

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
    case OPTION_VRAM_BUDGET:
        return parse_size("--vram-budget", value, &options->experts.vram_budget_bytes, error);
    case OPTION_FREEZE_EXPERTS:
        return parse_number("--freeze-experts", value, 1, UINT32_MAX, &options->experts.freeze_tokens, error);
    case OPTION_NO_CACHE:
        options->storage.has_store = false;
        break;
    case OPTION_CACHE_DIR:
        if (!*value) return FAIL(error, STATUS_INVALID, "--cache-dir needs a folder");
        return shelf_locate(value, &options->storage.store.shelf, error);
    case OPTION_CACHE_SIZE:
        TRY(parse_number("--cache-size (in MiB)", value, 1, UINT32_MAX, &number, error));
        options->storage.store.cap_bytes = number * MIB;
        break;
    case OPTION_MODELS:
        snprintf(options->storage.models, sizeof options->storage.models, "%s", value);
        return command_check_folder("--models", value, error);
    case OPTION_METRICS:
        return address_parse_listener("--metrics", value, &options->metrics, error);
    case OPTION_NO_ANNOUNCE:
        options->keeps_quiet = true;
        break;
    case OPTION_TRUSTED_FABRIC:
        setenv(TRUST_VARIABLE, "1", 1);
        break;
    case OPTION_STOCK_CLIENTS:
        options->stock_clients = true;
        return stock_door_check(error);
    case OPTION_NO_SANDBOX:
        setenv(SANDBOX_VARIABLE, "off", 1);
        break;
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
        {"vram-budget", required_argument, NULL, OPTION_VRAM_BUDGET},
        {"freeze-experts", required_argument, NULL, OPTION_FREEZE_EXPERTS},
        {"cache", no_argument, NULL, 'c'},
        {"no-cache", no_argument, NULL, OPTION_NO_CACHE},
        {"cache-dir", required_argument, NULL, OPTION_CACHE_DIR},
        {"cache-size", required_argument, NULL, OPTION_CACHE_SIZE},
        {"models", required_argument, NULL, OPTION_MODELS},
        {"metrics", required_argument, NULL, OPTION_METRICS},
        {"no-announce", no_argument, NULL, OPTION_NO_ANNOUNCE},
        {"cpu-engine", required_argument, NULL, OPTION_CPU_ENGINE},
        {"trusted-fabric", no_argument, NULL, OPTION_TRUSTED_FABRIC},
        {"stock-clients", no_argument, NULL, OPTION_STOCK_CLIENTS},
        {"no-sandbox", no_argument, NULL, OPTION_NO_SANDBOX},
        {"internal-lifeline", no_argument, NULL, OPTION_LIFELINE},
        {0},
    };
    struct worker_options options = {.address = {"127.0.0.1", DEFAULT_PORT},
                                     .devices = "",
                                     .thread_count = engine_default_thread_count(),
                                     .memory_limit_bytes = NO_MEMORY_LIMIT,
                                     .use_engine = true,
                                     .storage = {.has_store = true, .store.cap_bytes = DEFAULT_CAP},
                                     .lifeline = -1};
    for (;;) {
        int option = 0;
        TRY(command_next_option(&worker_command, count, arguments, "H:p:d:t:m:c", long_options, &option,
                                error));
        if (option == -1) break;
        TRY(apply(&options, option, optarg, error));
    }
    TRY(command_expect_end(&worker_command, count, arguments, error));
    struct shelf *shelf = &options.storage.store.shelf;
    if (options.storage.has_store && !*shelf->path) TRY(shelf_locate(NULL, shelf, error));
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
            "  --vram-budget SIZE    most of each GPU to use, as in 8G; experts that do not fit stay in RAM\n"
            "  --freeze-experts N    stop moving experts to the GPU after N tokens\n"
            "  -c, --cache           keep the weights that clients send; this is the default\n"
            "  --no-cache            do not keep them\n"
            "  --cache-dir DIR       where to keep them (~/.cache/caravan)\n"
            "  --cache-size MIB      most to keep (half of the disk's free space, up to 256 GiB)\n"
            "  --models DIR          read weights from the GGUF files in DIR and below\n"
            "  --metrics [HOST:]PORT serve Prometheus metrics, without the key, on 127.0.0.1 or HOST\n"
            "  --no-announce         do not announce this worker by mDNS\n"
            "  --cpu-engine ENGINE   caravan (default) or ggml\n"
            "  --stock-clients       also serve llama.cpp's own --rpc, which has no key or encryption\n"
            "  --no-sandbox          do not confine sessions, if a GPU driver cannot work so\n"
            "  --trusted-fabric      do not encrypt RDMA to ends that also have this option\n",
    .run = run,
};
