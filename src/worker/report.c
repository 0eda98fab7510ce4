#include "worker/report.h"

#include "base/parse.h"
#include "worker/supervisor.h"

#include <unistd.h>

json_t *json_text(const char *text) {
    struct error copy;
    error_format(&copy, "%s", text);
    json_t *string = json_string(text_printable(copy.text));
    if (string) return string;
    for (char *at = copy.text; *at; at++) {
        if (*at & 0x80) *at = '?';
    }
    return json_string(copy.text);
}

const char *json_text_at(const json_t *object, const char *name) {
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}

json_int_t json_number_at(const json_t *object, const char *name) {
    return json_integer_value(json_object_get(object, name));
}

static json_t *count(uint64_t number) {
    return json_integer((json_int_t)MIN(number, INT64_MAX));
}

static json_t *seconds_since(int64_t then_ns) {
    return json_integer((clock_now_ns() - then_ns) / SECOND_NS);
}

// Other programs may hold part of a GPU, and only a process that opens it can ask what is free. Under a
// budget its buffers are in RAM, as a CPU's are.
static json_t *report_device(size_t index) {
    const struct device_description *device = &supervisor.description.devices[index];
    struct budget_standing memory = budget_read(&supervisor.roster.budget, index);
    uint64_t budget_bytes = device->is_cpu ? 0 : supervisor.options->experts.vram_budget_bytes;
    json_t *facts =
        json_pack("{so so ss so so so}", "name", json_text(device->name), "description",
                  json_text(device->description), "kind", device->is_cpu ? "cpu" : "gpu", "total_bytes",
                  count(budget_bytes ? memory.total_bytes : MIN(memory.total_bytes, device->total_bytes)),
                  "allocated_bytes", count(memory.leased_bytes), "free_bytes",
                  device->is_cpu || budget_bytes ? count(memory.free_bytes) : json_null());
    if (!budget_bytes) return facts;
    json_object_update_new(facts,
                           json_pack("{so so so so so}", "vram_budget_bytes", count(budget_bytes),
                                     "vram_held_bytes", count(memory.vram_held_bytes), "expert_choices",
                                     count(memory.counts.choices), "expert_hits", count(memory.counts.hits),
                                     "expert_loads", count(memory.counts.loads)));
    return facts;
}

static json_t *report_devices(void) {
    json_t *devices = json_array();
    for (size_t i = 0; i < supervisor.description.device_count; i++)
        json_array_append_new(devices, report_device(i));
    return devices;
}

static json_t *report_sessions(void) {
    struct session_summary summaries[MAX_SESSIONS];
    size_t session_count = roster_list(&supervisor.roster, summaries);
    json_t *sessions = json_array();
    for (const struct session_summary *session = summaries; session < summaries + session_count; session++) {
        json_array_append_new(sessions,
                              json_pack("{so si so so}", "client", json_text(session->client.host), "process",
                                        (int)session->process, "seconds", seconds_since(session->started_ns),
                                        "allocated_bytes", count(session->leased_bytes)));
    }
    return sessions;
}

static json_t *report_store(const struct storage *storage) {
    if (!storage->has_store) return json_null();
    struct store_usage usage = store_peek(&storage->store);
    const char *path = storage->store.shelf.path;
    return json_pack("{so so so sb}", "path", json_text(path), "used_bytes", count(usage.used_bytes),
                     "cap_bytes", count(usage.cap_bytes), "writable", access(path, W_OK) == 0);
}

json_t *report_make(void) {
    char host[HOST_BYTES] = "";
    gethostname(host, sizeof host - 1);
    json_t *totals =
        json_pack("{so so so so}", "sessions_started", count(supervisor.roster.started_count),
                  "sessions_crashed", count(supervisor.roster.crashed_count), "keys_refused",
                  count(supervisor.keys_refused), "connections_cut", count(supervisor.lobby.cut_count));
    return json_pack("{so ss so so so sb so so so so}", "host", json_text(host), "version", CARAVAN_VERSION,
                     "ggml", json_text(supervisor.description.ggml_version), "seconds",
                     seconds_since(supervisor.started_ns), "listening",
                     json_text(address_format(&supervisor.address).text), "announced",
                     (int)supervisor.is_announced, "devices", report_devices(), "sessions", report_sessions(),
                     "store", report_store(&supervisor.options->storage), "totals", totals);
}
