#include "cluster/members.h"

#include <stdio.h>
#include <stdlib.h>

const char *members_named(const char *rpc) {
    if (!rpc) rpc = getenv("LLAMA_ARG_RPC");
    return rpc ? rpc : getenv("CARAVAN_RPC");
}

status members_find(const char *rpc, struct members *members, struct error *error) {
    const char *named = members_named(rpc);
    return address_parse_list(named ? named : "", members->addresses, &members->count, error);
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
