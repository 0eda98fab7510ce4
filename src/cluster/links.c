#include "cluster/links.h"

#include "base/clock.h"
#include "base/errands.h"
#include "link/control.h"
#include "worker/inquiry.h"
#include "worker/report.h"

#include <stdlib.h>
#include <string.h>

#define CONTROL_TIMEOUT_NS (5 * SECOND_NS)

struct trial {
    const struct contact *from; // NULL for this machine
    const struct contact *to;
    enum transport transport;
    json_t *outcome;
};

static json_t *check_from_here(const struct contact *to, enum transport transport) {
    struct whereabouts target = to->description.whereabouts;
    target.addresses[0] = to->reached;
    target.address_count = 1;
    return link_check(&target, transport);
}

static json_t *check_between(const struct contact *from, const struct contact *to, enum transport transport) {
    struct whereabouts target = to->description.whereabouts;
    whereabouts_add_reached(&target, &to->reached);
    struct control control = {0};
    struct description description;
    struct error error;
    json_t *outcome = NULL;
    if (control_open(&control, &from->reached, from->key, clock_now_ns() + CONTROL_TIMEOUT_NS, &description,
                     &error) != STATUS_OK ||
        inquiry_link_check(control.link, &target, transport, &outcome, &error) != STATUS_OK) {
        outcome = json_pack("{so}", "error", json_text(error.text));
    }
    control_close(&control);
    return outcome;
}

static void try_link(void *argument) {
    struct trial *trial = argument;
    trial->outcome = trial->from ? check_between(trial->from, trial->to, trial->transport)
                                 : check_from_here(trial->to, trial->transport);
    json_t *failure = json_object_get(trial->outcome, "error");
    if (!failure || !trial->from) return;
    json_t *reverse = check_between(trial->to, trial->from, trial->transport);
    if (json_object_get(reverse, "error")) {
        json_decref(reverse);
        return;
    }
    json_object_set(reverse, "one_way", failure);
    json_decref(trial->outcome);
    *trial = (struct trial){trial->to, trial->from, trial->transport, reverse};
}

static json_t *name_of(const struct contact *contact) {
    return contact ? json_text(address_format(&contact->address).text) : json_null();
}

json_t *links_check(const struct survey *survey) {
    // No run can use more workers than this. The first end is this machine.
    const struct contact *ends[1 + MAX_DEVICES] = {NULL};
    size_t end_count = 1;
    for (size_t i = 0; i < survey->count && end_count < COUNT_OF(ends); i++) {
        if (survey->contacts[i]->result == STATUS_OK) ends[end_count++] = survey->contacts[i];
    }
    struct trial trials[COUNT_OF(ends) * MAX_DEVICES / 2];
    size_t count = 0;
    struct errands errands = {0};
    for (size_t from = 0; from < end_count; from++) {
        for (size_t to = from + 1; to < end_count; to++) {
            trials[count] = (struct trial){ends[from], ends[to], survey->transport, NULL};
            errands_start(&errands, try_link, &trials[count++]);
        }
    }
    errands_await(&errands);
    json_t *links = json_array();
    for (const struct trial *trial = trials; trial < trials + count; trial++) {
        json_t *link = json_pack("{so so}", "from", name_of(trial->from), "to", name_of(trial->to));
        json_object_update_new(link, trial->outcome);
        json_array_append_new(links, link);
    }
    return links;
}
