#include "cluster/measurements.h"

#include "base/descriptor.h"
#include "base/log.h"
#include "cluster/layout.h"
#include "cluster/measuring.h"
#include "worker/probe.h"
#include "worker/spawn.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static bool send_all(int socket, const struct measuring *measuring) {
    return send(socket, measuring, sizeof *measuring, MSG_NOSIGNAL) == sizeof *measuring;
}

static bool receive_all(int socket, struct measuring *measuring) {
    return recv(socket, measuring, sizeof *measuring, MSG_WAITALL) == sizeof *measuring;
}

status measurements_take(struct measuring *measuring, struct error *error) {
    struct child child;
    TRY(spawn_self((const char *[]){"caravan", ROLE_MEASURE, NULL}, false, &child, error));
    bool answered = send_all(child.sockets[0], measuring) && receive_all(child.sockets[0], measuring);
    child_reap(&child);
    return answered ? STATUS_OK : FAIL(error, STATUS_CLOSED, "the workers could not be measured");
}

static void drop_excess_workers(struct measuring *measuring) {
    struct measurements *measurements = &measuring->measurements;
    size_t limit = MAX_DEVICES - MIN(ggml_backend_dev_count(), MAX_DEVICES);
    while (measurements->device_count > limit) {
        size_t last = --measuring->members.count;
        log_line("leaving out %s: ggml takes at most %zu devices besides this machine's own",
                 address_format(&measuring->members.addresses[last]).text, limit);
        while (measurements->device_count &&
               measurements->devices[measurements->device_count - 1].worker == last)
            measurements->device_count--;
    }
}

// Metal calls its devices plain GPUs, although Apple's own draw on RAM.
static bool shares_ram(const struct device_facts *device) {
    const char *name = device->description.name;
    ggml_backend_dev_t own = device->is_on_this_machine ? ggml_backend_dev_by_name(name) : NULL;
    return own && (device->has_vram_budget || ggml_backend_dev_type(own) == GGML_BACKEND_DEVICE_TYPE_IGPU ||
                   strcmp(ggml_backend_reg_name(ggml_backend_dev_backend_reg(own)), "MTL") == 0);
}

static status measure(struct measuring *measuring, struct error *error) {
    struct measurements *measurements = &measuring->measurements;
    struct layout layout;
    TRY(layout_find(&layout, error));
    unsetenv("GGML_BACKEND_PATH");
    unsetenv("CARAVAN_TRACE");
    TRY(backends_load(error));
    drop_excess_workers(measuring);
    setenv("CARAVAN_RPC", members_format(&measuring->members).text, 1);
    ggml_backend_reg_t registry = ggml_backend_load(layout.plugin);
    if (!registry) return FAIL(error, STATUS_SYSTEM, "cannot load %s", layout.plugin);
    if (ggml_backend_reg_dev_count(registry) != measurements->device_count) {
        return FAIL(error, STATUS_CLOSED, "a worker has just been restarted with other devices");
    }
    ggml_backend_t backends[MAX_DEVICES];
    for (size_t i = 0; i < measurements->device_count; i++) {
        ggml_backend_dev_t device = ggml_backend_reg_dev_get(registry, i);
        size_t free_bytes = 0;
        size_t total_bytes = 0;
        ggml_backend_dev_memory(device, &free_bytes, &total_bytes);
        measurements->devices[i].free_bytes = (double)free_bytes;
        measurements->devices[i].shares_ram = shares_ram(&measurements->devices[i]);
        backends[i] = ggml_backend_dev_init(device, NULL);
    }
    measure_links(backends, measurements);
    measure_devices(backends, measuring);
    return STATUS_OK;
}

int measurements_main(void) {
    static struct measuring measuring;
    struct error error;
    if (!receive_all(FIRST_PASSED_SOCKET, &measuring)) return 1;
    if (measure(&measuring, &error) != STATUS_OK) {
        log_line("%s", error.text);
        return 1;
    }
    return !send_all(FIRST_PASSED_SOCKET, &measuring);
}
