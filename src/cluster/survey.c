#include "cluster/survey.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/errands.h"
#include "base/log.h"
#include "link/control.h"
#include "link/key.h"
#include "worker/announcement.h"
#include "worker/inquiry.h"
#include "worker/report.h"
#include "worker/spawn.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Room for one lost packet, on a connection's first, which costs a second.
#define ANSWER_TIMEOUT_NS (2500 * MILLISECOND_NS)

// Looking a name up can take seconds by itself.
#define NAME_TIMEOUT_NS (10 * SECOND_NS)

// For a browser that hangs. It normally ends far sooner.
#define BROWSER_TIMEOUT_NS (10 * SECOND_NS)

// Two ways to one worker count as alike unless one takes twice as long, and this much longer.
#define NOTABLY_SLOWER_NS MILLISECOND_NS

static bool is_this_machine(const struct contact *contact) {
    char host[HOST_BYTES] = "";
    gethostname(host, sizeof host - 1);
    // A forwarded port is at one of our addresses too.
    return address_is_own(&contact->reached) && strcmp(host, json_text_at(contact->report, "host")) == 0;
}

static status interview(struct contact *contact, struct control *control, struct error *error) {
    int64_t timeout_ns = address_is_numeric(&contact->address) ? ANSWER_TIMEOUT_NS : NAME_TIMEOUT_NS;
    TRY(control_open(control, &contact->address, contact->key, clock_now_ns() + timeout_ns,
                     &contact->description, error));
    int64_t deadline_ns = clock_now_ns() + ANSWER_TIMEOUT_NS;
    TRY(inquiry_report(control->link, deadline_ns, &contact->report, error));
    return inquiry_round_trip(control->link, deadline_ns, &contact->round_trip_ns, error);
}

static void call(void *argument) {
    struct contact *contact = argument;
    struct control control = {0};
    json_decref(contact->report);
    contact->report = NULL;
    contact->result = interview(contact, &control, &contact->failure);
    contact->reached = control.dial.reached;
    control_close(&control);
    if (contact->origin == ORIGIN_MDNS && *contact->reached.host) contact->address = contact->reached;
    contact->is_this_machine = contact->result == STATUS_OK && is_this_machine(contact);
}

static void add(struct survey *survey, struct errands *errands, const struct address *address,
                enum origin origin, const char *label) {
    if (survey->count == MAX_CONTACTS) return;
    struct contact *contact = alloc_zeroed(1, sizeof *contact);
    contact->address = *address;
    contact->origin = origin;
    contact->key = &survey->key;
    snprintf(contact->label, sizeof contact->label, "%.*s", MDNS_LABEL_BYTES - 1, label);
    survey->contacts[survey->count++] = contact;
    errands_start(errands, call, contact);
}

// Each worker is called as soon as it is heard of.
static status browse(struct survey *survey, struct errands *errands, struct error *error) {
    struct interfaces interfaces;
    mdns_interfaces(&interfaces);
    survey->browsing = interfaces.count ? BROWSING_DONE : BROWSING_NO_INTERFACE;
    if (!interfaces.count) return STATUS_OK;
    struct child browser;
    TRY(spawn_self((const char *[]){"caravan", ROLE_BROWSER, NULL}, false, &browser, error));
    int64_t deadline_ns = clock_now_ns() + BROWSER_TIMEOUT_NS;
    struct sighting sighting;
    while (clock_now_ns() < deadline_ns && descriptor_wait(browser.sockets[0], POLLIN, deadline_ns) &&
           descriptor_receive(browser.sockets[0], &sighting, sizeof sighting, NULL)) {
        sighting.label[sizeof sighting.label - 1] = sighting.address.host[sizeof sighting.address.host - 1] =
            '\0';
        LOG_DEBUG("heard of %s at %s", sighting.label, address_format(&sighting.address).text);
        survey->sighting_count++;
        // No worker announces such an address, and a stranger has no business with this machine's own ports.
        if (!address_is_loopback(&sighting.address))
            add(survey, errands, &sighting.address, ORIGIN_MDNS, sighting.label);
    }
    kill(browser.process, SIGKILL);
    child_reap(&browser);
    return STATUS_OK;
}

static bool answered(const struct contact *contact) {
    return contact->result == STATUS_OK;
}

static bool offers(const struct contact *worker, const struct address *address) {
    const struct whereabouts *whereabouts = &worker->description.whereabouts;
    for (size_t i = 0; answered(worker) && i < whereabouts->address_count; i++) {
        if (address_equal(&whereabouts->addresses[i], address)) return true;
    }
    return false;
}

bool contacts_are_one_worker(const struct contact *a, const struct contact *b) {
    if (answered(a) && answered(b)) {
        return memcmp(a->description.instance, b->description.instance, sizeof a->description.instance) == 0;
    }
    return address_equal(&a->address, &b->address) || (*a->label && strcmp(a->label, b->label) == 0) ||
           (*a->reached.host && address_equal(&a->reached, &b->reached)) || offers(a, &b->address) ||
           offers(b, &a->address);
}

static bool is_notably_slower(const struct contact *a, const struct contact *b) {
    return a->round_trip_ns > MAX(2 * b->round_trip_ns, b->round_trip_ns + NOTABLY_SLOWER_NS);
}

// Which of two ways to one worker to keep. What the user wrote beats what was discovered; otherwise the
// choice must not depend on which was heard of first.
static bool is_better(const struct contact *later, const struct contact *earlier) {
    if (answered(later) != answered(earlier)) return answered(later);
    if (earlier->origin != ORIGIN_MDNS) return false;
    if (!*later->reached.host != !*earlier->reached.host) return *later->reached.host;
    // Anyone can announce a relay that leads to a real worker.
    if (offers(later, &later->address) != offers(earlier, &earlier->address))
        return offers(later, &later->address);
    if (answered(later) && is_notably_slower(later, earlier)) return false;
    if (answered(later) && is_notably_slower(earlier, later)) return true;
    return address_compare(&later->address, &earlier->address) < 0;
}

static void drop(struct survey *survey, size_t index) {
    json_decref(survey->contacts[index]->report);
    free(survey->contacts[index]);
    survey->count--;
    for (; index < survey->count; index++) survey->contacts[index] = survey->contacts[index + 1];
}

static void swap(struct contact **a, struct contact **b) {
    struct contact *first = *a;
    *a = *b;
    *b = first;
}

static void keep_each_worker_once(struct survey *survey) {
    struct contact **contacts = survey->contacts;
    for (size_t i = 0; i < survey->count; i++) {
        for (size_t j = i + 1; j < survey->count; j++) {
            if (!contacts_are_one_worker(contacts[i], contacts[j])) continue;
            if (is_better(contacts[j], contacts[i])) swap(&contacts[i], &contacts[j]);
            drop(survey, j);
            j = i; // what was kept may match one that was passed over
        }
    }
}

// By what the workers say of themselves, which a restart, a new lease or another route to them rarely
// changes.
static int compare_discovered(const void *first, const void *second) {
    const struct contact *a = *(struct contact *const *)first;
    const struct contact *b = *(struct contact *const *)second;
    if (answered(a) != answered(b)) return answered(b) - answered(a);
    if (!answered(a)) return address_compare(&a->address, &b->address);
    int order = strcmp(json_text_at(a->report, "host"), json_text_at(b->report, "host"));
    if (!order) order = a->address.port - b->address.port;
    return order
               ? order
               : address_compare(a->description.whereabouts.addresses, b->description.whereabouts.addresses);
}

static void arrange(struct survey *survey) {
    // Most machines have no worker of their own.
    for (size_t i = survey->count; i-- > 0;) {
        if (survey->contacts[i]->origin == ORIGIN_DEFAULT && !*survey->contacts[i]->reached.host)
            drop(survey, i);
    }
    keep_each_worker_once(survey);
    size_t listed = 0;
    for (size_t i = 0; i < survey->count; i++) {
        if (survey->contacts[i]->origin == ORIGIN_HOSTS_FILE)
            swap(&survey->contacts[i], &survey->contacts[listed++]);
    }
    qsort((void *)(survey->contacts + listed), survey->count - listed, sizeof *survey->contacts,
          compare_discovered);
}

static status call_unnamed(struct survey *survey, struct errands *errands, struct error *error) {
    bool discovers = false;
    TRY(discovery_from_environment(&discovers, error));
    TRY(hosts_read(&survey->hosts, error));
    survey->browsing = BROWSING_OFF;
    if (!discovers && !survey->hosts.count) return STATUS_OK;
    TRY(key_load(&survey->key, error));
    for (size_t i = 0; i < survey->hosts.count; i++) {
        add(survey, errands, &survey->hosts.addresses[i], ORIGIN_HOSTS_FILE, "");
    }
    if (!discovers) return STATUS_OK;
    add(survey, errands, &(struct address){"127.0.0.1", DEFAULT_PORT}, ORIGIN_DEFAULT, "");
    return browse(survey, errands, error);
}

static status call_named(const char *named, struct survey *survey, struct errands *errands,
                         struct error *error) {
    struct address addresses[MAX_DEVICES];
    size_t count = 0;
    TRY(address_parse_list(named, addresses, &count, error));
    TRY(key_load(&survey->key, error));
    for (size_t i = 0; i < count; i++) add(survey, errands, &addresses[i], ORIGIN_NAMED, "");
    return STATUS_OK;
}

status survey_take(const char *named, struct survey *survey, struct error *error) {
    TRY(transport_from_environment(&survey->transport, error));
    struct errands errands = {0};
    status result =
        named ? call_named(named, survey, &errands, error) : call_unnamed(survey, &errands, error);
    errands_await(&errands);
    if (!named) arrange(survey);
    return result;
}

void survey_refresh(struct survey *survey) {
    struct errands errands = {0};
    for (size_t i = 0; i < survey->count; i++) {
        if (answered(survey->contacts[i])) errands_start(&errands, call, survey->contacts[i]);
    }
    errands_await(&errands);
}

void survey_free(struct survey *survey) {
    while (survey->count) drop(survey, survey->count - 1);
}

size_t survey_usable_count(const struct survey *survey) {
    size_t count = 0;
    for (size_t i = 0; i < survey->count; i++) count += answered(survey->contacts[i]);
    return count;
}

void survey_explain_absence(const struct survey *survey, struct error *error) {
    static const char *const causes[] = {
        [BROWSING_OFF] = "CARAVAN_DISCOVERY is off",
        [BROWSING_NO_INTERFACE] = "no interface here carries multicast",
        [BROWSING_DONE] = "none announced itself",
    };
    if (survey->count) {
        error_format(error, "none of the workers can be used; `caravan doctor` says why");
    } else if (survey->browsing == BROWSING_NOT_NEEDED) {
        error_format(error, "the list of workers is empty");
    } else {
        error_format(
            error,
            "no workers were found (%s); start `caravan worker -H 0.0.0.0` on each machine, and name "
            "those that mDNS cannot find with --rpc HOST:PORT or in %s",
            causes[survey->browsing], survey->hosts.path);
    }
}

struct contact_name contact_name(const struct contact *contact) {
    struct contact_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s%s", address_format(&contact->address).text,
             *contact->label ? " (" : "", contact->label, *contact->label ? ")" : "");
    return name;
}
