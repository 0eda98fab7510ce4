#include "cluster/members.h"

#include "base/log.h"
#include "cluster/survey.h"

#include <stdio.h>
#include <stdlib.h>

const char *members_named(const char *rpc) {
    if (!rpc) rpc = getenv("LLAMA_ARG_RPC");
    return rpc ? rpc : getenv("CARAVAN_RPC");
}

static void take_usable(const struct survey *survey, struct members *members) {
    for (size_t i = 0; i < survey->count; i++) {
        const struct contact *contact = survey->contacts[i];
        struct error failure = contact->failure;
        if (contact->result == STATUS_OK && members_add(members, &contact->address, &failure) == STATUS_OK)
            continue;
        log_line("not using %s: %s", contact_name(contact).text, failure.text);
    }
    if (members->count) log_line("using %s", members_format(members).text);
}

status members_find(const char *rpc, struct members *members, struct error *error) {
    const char *named = members_named(rpc);
    struct survey survey = {0};
    members->count = 0;
    status result = named ? address_parse_list(named, members->addresses, &members->count, error)
                          : survey_take(NULL, &survey, error);
    if (result == STATUS_OK && !named) take_usable(&survey, members);
    if (result == STATUS_OK && !members->count) survey_explain_absence(&survey, error);
    survey_free(&survey);
    return result;
}

status members_add(struct members *members, const struct address *address, struct error *error) {
    if (members->count == MAX_DEVICES) {
        return FAIL(error, STATUS_TOO_LARGE, "too many workers: ggml schedules at most %d devices",
                    MAX_DEVICES);
    }
    members->addresses[members->count++] = *address;
    return STATUS_OK;
}

struct members_text members_format(const struct members *members) {
    struct members_text result = {""};
    size_t length = 0;
    for (size_t i = 0; i < members->count; i++) {
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%s", i ? "," : "",
                                   address_format(&members->addresses[i]).text);
    }
    return result;
}
