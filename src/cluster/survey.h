// Finds workers, and asks them all at once how they are.
#pragma once

#include "cluster/hosts.h"
#include "cluster/mdns.h"
#include "link/handshake.h"

#include <jansson.h>

#define MAX_CONTACTS 256

// ORIGIN_DEFAULT is the address that a worker on this machine has if it is given none.
enum origin { ORIGIN_NAMED, ORIGIN_HOSTS_FILE, ORIGIN_DEFAULT, ORIGIN_MDNS };

// An address that should lead to a worker, and what came of calling it.
struct contact {
    struct address address;
    enum origin origin;
    char label[MDNS_LABEL_BYTES]; // as announced; "" for other origins
    const struct key *key;
    struct address reached; // numeric; its host is empty if nothing took the connection
    status result;
    struct error failure;
    // These are set if the result is STATUS_OK.
    struct description description;
    json_t *report; // see worker/report.h
    int64_t round_trip_ns;
    bool is_this_machine;
};

enum browsing { BROWSING_NOT_NEEDED, BROWSING_OFF, BROWSING_NO_INTERFACE, BROWSING_DONE };

// Starts zeroed.
struct survey {
    struct key key;
    enum transport transport;
    struct hosts hosts;
    enum browsing browsing;
    size_t sighting_count;
    size_t count;
    struct contact *contacts[MAX_CONTACTS];
};

// Calls the workers in `named`, a list as --rpc takes it. If that is NULL: those in the hosts file, in its
// order, and then those discovered, by host name, port and address, with each worker once. A worker that
// fails is its contact's result, not this call's. Call survey_free() in any case.
MUST_CHECK status survey_take(const char *named, struct survey *survey, struct error *error);

// Calls again the workers that answered.
void survey_refresh(struct survey *survey);

void survey_free(struct survey *survey);

size_t survey_usable_count(const struct survey *survey);

// Why a survey may have found nothing, and what to do.
void survey_explain_absence(const struct survey *survey, struct error *error);

// Its address, and the name that it announced.
struct contact_name {
    char text[sizeof(struct address_text) + MDNS_LABEL_BYTES + 4];
};

struct contact_name contact_name(const struct contact *contact);

bool contacts_are_one_worker(const struct contact *a, const struct contact *b);
