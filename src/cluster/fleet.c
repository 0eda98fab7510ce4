#include "cluster/fleet.h"

#include "base/log.h"
#include "cluster/survey.h"
#include "worker/report.h"

#include <string.h>

static void add_worker(struct fleet *fleet, const struct contact *contact, const char **hosts) {
    struct members *members = &fleet->measuring.members;
    struct measurements *measurements = &fleet->measuring.measurements;
    const struct description *description = &contact->description;
    if (measurements->device_count + description->device_count > MAX_DEVICES) {
        log_line("leaving out %s: ggml takes at most %d devices", contact_name(contact).text, MAX_DEVICES);
        return;
    }
    size_t worker = members->count++;
    members->addresses[worker] = contact->address;
    hosts[worker] = json_text_at(contact->report, "host");
    unsigned machine = 0;
    while (strcmp(hosts[machine], hosts[worker]) != 0) machine++;
    for (size_t i = 0; i < description->device_count; i++) {
        const json_t *report = json_array_get(json_object_get(contact->report, "devices"), i);
        measurements->devices[measurements->device_count++] =
            (struct device_facts){.worker = worker,
                                  .machine = machine,
                                  .is_on_this_machine = contact->is_this_machine,
                                  .has_vram_budget = json_number_at(report, "vram_budget_bytes") > 0,
                                  .description = description->devices[i]};
    }
}

static status check_answers(const struct survey *survey, enum absence absence, struct error *error) {
    for (size_t i = 0; i < survey->count; i++) {
        const struct contact *contact = survey->contacts[i];
        if (contact->result == STATUS_OK) continue;
        error_format(error, "worker %s: %s", contact_name(contact).text, contact->failure.text);
        if (absence == ABSENCE_FAILS) return STATUS_CLOSED;
        if (absence == ABSENCE_IS_LOGGED) log_line("leaving out %s", error->text);
    }
    return STATUS_OK;
}

static status start_own_worker(struct fleet *fleet, const char *const *options, struct members *own,
                               struct survey *survey, struct error *error) {
    TRY(local_workers_start(&fleet->own, 1, options, own, error));
    survey_free(survey);
    TRY(survey_take(members_format(own).text, survey, error));
    return check_answers(survey, ABSENCE_FAILS, error);
}

// A worker offers its GPUs if it has any, so the CPU may need a second.
static status start_own_workers(struct fleet *fleet, struct survey *survey, struct error *error) {
    struct members own = {0};
    TRY(start_own_worker(fleet, (const char *[]){NULL}, &own, survey, error));
    if (survey->contacts[0]->description.devices[0].is_cpu) return STATUS_OK;
    return start_own_worker(fleet, (const char *[]){"-d", "CPU", NULL}, &own, survey, error);
}

static status gather(struct fleet *fleet, struct survey surveys[2], const char *named, bool uses_this_machine,
                     enum absence absence, struct error *error) {
    struct survey *others = &surveys[1];
    TRY(survey_take(named, others, error));
    TRY(check_answers(others, absence == ABSENCE_FAILS && !named ? ABSENCE_IS_LOGGED : absence, error));
    size_t answers = 0;
    for (size_t i = 0; i < others->count; i++) {
        answers += others->contacts[i]->result == STATUS_OK;
        if (others->contacts[i]->is_this_machine) uses_this_machine = false;
    }
    if (!answers) survey_explain_absence(others, error);
    if (!answers && !uses_this_machine) return STATUS_CLOSED;
    if (!answers && !named && absence != ABSENCE_IS_KNOWN)
        log_line("planning for this machine alone: %s", error->text);
    if (uses_this_machine) TRY(start_own_workers(fleet, &surveys[0], error));
    const char *hosts[MAX_DEVICES];
    for (const struct survey *survey = surveys; survey <= others; survey++) {
        for (size_t i = 0; i < survey->count; i++) {
            if (survey->contacts[i]->result == STATUS_OK) add_worker(fleet, survey->contacts[i], hosts);
        }
    }
    return STATUS_OK;
}

status fleet_gather(struct fleet *fleet, const char *rpc, bool uses_this_machine, enum absence absence,
                    struct error *error) {
    fleet_release(fleet);
    memset(&fleet->measuring, 0, sizeof fleet->measuring);
    struct survey surveys[2] = {0};
    status result = gather(fleet, surveys, members_named(rpc), uses_this_machine, absence, error);
    survey_free(&surveys[0]);
    survey_free(&surveys[1]);
    return result;
}

void fleet_release(struct fleet *fleet) {
    local_workers_stop(&fleet->own);
}

struct address_text fleet_worker_name(const struct fleet *fleet, size_t worker) {
    if (fleet_started(fleet, worker)) return (struct address_text){"this machine"};
    return address_format(&fleet->measuring.members.addresses[worker]);
}
