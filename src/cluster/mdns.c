#include "cluster/mdns.h"

#include "base/descriptor.h"
#include "base/host.h"
#include "base/log.h"
#include "link/key.h"
#include "worker/sandbox/sandbox.h"
#include "worker/spawn.h"

#include <ctype.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void mdns_interfaces(struct interfaces *interfaces) {
    interfaces->count = 0;
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all)) return;
    const unsigned wanted = IFF_RUNNING | IFF_MULTICAST;
    for (const struct ifaddrs *at = all; at && interfaces->count < MAX_INTERFACE_ADDRESSES;
         at = at->ifa_next) {
        struct interface_address *entry = &interfaces->addresses[interfaces->count];
        if (!at->ifa_addr || (at->ifa_flags & (wanted | IFF_LOOPBACK | IFF_POINTOPOINT)) != wanted) continue;
        // Workers do not offer link-local IPv6 addresses, whose zones mean nothing elsewhere.
        if (!address_from_socket(at->ifa_addr, &entry->address) || strchr(entry->address.host, '%')) continue;
        entry->index = if_nametoindex(at->ifa_name);
        entry->family = at->ifa_addr->sa_family;
        interfaces->count += entry->index != 0;
    }
    freeifaddrs(all);
}

static void copy_label(char label[MDNS_LABEL_BYTES], const char *text, size_t length) {
    snprintf(label, MDNS_LABEL_BYTES, "%.*s", (int)length, text);
    for (; *label; label++) {
        if (!(isalnum)((unsigned char)*label)) *label = '-';
    }
}

void mdns_tell_announced(void) {
    struct error none = {""};
    descriptor_send(FIRST_PASSED_SOCKET, &none, sizeof none, -1);
}

void mdns_tell_sighting(const char *label, const char *host, uint16_t port) {
    struct sighting sighting = {0};
    struct error error;
    if (!port || address_parse(host, &sighting.address, &error) != STATUS_OK) return;
    sighting.address.port = port;
    copy_label(sighting.label, label, strcspn(label, "."));
    descriptor_send(FIRST_PASSED_SOCKET, &sighting, sizeof sighting, -1);
}

static void keep_offered(struct interfaces *interfaces, const struct whereabouts *offered) {
    size_t kept = 0;
    for (size_t i = 0; i < interfaces->count; i++) {
        struct interface_address entry = interfaces->addresses[i];
        entry.address.port = offered->addresses[0].port;
        bool listed = false;
        for (size_t j = 0; j < offered->address_count; j++) {
            listed |= address_equal(&entry.address, &offered->addresses[j]);
        }
        if (listed) interfaces->addresses[kept++] = entry;
    }
    interfaces->count = kept;
}

// The label's random end makes it unique, and keeps it from the name that the system's own responder defends.
static status announce(const struct whereabouts *offered, struct error *error) {
    static struct interfaces interfaces;
    mdns_interfaces(&interfaces);
    keep_offered(&interfaces, offered);
    if (!interfaces.count) return FAIL(error, STATUS_UNSUPPORTED, "none of its interfaces carries multicast");
    char host[HOST_BYTES] = "";
    gethostname(host, sizeof host - 1);
    unsigned number = 0;
    random_fill(&number, sizeof number);
    char label[MDNS_LABEL_BYTES];
    size_t length = strcspn(host, ".");
    copy_label(label, host, MIN(length, 40));
    snprintf(label + strlen(label), sizeof "-01234567", "-%08x", number);
    return mdns_announce(label, &interfaces, FIRST_PASSED_SOCKET, error);
}

// Anyone on the network can write to these processes. Their sandbox is a session's, less the store.
static status begin_role(struct error *error) {
    host_name_process("caravan-mdns");
    return sandbox_enter(&(struct session_config){0}, false, error);
}

int announcer_main(void) {
    // A service manager signals the supervisor too, whose end leaves time for a goodbye.
    signal(SIGTERM, SIG_IGN);
    struct whereabouts offered;
    struct error error = {""};
    if (!descriptor_receive(FIRST_PASSED_SOCKET, &offered, sizeof offered, NULL)) return 1;
    status result = begin_role(&error);
    if (result == STATUS_OK) result = announce(&offered, &error);
    if (result != STATUS_OK) descriptor_send(FIRST_PASSED_SOCKET, &error, sizeof error, -1);
    _Exit(result != STATUS_OK);
}

int browser_main(void) {
    static struct interfaces interfaces;
    mdns_interfaces(&interfaces);
    struct error error;
    status result = begin_role(&error);
    if (result == STATUS_OK) result = mdns_browse(&interfaces, &error);
    if (result != STATUS_OK) log_line("cannot look for workers by mDNS: %s", error.text);
    _Exit(result != STATUS_OK);
}
