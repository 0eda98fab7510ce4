#include "worker/metrics.h"

#include "base/alloc.h"
#include "base/descriptor.h"
#include "worker/report.h"

#include <fcntl.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum place { IN_REPORT, IN_TOTALS, IN_STORE, IN_DEVICES };

// One that ends in _total is a counter. An array counts as its length.
static const struct metric {
    const char *name;
    enum place place;
    const char *field;
    const char *help;
} metrics[] = {
    {"uptime_seconds", IN_REPORT, "seconds", "Time since the worker started."},
    {"sessions", IN_REPORT, "sessions", "Clients being served."},
    {"sessions_started_total", IN_TOTALS, "sessions_started", "Sessions started."},
    {"sessions_crashed_total", IN_TOTALS, "sessions_crashed", "Sessions ended by a signal."},
    {"keys_refused_total", IN_TOTALS, "keys_refused", "Connections that did not hold the cluster key."},
    {"connections_cut_total", IN_TOTALS, "connections_cut", "Unauthenticated connections cut to make room."},
    {"device_capacity_bytes", IN_DEVICES, "total_bytes", "A device's memory, within --mem."},
    {"device_allocated_bytes", IN_DEVICES, "allocated_bytes", "Memory that sessions hold on a device."},
    {"device_free_bytes", IN_DEVICES, "free_bytes", "RAM that a device can still give."},
    {"vram_budget_bytes", IN_DEVICES, "vram_budget_bytes", "A GPU's --vram-budget."},
    {"vram_held_bytes", IN_DEVICES, "vram_held_bytes", "The part of that budget in use."},
    {"expert_choices_total", IN_DEVICES, "expert_choices", "Choices of an expert, for a token in a layer."},
    {"expert_hits_total", IN_DEVICES, "expert_hits", "Those that the GPU computed."},
    {"expert_loads_total", IN_DEVICES, "expert_loads", "Experts copied to the GPU."},
    {"store_used_bytes", IN_STORE, "used_bytes", "Size of the weight store."},
    {"store_cap_bytes", IN_STORE, "cap_bytes", "Most that the weight store may hold."},
};

// The report's texts hold no line ends.
static void write_label(FILE *page, const char *before, const char *value) {
    fprintf(page, "%s=\"", before);
    for (; *value; value++) {
        if (*value == '"' || *value == '\\') fputc('\\', page);
        fputc(*value, page);
    }
    fputc('"', page);
}

static void write_sample(FILE *page, const struct metric *metric, const json_t *holder, size_t index) {
    const json_t *value = json_object_get(holder, metric->field);
    if (!json_is_integer(value) && !json_is_array(value)) return;
    fprintf(page, "caravan_%s", metric->name);
    if (metric->place == IN_DEVICES) {
        // A worker may offer one device twice.
        fprintf(page, "{index=\"%zu\"", index);
        write_label(page, ",device", json_text_at(holder, "name"));
        fputc('}', page);
    }
    fprintf(page, " %lld\n",
            json_is_array(value) ? (long long)json_array_size(value) : json_integer_value(value));
}

static void write_page(FILE *page, const json_t *report) {
    fputs("# HELP caravan_info The worker's versions.\n# TYPE caravan_info gauge\n", page);
    write_label(page, "caravan_info{version", json_text_at(report, "version"));
    write_label(page, ",ggml", json_text_at(report, "ggml"));
    fputs("} 1\n", page);
    const json_t *places[] = {report, json_object_get(report, "totals"), json_object_get(report, "store"),
                              json_object_get(report, "devices")};
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        fprintf(page, "# HELP caravan_%s %s\n# TYPE caravan_%s %s\n", metric->name, metric->help,
                metric->name, strstr(metric->name, "_total") ? "counter" : "gauge");
        const json_t *place = places[metric->place];
        write_sample(page, metric, place, 0);
        for (size_t i = 0; i < json_array_size(place); i++)
            write_sample(page, metric, json_array_get(place, i), i);
    }
}

static enum MHD_Result respond(void *context, struct MHD_Connection *connection, const char *path,
                               const char *method, const char *version, const char *body,
                               size_t *body_size, // NOLINT(readability-non-const-parameter)
                               void **request) {
    (void)context, (void)version, (void)body, (void)body_size, (void)request;
    char *text = NULL;
    size_t size = 0;
    FILE *page = open_memstream(&text, &size);
    if (!page) return MHD_NO;
    bool found = strcmp(path, "/metrics") == 0 && (strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0);
    if (found) {
        json_t *report = report_make();
        write_page(page, report);
        json_decref(report);
    } else {
        fputs("Only GET /metrics is served here.\n", page);
    }
    fclose(page);
    struct MHD_Response *response = MHD_create_response_from_buffer(size, text, MHD_RESPMEM_MUST_COPY);
    free(text);
    if (!response) return MHD_NO;
    MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
    MHD_add_response_header(response, "Connection", "close");
    enum MHD_Result result =
        MHD_queue_response(connection, found ? MHD_HTTP_OK : MHD_HTTP_NOT_FOUND, response);
    MHD_destroy_response(response);
    return result;
}

// A server for each connection, on the visitor's thread, puts HTTP under the lobby's limits and deadline.
void metrics_serve(struct visitor *visitor) {
    int64_t deadline_ns = visitor->arrived_ns + HANDSHAKE_TIMEOUT_NS;
    struct sockaddr_storage caller;
    socklen_t size = sizeof caller;
    if (!descriptor_wait(visitor->socket, POLLIN, deadline_ns) ||
        getpeername(visitor->socket, (struct sockaddr *)&caller, &size)) {
        return;
    }
    struct MHD_Daemon *server = MHD_start_daemon(MHD_USE_NO_LISTEN_SOCKET | MHD_USE_AUTO, 0, NULL, NULL,
                                                 respond, NULL, MHD_OPTION_END);
    if (!server) return;
    int copy = fcntl(visitor->socket, F_DUPFD_CLOEXEC, 0);
    bool serving = copy >= 0 && MHD_add_connection(server, copy, (struct sockaddr *)&caller, size) == MHD_YES;
    while (serving && clock_now_ns() < deadline_ns) {
        serving = MHD_run_wait(server, clock_timeout_ms(deadline_ns)) == MHD_YES &&
                  MHD_get_daemon_info(server, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)->num_connections;
    }
    MHD_stop_daemon(server);
}
