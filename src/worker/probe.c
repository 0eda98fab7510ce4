#include "worker/probe.h"

#include "base/clock.h"
#include "base/ggml_abi.h"
#include "base/ggml_build.h"
#include "base/log.h"
#include "base/parse.h"
#include "link/socket.h"
#include "worker/spawn.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PROBE_TIMEOUT_NS (120 * SECOND_NS)

static void log_from_ggml(enum ggml_log_level level, const char *text, void *context) {
    (void)context;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR || log_debug_enabled())
        fputs(text, stderr);
}

status backends_load(struct error *error) {
    // If the user's environment names our own plugin, it must offer no devices here.
    setenv("CARAVAN_RPC", "", 1);
    ggml_log_set(log_from_ggml, NULL);
    ggml_build_load_backends();
    return ggml_build_check(error);
}

void backends_hide_gpus(void) {
    setenv("GGML_DISABLE_VULKAN", "1", 1);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
}

// Accelerators such as BLAS run only a few ops, beside a CPU.
static bool can_run_a_model(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static status add_device(ggml_backend_dev_t device, struct description *description, struct error *error) {
    if (description->device_count == MAX_DEVICES) {
        return FAIL(error, STATUS_TOO_LARGE, "a worker serves at most %d devices", MAX_DEVICES);
    }
    struct device_description *entry = &description->devices[description->device_count++];
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    ggml_backend_dev_memory(device, &free_bytes, &total_bytes);
    *entry = (struct device_description){
        .is_cpu = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU,
        .pads_tensors = type->methods.alloc_size != NULL,
        .alignment = ggml_backend_buft_get_alignment(type),
        .max_buffer_bytes = MIN(ggml_backend_buft_get_max_size(type), MAX_BUFFER_BYTES),
        .total_bytes = total_bytes,
    };
    if (entry->is_cpu) entry->alignment = MAX(entry->alignment, 64); // rows start on cache lines
    snprintf(entry->name, sizeof entry->name, "%s", ggml_backend_dev_name(device));
    snprintf(entry->description, sizeof entry->description, "%s", ggml_backend_dev_description(device));
    return STATUS_OK;
}

static status add_named_device(const char *name, struct description *description, struct error *error) {
    ggml_backend_dev_t device = ggml_backend_dev_by_name(name);
    if (device && can_run_a_model(device)) return add_device(device, description, error);
    error_format(error, device ? "device '%s' cannot run a model" : "there is no device '%s'", name);
    const char *separator = "; the choices are ";
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        if (!can_run_a_model(ggml_backend_dev_get(i))) continue;
        error_format(error, "%s%s%s", error->text, separator, ggml_backend_dev_name(ggml_backend_dev_get(i)));
        separator = ", ";
    }
    return STATUS_INVALID;
}

static status describe(char *names, struct description *description, struct error *error) {
    TRY(backends_load(error));
    snprintf(description->ggml_version, sizeof description->ggml_version, "%s", ggml_version());
    for (const char *name = list_next(&names); name; name = list_next(&names)) {
        TRY(add_named_device(name, description, error));
    }
    static const enum ggml_backend_dev_type by_preference[] = {
        GGML_BACKEND_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_IGPU, GGML_BACKEND_DEVICE_TYPE_CPU};
    for (size_t kind = 0; kind < COUNT_OF(by_preference) && !description->device_count; kind++) {
        for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
            ggml_backend_dev_t device = ggml_backend_dev_get(i);
            if (ggml_backend_dev_type(device) == by_preference[kind])
                TRY(add_device(device, description, error));
        }
    }
    return STATUS_OK;
}

int probe_main(const char *devices) {
    static struct description description;
    char names[1024];
    snprintf(names, sizeof names, "%s", devices);
    struct error error;
    struct writer payload = {0};
    struct message message = {.type = MESSAGE_DESCRIPTION};
    if (describe(names, &description, &error) == STATUS_OK) {
        description_encode(&description, &payload);
        message.payload = payload.data;
        message.payload_size = payload.size;
    } else {
        message = message_with_text(MESSAGE_FAILURE, error.text);
    }
    struct link *link = NULL;
    bool sent = socket_link_open(FIRST_PASSED_SOCKET, &link, &error) == STATUS_OK &&
                link_send(link, &message, NEVER_NS, &error) == STATUS_OK;
    _Exit(!sent); // some GPU drivers crash or linger while they unload
}

static bool names_only_the_cpu(const char *devices) {
    char copy[1024];
    snprintf(copy, sizeof copy, "%s", devices);
    char *names = copy;
    bool any = false;
    for (const char *name = list_next(&names); name; name = list_next(&names)) {
        if (strcasecmp(name, "CPU") != 0) return false;
        any = true;
    }
    return any;
}

status probe_check_budget(const struct worker_options *options, const struct description *description,
                          struct error *error) {
    uint64_t budget_bytes = options->experts.vram_budget_bytes;
    if (!budget_bytes && options->experts.freeze_tokens)
        return FAIL(error, STATUS_INVALID, "--freeze-experts needs --vram-budget");
    if (!budget_bytes) return STATUS_OK;
    if (!options->use_engine) return FAIL(error, STATUS_INVALID, "--vram-budget needs --cpu-engine caravan");
    bool any_gpu = false;
    for (size_t i = 0; i < description->device_count; i++) {
        const struct device_description *device = &description->devices[i];
        any_gpu |= !device->is_cpu;
        if (!device->is_cpu && budget_bytes > device->total_bytes) {
            return FAIL(error, STATUS_INVALID,
                        "--vram-budget is %" PRIu64 " MiB, but %s has only %" PRIu64 " MiB",
                        budget_bytes / MIB, device->name, device->total_bytes / MIB);
        }
    }
    return any_gpu ? STATUS_OK
                   : FAIL(error, STATUS_INVALID, "--vram-budget is for GPUs, and this worker offers none");
}

status probe_run(const char *devices, struct description *description, struct error *error) {
    if (names_only_the_cpu(devices)) backends_hide_gpus();
    struct child child;
    TRY(spawn_self((const char *[]){"caravan", ROLE_PROBE, devices, NULL}, false, &child, error));
    struct link *link = NULL;
    struct writer storage = {0};
    struct message message;
    status result = socket_link_open(child.sockets[0], &link, error);
    if (result == STATUS_OK) {
        result = link_receive(link, MESSAGE_DESCRIPTION, &message, &storage,
                              clock_now_ns() + PROBE_TIMEOUT_NS, error);
    }
    if (result == STATUS_OK)
        result = description_decode(message.payload, message.payload_size, description, error);
    if (result == STATUS_CLOSED || result == STATUS_TIMEOUT) {
        error_format(error, "ggml crashed or hung while listing the devices; `-d CPU` leaves the GPUs alone");
        kill(child.process, SIGKILL);
    }
    writer_free(&storage);
    link_close(link);
    child_reap(&child);
    return result;
}
