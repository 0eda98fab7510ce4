// Which workers a command uses.
#pragma once

#include "link/address.h"

// In split order.
struct members {
    size_t count;
    struct address addresses[MAX_DEVICES];
};

struct members_text {
    char text[MAX_DEVICES * sizeof(struct address_text)];
};

// The list that the user gave: `rpc`, the value of --rpc, or if that is NULL, LLAMA_ARG_RPC or CARAVAN_RPC.
// NULL if there is none. An empty list is a list: it asks for no workers.
const char *members_named(const char *rpc);

// The named workers, unchecked. If there is no list: those in the hosts file and those discovered that answer
// and hold our key (survey.h), and the others are logged. Finding none is no failure, but `error` then says
// what to do about it.
MUST_CHECK status members_find(const char *rpc, struct members *members, struct error *error);

MUST_CHECK status members_add(struct members *members, const struct address *address, struct error *error);

// As --rpc takes them.
struct members_text members_format(const struct members *members);
