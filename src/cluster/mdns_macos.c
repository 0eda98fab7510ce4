// mDNS through Bonjour, which is part of the system.
#include "cluster/mdns.h"

#include "base/clock.h"

#include <arpa/inet.h>
#include <dns_sd.h>
#include <poll.h>
#include <stdio.h>

// Its responder asks at once and again after a second, and gives what it already knows without asking.
#define LISTENING_NS (1300 * MILLISECOND_NS)

#define MAX_OPERATIONS 256

// The last place is for the lifeline.
static struct {
    size_t count;
    DNSServiceRef operations[MAX_OPERATIONS];
    struct pollfd watches[MAX_OPERATIONS + 1];
} pending;

static status watch(DNSServiceErrorType failure, DNSServiceRef operation, struct error *error) {
    if (failure) return FAIL(error, STATUS_SYSTEM, "Bonjour gave error %d", (int)failure);
    pending.operations[pending.count] = operation;
    pending.watches[pending.count++] =
        (struct pollfd){.fd = DNSServiceRefSockFD(operation), .events = POLLIN};
    return STATUS_OK;
}

static status process(int lifeline, int64_t deadline_ns, struct error *error) {
    while (clock_now_ns() < deadline_ns) {
        size_t count = pending.count;
        pending.watches[count] = (struct pollfd){.fd = lifeline, .events = POLLIN};
        if (poll(pending.watches, (nfds_t)count + 1, clock_timeout_ms(deadline_ns)) < 0) continue;
        if (pending.watches[count].revents) break;
        for (size_t i = 0; i < count; i++) {
            if (pending.watches[i].revents && DNSServiceProcessResult(pending.operations[i])) {
                return FAIL(error, STATUS_SYSTEM, "Bonjour has stopped");
            }
        }
    }
    return STATUS_OK;
}

// Bonjour adds the addresses of each interface itself, and withdraws the service when this process ends.
status mdns_announce(const char *label, const struct interfaces *interfaces, int lifeline,
                     struct error *error) {
    for (size_t i = 0; i < interfaces->count; i++) {
        const struct interface_address *entry = &interfaces->addresses[i];
        bool repeats = false;
        for (size_t j = 0; j < i; j++) repeats |= interfaces->addresses[j].index == entry->index;
        if (repeats) continue;
        DNSServiceRef operation = NULL;
        DNSServiceErrorType failure =
            DNSServiceRegister(&operation, 0, entry->index, label, MDNS_SERVICE, "local", NULL,
                               htons(entry->address.port), 0, NULL, NULL, NULL);
        TRY(watch(failure, operation, error));
    }
    mdns_tell_announced();
    return process(lifeline, NEVER_NS, error);
}

// The system resolves the host's .local name like any other.
static void resolved(DNSServiceRef operation, DNSServiceFlags flags, uint32_t index,
                     DNSServiceErrorType failure, const char *name, const char *host, uint16_t port,
                     uint16_t text_size, const unsigned char *text, void *context) {
    (void)operation, (void)flags, (void)index, (void)text_size, (void)text, (void)context;
    if (!failure) mdns_tell_sighting(name, host, ntohs(port));
}

static void found(DNSServiceRef browsing, DNSServiceFlags flags, uint32_t index, DNSServiceErrorType failure,
                  const char *name, const char *type, const char *domain, void *context) {
    (void)browsing, (void)context;
    if (failure || !(flags & kDNSServiceFlagsAdd) || pending.count == MAX_OPERATIONS) return;
    DNSServiceRef operation = NULL;
    failure = DNSServiceResolve(&operation, 0, index, name, type, domain, resolved, NULL);
    struct error unused;
    watch(failure, operation, &unused);
}

status mdns_browse(const struct interfaces *interfaces, struct error *error) {
    (void)interfaces;
    DNSServiceRef operation = NULL;
    DNSServiceErrorType failure = DNSServiceBrowse(&operation, 0, 0, MDNS_SERVICE, "local", found, NULL);
    TRY(watch(failure, operation, error));
    return process(-1, clock_now_ns() + LISTENING_NS, error);
}
