// The plugin's entry point: reads the environment, meets the workers and registers their devices.
#include "base/ggml_build.h"
#include "base/log.h"
#include "base/parse.h"
#include "client/backend.h"
#include "client/buffer.h"
#include "client/extras.h"
#include "client/failure.h"
#include "client/sessions.h"
#include "client/sums.h"
#include "client/trace.h"
#include "link/key.h"

#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

struct cluster cluster = {.order = PTHREAD_MUTEX_INITIALIZER};
STATIC_THREAD_LOCAL volatile sig_atomic_t cluster_depth;

// llama.cpp puts the devices of a registry with this name first in a split.
static const char *registry_name(ggml_backend_reg_t registry) {
    (void)registry;
    return "RPC";
}

static size_t registry_device_count(ggml_backend_reg_t registry) {
    (void)registry;
    return cluster.device_count;
}

static ggml_backend_dev_t registry_device(ggml_backend_reg_t registry, size_t index) {
    (void)registry;
    return &cluster.devices[index].device;
}

static void *registry_function(ggml_backend_reg_t registry, const char *name) {
    (void)registry;
    if (strcmp(name, "ggml_backend_comm_init") == 0) return (void *)sums_open;
    if (strcmp(name, "ggml_backend_comm_free") == 0) return (void *)sums_close;
    if (strcmp(name, "ggml_backend_comm_allreduce_tensor") == 0) return (void *)sums_add_up;
    if (strcmp(name, TRANSPORT_FUNCTION) == 0) return (void *)extras_name_transport;
    return NULL;
}

static struct ggml_backend_reg registry = {
    .api_version = GGML_ABI_VERSION,
    .methods = {registry_name, registry_device_count, registry_device, registry_function},
};

static bool locate(const struct ggml_tensor *tensor, const void *device, struct location *location) {
    if (device_of(tensor) != device) return false;
    *location = location_of(tensor, 0);
    return true;
}

static void add_device(struct remote *remote, size_t index) {
    unsigned rank = (unsigned)cluster.device_count++;
    struct remote_device *device = &cluster.devices[rank];
    device->device = (struct ggml_backend_device){remote_device_methods, &registry, device};
    device->buffer_type =
        (struct ggml_backend_buffer_type){remote_buffer_type_methods, &device->device, device};
    device->remote = remote;
    device->description = &remote->description.devices[index];
    device->rank = rank;
    device->index = (uint8_t)index;
    device->flattener = (struct flattener){
        .vocabulary = &remote->description.vocabulary, .locate = locate, .context = device};
    snprintf(device->name, sizeof device->name, "RPC%u", rank);
    snprintf(device->buffer_type_name, sizeof device->buffer_type_name, "RPC%u[%s]", device->index,
             remote->name.text);
    snprintf(device->long_name, sizeof device->long_name, "%s %s, %s", remote->name.text,
             device->description->name, device->description->description);
}

static status add_worker(const struct address *address, struct error *error) {
    struct remote *remote = &cluster.remotes[cluster.remote_count];
    remote->address = *address;
    remote->name = address_format(address);
    remote->first_rank = (unsigned)cluster.device_count;
    status result = sessions_describe(remote, error);
    if (result != STATUS_OK) return FAIL(error, result, "worker %s: %s", remote->name.text, error->text);
    for (const struct remote *other = cluster.remotes; other < remote; other++) {
        if (memcmp(other->description.instance, remote->description.instance, SESSION_ID_BYTES) != 0)
            continue;
        return FAIL(error, STATUS_INVALID, "one worker is listed twice, as %s and %s", other->name.text,
                    remote->name.text);
    }
    size_t local_count = ggml_backend_dev_count();
    if (local_count + cluster.device_count + remote->description.device_count > MAX_DEVICES) {
        return FAIL(error, STATUS_TOO_LARGE,
                    "too many devices once %s is added: ggml schedules at most %d, and %zu of them are this "
                    "machine's",
                    remote->name.text, MAX_DEVICES, local_count);
    }
    cluster.remote_count++;
    for (size_t i = 0; i < remote->description.device_count; i++) add_device(remote, i);
    return STATUS_OK;
}

static void halt_hub(void) {
    hub_halt(cluster.hub);
}

static status set_up(struct error *error) {
    TRY(ggml_build_check(error));
    const char *list = getenv("CARAVAN_RPC");
    if (!list) return FAIL(error, STATUS_INVALID, "no workers are named; set CARAVAN_RPC to HOST:PORT,..");
    struct address addresses[MAX_DEVICES];
    size_t count = 0;
    TRY(address_parse_list(list, addresses, &count, error));
    if (!count) return STATUS_OK;
    size_t wire_type = 0;
    TRY(parse_environment_choice("CARAVAN_WIRE_TYPE", wire_type_names, WIRE_TYPE_COUNT, &wire_type, error));
    cluster.wire_type = (enum wire_type)wire_type;
    TRY(transport_from_environment(&cluster.transport, error));
    TRY(deadline_from_environment(&cluster.patience_ns, error));
    // Our threads may be in OpenSSL while the program exits.
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    TRY(key_load(&cluster.key, error));
    cluster.remotes = alloc_zeroed(count, sizeof *cluster.remotes);
    cluster.devices = alloc_zeroed(MAX_DEVICES, sizeof *cluster.devices);
    for (size_t i = 0; i < count; i++) TRY(add_worker(&addresses[i], error));
    const char *trace_path = getenv("CARAVAN_TRACE");
    if (trace_path && *trace_path) TRY(trace_open(trace_path, error));
    TRY(hub_create(&cluster.hub, error));
    // If the program used OpenSSL before us, its clean-up is registered after all, and this runs first.
    atexit(halt_hub);
    sessions_start_reaper();
    return STATUS_OK;
}

// Given no registry, ggml would only log it and llama.cpp would run on this machine alone.
static void set_up_or_end(void) {
    struct error error;
    failure_prepare();
    extras_prepare();
    if (set_up(&error) == STATUS_OK) return;
    log_line("%s", error.text);
    failure_end_program();
}

ggml_backend_reg_t ggml_backend_init(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up_or_end);
    return &registry;
}
