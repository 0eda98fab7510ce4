#include "base/parse.h"
#include "cli/command.h"
#include "cluster/diagnosis.h"
#include "cluster/launch.h"
#include "cluster/links.h"
#include "link/key.h"
#include "worker/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum finding { FINE, NOTE, PROBLEM, FIX };

static size_t problem_count;

// A FIX belongs to the finding before it.
PRINTF_LIKE(2) static void say(enum finding finding, const char *format, ...) {
    static const char *const headings[] = {"ok", "note", "PROBLEM", "    fix"};
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    printf("%-8s %s\n", headings[finding], text_printable(line));
    problem_count += finding == PROBLEM;
}

// False if no worker can be called. These errors say their own fixes.
static bool examine_this_machine(void) {
    struct error error;
    if (launch_check(&error) == STATUS_OK) {
        say(FINE, "caravan %s with ggml %s, and its plugin loads", CARAVAN_VERSION, ggml_version());
    } else {
        say(PROBLEM, "%s", error.text);
    }
    struct key key;
    char path[PATH_MAX];
    bool ready = key_path(path, &error) == STATUS_OK && key_load(&key, &error) == STATUS_OK;
    say(ready ? FINE : PROBLEM, "%s%s", ready ? "the key is in " : "", ready ? path : error.text);
    return ready;
}

static void examine_search(const struct survey *survey) {
    size_t listed = survey->hosts.count;
    if (listed) say(FINE, "%s lists %zu address%s", survey->hosts.path, listed, listed == 1 ? "" : "es");
    if (survey->browsing == BROWSING_DONE && !survey->sighting_count) {
        say(NOTE, "no worker answers by mDNS, which does not cross routers, VPNs, or Wi-Fi that isolates its "
                  "clients");
        say(FIX, "allow UDP port 5353 on every machine, or list the workers in %s", survey->hosts.path);
    } else if (survey->browsing == BROWSING_DONE) {
        say(FINE, "workers answer by mDNS");
    }
    if (survey->count) return;
    struct error absence;
    survey_explain_absence(survey, &absence);
    say(PROBLEM, "%s", absence.text);
}

static void examine_versions(const struct contact *worker, const char *name) {
    const char *version = json_text_at(worker->report, "version");
    if (strcmp(version, CARAVAN_VERSION) != 0) {
        say(NOTE, "%s runs caravan %s, and this is %s; their protocol is the same", name, version,
            CARAVAN_VERSION);
        say(FIX, "install the same release on both machines, and restart the worker");
    }
    const struct vocabulary *known = &worker->description.vocabulary;
    struct error lacks = {""};
    for (int op = 0; op < GGML_OP_COUNT; op++) {
        if (known->ops[op] == WORD_UNKNOWN)
            error_format(&lacks, "%s %s", lacks.text, ggml_op_name((enum ggml_op)op));
    }
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        if (known->types[type] != WORD_UNKNOWN || !type_exists((uint64_t)type)) continue;
        error_format(&lacks, "%s %s", lacks.text, ggml_type_name((enum ggml_type)type));
    }
    if (known->is_same_build && !*lacks.text) return;
    say(NOTE,
        "%s has another ggml (%s, and %s here), so a model that needs what only one has is slow or "
        "refused%s%s",
        name, worker->description.ggml_version, ggml_version(), *lacks.text ? "; it lacks:" : "", lacks.text);
    say(FIX, "build Caravan %s against the other machine's llama.cpp, with `make LLAMA_CPP=DIR`",
        known->version_order > 0 ? "here" : "there");
}

static void examine_worker(const struct contact *worker, const char *name) {
    struct error devices = {""};
    for (size_t i = 0; i < worker->description.device_count; i++) {
        error_format(&devices, "%s%s %s", devices.text, i ? "," : "", worker->description.devices[i].name);
    }
    say(FINE, "%s holds our key, and offers%s", name, devices.text);
    examine_versions(worker, name);
    if (whereabouts_are_loopback(&worker->description.whereabouts)) {
        say(NOTE, "%s listens on loopback only, so other machines cannot reach it", name);
        say(FIX, "if they should, restart it with `-H 0.0.0.0`");
    }
    const json_t *store = json_object_get(worker->report, "store");
    if (json_is_false(json_object_get(store, "writable"))) {
        say(NOTE, "%s cannot write in %s, so weights are sent again at each start", name,
            json_text_at(store, "path"));
        say(FIX, "give its user that folder, or restart it with another `--cache-dir`");
    }
    json_int_t crashes = json_number_at(json_object_get(worker->report, "totals"), "sessions_crashed");
    if (crashes) {
        say(NOTE, "%s has lost %lld session%s to a signal", name, crashes, crashes == 1 ? "" : "s");
        say(FIX, "read its log; if the system killed them for memory, restart it with a lower `--mem`");
    }
}

static const struct contact *twin_of(const struct survey *survey, const struct contact *worker) {
    for (struct contact *const *other = survey->contacts; *other != worker; other++) {
        if ((*other)->result == STATUS_OK && contacts_are_one_worker(*other, worker)) return *other;
    }
    return NULL;
}

static void examine_contact(const struct survey *survey, const struct contact *contact) {
    struct contact_name name = contact_name(contact);
    if (contact->result != STATUS_OK) {
        struct diagnosis diagnosis;
        diagnose(contact, &diagnosis);
        bool may_be_a_neighbour =
            contact->origin == ORIGIN_MDNS && contact->result == STATUS_DENIED && survey_usable_count(survey);
        say(may_be_a_neighbour ? NOTE : PROBLEM, "%s: %s", name.text, diagnosis.cause.text);
        say(FIX, "%s%s", may_be_a_neighbour ? "if it is yours, " : "", diagnosis.fix.text);
    } else if (twin_of(survey, contact)) {
        say(PROBLEM, "%s is the same worker as %s", name.text, contact_name(twin_of(survey, contact)).text);
        say(FIX, "list it once");
    } else {
        examine_worker(contact, name.text);
    }
}

static void examine_link(const json_t *link) {
    bool between_workers = *json_text_at(link, "from");
    const char *from = between_workers ? json_text_at(link, "from") : "this machine";
    const char *to = json_text_at(link, "to");
    const char *failure = json_text_at(link, "error");
    if (*failure) {
        say(PROBLEM, "%s to %s: %s%s", from, to, failure,
            between_workers ? ", nor the other way, so their data takes a detour through the client" : "");
        if (strstr(failure, "CARAVAN_TRANSPORT")) {
            say(FIX, "unset CARAVAN_TRANSPORT on both ends, which then take the best link that works");
        } else {
            say(FIX,
                "let %s connect to the other's TCP port, in firewalls and routes, and check "
                "CARAVAN_TRANSPORT on both",
                between_workers ? "one of them" : from);
        }
        return;
    }
    const char *not_rdma = json_text_at(link, "not_rdma");
    say(json_is_true(json_object_get(link, "rdma_hardware")) ? NOTE : FINE,
        "%s to %s: %s, %.3f ms a round trip%s%s", from, to, json_text_at(link, "transport"),
        (double)json_number_at(link, "round_trip_us") / 1000, *not_rdma ? "; not RDMA: " : "", not_rdma);
    if (*json_text_at(link, "one_way")) {
        say(NOTE, "%s to %s: %s; the link above serves both ways, but takes longer to set up", to, from,
            json_text_at(link, "one_way"));
        say(FIX, "let %s connect to %s, in firewalls and routes", to, from);
    }
}

static void examine_cluster(const char *rpc) {
    struct survey survey = {0};
    struct error error;
    if (survey_take(members_named(rpc), &survey, &error) == STATUS_OK) {
        examine_search(&survey);
        for (size_t i = 0; i < survey.count; i++) examine_contact(&survey, survey.contacts[i]);
        fflush(stdout);
        json_t *links = links_check(&survey);
        for (size_t i = 0; i < json_array_size(links); i++) examine_link(json_array_get(links, i));
        json_decref(links);
    } else {
        say(PROBLEM, "%s", error.text);
    }
    survey_free(&survey);
}

static status run(int count, char **arguments, struct error *error) {
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'}, {"rpc", required_argument, NULL, 'r'}, {0}};
    const char *rpc = NULL;
    for (int option = 0; option != -1;) {
        TRY(command_next_option(&doctor_command, count, arguments, "", options, &option, error));
        if (option == 'r') rpc = optarg;
    }
    TRY(command_expect_end(&doctor_command, count, arguments, error));
    if (examine_this_machine()) examine_cluster(rpc);
    if (!problem_count) return STATUS_OK;
    fflush(stdout);
    return FAIL(error, STATUS_SYSTEM, "found %zu problem%s", problem_count, problem_count == 1 ? "" : "s");
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "say why a worker or a link does not work, and how to fix it",
    .help = "usage: caravan doctor [--rpc HOST:PORT,..]\n\n"
            "Checks this machine, each worker and each link, and gives the cause and the fix of what is "
            "wrong.\n\n"
            "  --rpc HOST:PORT,..   these workers, not those found by mDNS and in the hosts file\n\n"
            "The exit status is 1 if it finds a problem.\n",
    .run = run,
};
