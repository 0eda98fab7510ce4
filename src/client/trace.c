#include "client/trace.h"

#include "base/clock.h"
#include "base/log.h"
#include "client/stream.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define CLOCK_SAMPLES 5
#define CLIENT_PROCESS 1u

static FILE *file;
static int64_t origin_ns;

bool trace_is_on(void) {
    return file != NULL;
}

// Each event is written over the closing bracket and ends with a new one, so the file is whole JSON however
// the program ends. Every name is ours or a checked address, so none needs escaping.
static void write_event(const char *event) {
    static const char ending[] = "\n]\n";
    static bool any;
    static bool failed;
    flockfile(file);
    if (!failed) {
        failed = fprintf(file, "%s\n%s%s", any ? "," : "[", event, ending) < 0 ||
                 fseek(file, -(long)strlen(ending), SEEK_CUR) != 0;
        if (failed) log_line("CARAVAN_TRACE: cannot write: %s", strerror(errno));
    }
    any = true;
    funlockfile(file);
}

static unsigned process_of(const struct remote_device *device) {
    return CLIENT_PROCESS + 1 + device->remote->first_rank;
}

static void write_name(const char *kind, unsigned process, unsigned thread, const char *name) {
    char event[512];
    snprintf(event, sizeof event,
             "{\"ph\":\"M\",\"name\":\"%s_name\",\"pid\":%u,\"tid\":%u,\"args\":{\"name\":\"%s\"}}", kind,
             process, thread, name);
    write_event(event);
}

// Thread numbers are unique across the whole trace.
static unsigned thread_of(unsigned process, const struct remote_device *device) {
    return 100 * process + device->rank;
}

static void write_interval(const char *name, unsigned process, const struct remote_device *device,
                           double start_ns, double duration_ns) {
    char event[256];
    // Whole microseconds and nanoseconds are printed apart, as the program's locale may use a decimal comma.
    long long start = (long long)MIN(MAX(start_ns - (double)origin_ns, 0), 1e18);
    long long duration = (long long)MIN(duration_ns, 1e18);
    snprintf(event, sizeof event,
             "{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%u,\"tid\":%u,\"ts\":%lld.%03lld,\"dur\":%lld.%03lld}",
             name, process, thread_of(process, device), start / 1000, start % 1000, duration / 1000,
             duration % 1000);
    write_event(event);
}

status trace_open(const char *path, struct error *error) {
    file = fopen(path, "we");
    if (!file) return FAIL(error, STATUS_SYSTEM, "CARAVAN_TRACE: cannot write %s: %s", path, strerror(errno));
    origin_ns = clock_now_ns();
    write_name("process", CLIENT_PROCESS, 0, "client");
    for (const struct remote_device *device = cluster.devices;
         device < cluster.devices + cluster.device_count; device++) {
        if (device->index == 0) write_name("process", process_of(device), 0, device->remote->name.text);
        write_name("thread", process_of(device), thread_of(process_of(device), device), device->name);
        write_name("thread", CLIENT_PROCESS, thread_of(CLIENT_PROCESS, device), device->name);
    }
    return STATUS_OK;
}

// The quickest round trip bounds the error most tightly.
void trace_align_clock(struct remote *remote) {
    struct remote_device *device = &cluster.devices[remote->first_rank];
    int64_t quickest_ns = NEVER_NS;
    for (int i = 0; i < CLOCK_SAMPLES; i++) {
        uint8_t reply[NUMBERS_REPLY_BYTES];
        int64_t start_ns = clock_now_ns();
        if (!stream_await(device,
                          stream_request_numbers(device, (struct message){.type = MESSAGE_FENCE}, reply)))
            return;
        int64_t trip_ns = clock_now_ns() - start_ns;
        if (trip_ns >= quickest_ns) continue;
        quickest_ns = trip_ns;
        hub_lock(cluster.hub);
        remote->clock_offset_ns = (int64_t)(load_fixed(reply, 8) - (uint64_t)(start_ns + trip_ns / 2));
        hub_unlock(cluster.hub);
    }
}

void trace_client_span(const char *name, const struct remote_device *device, int64_t start_ns) {
    if (file)
        write_interval(name, CLIENT_PROCESS, device, (double)start_ns, (double)(clock_now_ns() - start_ns));
}

void trace_worker_span(const struct remote_device *device, const struct message *span) {
    // Fences come before the clocks are aligned, and take no time.
    if (!file || span->span.type >= MESSAGE_TYPE_COUNT || span->span.type == MESSAGE_FENCE) return;
    write_interval(message_name((enum message_type)span->span.type), process_of(device), device,
                   (double)span->span.start_ns - (double)device->remote->clock_offset_ns,
                   (double)span->span.duration_ns);
}
