#include "base/clock.h"
#include "cli/command.h"
#include "cluster/links.h"
#include "cluster/members.h"
#include "worker/report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WATCH_SECONDS 2

// Only these rounds look for workers and try links, which involves the whole network.
#define FULL_ROUND_EVERY 5

struct view {
    const char *rpc;
    bool as_json;
    bool watches;
    struct survey survey;
    json_t *links;
};

static json_t *describe(const struct view *view) {
    static const char *const origins[] = {[ORIGIN_NAMED] = "named",
                                          [ORIGIN_HOSTS_FILE] = "hosts file",
                                          [ORIGIN_DEFAULT] = "default address",
                                          [ORIGIN_MDNS] = "mDNS"};
    json_t *workers = json_array();
    for (size_t i = 0; i < view->survey.count; i++) {
        const struct contact *contact = view->survey.contacts[i];
        json_t *worker = json_pack("{so ss}", "address", json_text(address_format(&contact->address).text),
                                   "found_by", origins[contact->origin]);
        if (*contact->label) json_object_set_new(worker, "announced_as", json_text(contact->label));
        if (contact->result == STATUS_OK) {
            json_object_update_missing(worker, contact->report);
        } else {
            json_object_set_new(worker, "error", json_text(contact->failure.text));
        }
        json_array_append_new(workers, worker);
    }
    return json_pack("{so sO}", "workers", workers, "links", view->links);
}

static long long mib_at(const json_t *object, const char *name) {
    return (json_number_at(object, name) + (long long)MIB / 2) / (long long)MIB;
}

static void print_age(const json_t *object) {
    long long seconds = json_number_at(object, "seconds");
    if (seconds < 120) {
        printf("%lld s", seconds);
    } else if (seconds < 2 * 3600) {
        printf("%lld min", seconds / 60);
    } else if (seconds < 48 * 3600) {
        printf("%lld h", seconds / 3600);
    } else {
        printf("%lld days", seconds / (24 * 3600));
    }
}

static void print_device(const json_t *device) {
    printf("  %-8s %lld of %lld MiB allocated", json_text_at(device, "name"),
           mib_at(device, "allocated_bytes"), mib_at(device, "total_bytes"));
    bool has_budget = json_number_at(device, "vram_budget_bytes");
    if (has_budget) printf(" in RAM");
    if (json_is_integer(json_object_get(device, "free_bytes")))
        printf(", %lld free", mib_at(device, "free_bytes"));
    printf("; %s\n", json_text_at(device, "description"));
    if (!has_budget) return;
    printf("  %-8s %lld of %lld MiB on the GPU", "", mib_at(device, "vram_held_bytes"),
           mib_at(device, "vram_budget_bytes"));
    double choices = (double)json_number_at(device, "expert_choices");
    if (choices > 0)
        printf(", which had %.0f%% of the chosen experts",
               100 * (double)json_number_at(device, "expert_hits") / choices);
    printf("\n");
}

static void print_worker(const json_t *worker) {
    const char *error = json_text_at(worker, "error");
    const char *name = json_text_at(worker, *error ? "announced_as" : "host");
    printf("%s (%s%s%s): ", json_text_at(worker, "address"), name, *name ? ", " : "",
           json_text_at(worker, "found_by"));
    if (*error) {
        printf("%s\n", error);
        return;
    }
    printf("caravan %s, ggml %s, up ", json_text_at(worker, "version"), json_text_at(worker, "ggml"));
    print_age(worker);
    printf("\n");
    size_t i = 0;
    const json_t *item = NULL;
    json_array_foreach(json_object_get(worker, "devices"), i, item) print_device(item);
    const json_t *store = json_object_get(worker, "store");
    if (json_is_object(store)) {
        printf("  %-8s %lld of %lld MiB used\n", "store", mib_at(store, "used_bytes"),
               mib_at(store, "cap_bytes"));
    }
    json_array_foreach(json_object_get(worker, "sessions"), i, item) {
        printf("  %-8s %lld MiB for %s, process %lld, ", "session", mib_at(item, "allocated_bytes"),
               json_text_at(item, "client"), json_number_at(item, "process"));
        print_age(item);
        printf("\n");
    }
}

static void print_links(const json_t *links) {
    int width = (int)strlen("this machine");
    size_t i = 0;
    const json_t *link = NULL;
    json_array_foreach(links, i, link) {
        int length = (int)strlen(json_text_at(link, "to"));
        width = MAX(width, length);
    }
    if (i) printf("\n%-*s  %-*s  %-13s  %s\n", width, "FROM", width, "TO", "TRANSPORT", "ROUND TRIP");
    json_array_foreach(links, i, link) {
        const char *from = json_text_at(link, "from");
        printf("%-*s  %-*s  ", width, *from ? from : "this machine", width, json_text_at(link, "to"));
        if (*json_text_at(link, "error")) {
            printf("%-13s  %s\n", *from ? "via client" : "none", json_text_at(link, "error"));
        } else {
            printf("%-13s  %.3f ms\n", json_text_at(link, "transport"),
                   (double)json_number_at(link, "round_trip_us") / 1000);
        }
    }
}

static void print(const struct view *view) {
    json_t *cluster = describe(view);
    if (view->as_json) {
        json_dumpf(cluster, stdout, view->watches ? JSON_COMPACT : JSON_INDENT(2));
        printf("\n");
    } else {
        if (view->watches) fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
        if (view->watches && !view->survey.count) printf("no workers yet\n");
        size_t i = 0;
        const json_t *worker = NULL;
        json_array_foreach(json_object_get(cluster, "workers"), i, worker) print_worker(worker);
        print_links(view->links);
    }
    json_decref(cluster);
}

// Workers of another cluster on this network are no fault of ours.
static status judge(const struct survey *survey, struct error *error) {
    size_t usable = survey_usable_count(survey);
    bool missed = false;
    for (size_t i = 0; i < survey->count; i++) {
        missed |=
            survey->contacts[i]->result != STATUS_OK && survey->contacts[i]->origin <= ORIGIN_HOSTS_FILE;
    }
    if (!usable) survey_explain_absence(survey, error);
    if (usable && missed)
        error_format(error, "not every listed worker can be used; `caravan doctor` says why");
    return usable && !missed ? STATUS_OK : STATUS_CLOSED;
}

static status show(struct view *view, struct error *error) {
    for (unsigned round = 0;; round++) {
        if (round % FULL_ROUND_EVERY) {
            survey_refresh(&view->survey);
        } else {
            survey_free(&view->survey);
            TRY(survey_take(members_named(view->rpc), &view->survey, error));
            json_decref(view->links);
            view->links = links_check(&view->survey);
        }
        print(view);
        if (fflush(stdout)) return FAIL(error, STATUS_SYSTEM, "cannot write to stdout");
        if (!view->watches) return judge(&view->survey, error);
        sleep(WATCH_SECONDS);
    }
}

static status run(int count, char **arguments, struct error *error) {
    static const struct option options[] = {{"help", no_argument, NULL, 'h'},
                                            {"rpc", required_argument, NULL, 'r'},
                                            {"json", no_argument, NULL, 'j'},
                                            {"watch", no_argument, NULL, 'w'},
                                            {0}};
    struct view view = {0};
    for (int option = 0; option != -1;) {
        TRY(command_next_option(&status_command, count, arguments, "", options, &option, error));
        if (option == 'r') view.rpc = optarg;
        view.as_json |= option == 'j';
        view.watches |= option == 'w';
    }
    TRY(command_expect_end(&status_command, count, arguments, error));
    status result = show(&view, error);
    survey_free(&view.survey);
    json_decref(view.links);
    return result;
}

const struct command status_command = {
    .name = "status",
    .summary = "show the workers, what they hold, and the links between them",
    .help =
        "usage: caravan status [--rpc HOST:PORT,..] [--json] [--watch]\n\n"
        "Shows each worker's devices, memory, sessions and store, and each link's transport and latency.\n\n"
        "  --rpc HOST:PORT,..   these workers, not those found by mDNS and in the hosts file\n"
        "  --json               as JSON; with --watch, one line each time\n"
        "  --watch              again every 2 seconds\n\n"
        "The exit status is 1 if there is no usable worker, or if a listed one cannot be used.\n",
    .run = run,
};
