// mDNS through Avahi's core library, which needs no daemon and shares the port with one that is running.
#include "cluster/mdns.h"

#include "base/clock.h"
#include "base/log.h"

#include <avahi-common/error.h>
#include <avahi-common/malloc.h>
#include <avahi-common/simple-watch.h>
#include <avahi-core/core.h>
#include <avahi-core/log.h>
#include <avahi-core/lookup.h>
#include <avahi-core/publish.h>
#include <stdio.h>
#include <string.h>

#define SERVICE_NAME MDNS_SERVICE ".local"
#define TTL_SECONDS 120
#define NAME_BYTES 128

// A question leaves 100 ms after it is put, and is answered within 120 ms, but not by a responder that gave
// the same answer in the last 500 ms. So the question is put again, to leave just after that. The rest of
// the wait is for a worker that is busy, or whose Wi-Fi holds multicast back for a few beacons.
#define ASK_AGAIN_NS (420 * MILLISECOND_NS)
#define HEARD_ALL_NS SECOND_NS

// Those times pass in turns this long.
#define TURN_MS 10

// A worker whose name came without its address is worth waiting for Avahi's own second try, after 1 s.
#define GIVE_UP_NS (2 * SECOND_NS)

// Anyone can make up services, so only this many are followed up.
#define MAX_SERVICES 256

static AvahiSimplePoll *loop;

static void log_from_avahi(AvahiLogLevel level, const char *text) {
    if (level <= AVAHI_LOG_WARN) LOG_DEBUG("mDNS: %s", text);
}

// Avahi's own records for this host would clash with those of the system's responder, which would then rename
// the machine.
static status open_server(bool publishes, AvahiServer **server, struct error *error) {
    avahi_set_log_function(log_from_avahi);
    if (!loop) loop = avahi_simple_poll_new();
    AvahiServerConfig config;
    avahi_server_config_init(&config);
    config.host_name = "caravan";
    config.publish_addresses = 0;
    config.publish_domain = 0;
    config.disable_publishing = !publishes;
    int failure = AVAHI_ERR_NO_MEMORY;
    *server = loop ? avahi_server_new(avahi_simple_poll_get(loop), &config, NULL, NULL, &failure) : NULL;
    return *server ? STATUS_OK
                   : FAIL(error, STATUS_SYSTEM, "UDP port 5353 cannot be used (%s)", avahi_strerror(failure));
}

static AvahiProtocol protocol_of(const struct interface_address *entry) {
    return avahi_af_to_proto(entry->family);
}

static bool is_first_on_its_link(const struct interfaces *interfaces, const struct interface_address *entry) {
    for (const struct interface_address *other = interfaces->addresses; other < entry; other++) {
        if (other->index == entry->index && other->family == entry->family) return false;
    }
    return true;
}

static AvahiRecord *new_record(const char *name, uint16_t type) {
    return avahi_record_new_full(name, AVAHI_DNS_CLASS_IN, type, TTL_SECONDS);
}

// Record by record, since avahi_server_add_service() would spend a second on probing a name that is random.
// Only the pointer is announced: the rest travel with it, and so in one packet.
static int publish(AvahiServer *server, const char *label, const struct interface_address *entry,
                   bool with_service) {
    const AvahiPublishFlags attached = AVAHI_PUBLISH_NO_PROBE | AVAHI_PUBLISH_NO_ANNOUNCE;
    AvahiIfIndex index = (AvahiIfIndex)entry->index;
    char host[NAME_BYTES];
    char service[NAME_BYTES];
    snprintf(host, sizeof host, "%s.local", label);
    snprintf(service, sizeof service, "%s." SERVICE_NAME, label);
    AvahiAddress address;
    if (!avahi_address_parse(entry->address.host, protocol_of(entry), &address))
        return AVAHI_ERR_INVALID_ADDRESS;
    int failure = avahi_server_add_address(server, NULL, index, protocol_of(entry),
                                           attached | AVAHI_PUBLISH_NO_REVERSE, host, &address);
    if (!with_service) return failure;
    AvahiRecord *records[] = {new_record(service, AVAHI_DNS_TYPE_SRV),
                              new_record(service, AVAHI_DNS_TYPE_TXT),
                              new_record(SERVICE_NAME, AVAHI_DNS_TYPE_PTR),
                              new_record("_services._dns-sd._udp.local", AVAHI_DNS_TYPE_PTR)};
    for (size_t i = 0; i < COUNT_OF(records); i++) {
        if (!records[i]) return AVAHI_ERR_NO_MEMORY;
    }
    records[0]->data.srv.name = avahi_strdup(host);
    records[0]->data.srv.port = entry->address.port;
    records[2]->data.ptr.name = avahi_strdup(service);
    records[3]->data.ptr.name = avahi_strdup(SERVICE_NAME);
    const AvahiPublishFlags flags[] = {attached | AVAHI_PUBLISH_UNIQUE, attached | AVAHI_PUBLISH_UNIQUE, 0,
                                       AVAHI_PUBLISH_NO_ANNOUNCE};
    for (size_t i = 0; i < COUNT_OF(records) && !failure; i++) {
        failure = avahi_server_add(server, NULL, index, protocol_of(entry), flags[i], records[i]);
    }
    return failure;
}

static void quit(AvahiWatch *watch, int descriptor, AvahiWatchEvent event, void *context) {
    (void)watch, (void)descriptor, (void)event, (void)context;
    avahi_simple_poll_quit(loop);
}

status mdns_announce(const char *label, const struct interfaces *interfaces, int lifeline,
                     struct error *error) {
    AvahiServer *server = NULL;
    TRY(open_server(true, &server, error));
    for (size_t i = 0; i < interfaces->count; i++) {
        const struct interface_address *entry = &interfaces->addresses[i];
        int failure = publish(server, label, entry, is_first_on_its_link(interfaces, entry));
        if (failure)
            return FAIL(error, STATUS_SYSTEM, "%s: %s", entry->address.host, avahi_strerror(failure));
    }
    mdns_tell_announced();
    const AvahiPoll *calls = avahi_simple_poll_get(loop);
    calls->watch_new(calls, lifeline, AVAHI_WATCH_IN, quit, NULL);
    avahi_simple_poll_loop(loop);
    avahi_server_free(server);
    return STATUS_OK;
}

// One worker, as heard on one link.
struct service {
    char label[MDNS_LABEL_BYTES];
    uint16_t port;
    bool has_address;
};

static struct {
    AvahiServer *server;
    size_t count;
    struct service services[MAX_SERVICES];
} heard;

static void look_up(AvahiServer *server, AvahiIfIndex index, AvahiProtocol protocol, const char *name,
                    uint16_t type, AvahiSRecordBrowserCallback callback, struct service *service) {
    AvahiKey *key = avahi_key_new(name, AVAHI_DNS_CLASS_IN, type);
    if (key)
        avahi_s_record_browser_new(server, index, protocol, key, AVAHI_LOOKUP_USE_MULTICAST, callback,
                                   service);
}

// The service's pointer leads to a port and a host, and the host to addresses.
static void follow(AvahiSRecordBrowser *browser, AvahiIfIndex index, AvahiProtocol protocol,
                   AvahiBrowserEvent event, AvahiRecord *record, AvahiLookupResultFlags flags,
                   void *context) {
    (void)browser, (void)flags;
    struct service *service = context;
    if (event != AVAHI_BROWSER_NEW) return;
    uint16_t type = record->key->type;
    if (type == AVAHI_DNS_TYPE_PTR && heard.count < MAX_SERVICES) {
        service = &heard.services[heard.count++];
        snprintf(service->label, sizeof service->label, "%s", record->data.ptr.name);
        look_up(heard.server, index, protocol, record->data.ptr.name, AVAHI_DNS_TYPE_SRV, follow, service);
    } else if (type == AVAHI_DNS_TYPE_SRV && service && !service->port) {
        service->port = record->data.srv.port;
        look_up(heard.server, index, protocol, record->data.srv.name,
                protocol == AVAHI_PROTO_INET ? AVAHI_DNS_TYPE_A : AVAHI_DNS_TYPE_AAAA, follow, service);
    } else if ((type == AVAHI_DNS_TYPE_A || type == AVAHI_DNS_TYPE_AAAA) && service) {
        AvahiAddress address = {.proto = protocol};
        memcpy(&address.data, &record->data, protocol == AVAHI_PROTO_INET ? 4 : 16);
        char host[AVAHI_ADDRESS_STR_MAX];
        avahi_address_snprint(host, sizeof host, &address);
        service->has_address = true;
        if (strncmp(host, "fe80:", strlen("fe80:")) != 0)
            mdns_tell_sighting(service->label, host, service->port);
    }
}

static void ignore(AvahiSRecordBrowser *browser, AvahiIfIndex index, AvahiProtocol protocol,
                   AvahiBrowserEvent event, AvahiRecord *record, AvahiLookupResultFlags flags,
                   void *context) {
    (void)browser, (void)index, (void)protocol, (void)event, (void)record, (void)flags, (void)context;
}

static status ask(const struct interfaces *interfaces, AvahiSRecordBrowserCallback callback,
                  AvahiServer **server, struct error *error) {
    TRY(open_server(false, server, error));
    for (size_t i = 0; i < interfaces->count; i++) {
        const struct interface_address *entry = &interfaces->addresses[i];
        if (!is_first_on_its_link(interfaces, entry)) continue;
        look_up(*server, (AvahiIfIndex)entry->index, protocol_of(entry), SERVICE_NAME, AVAHI_DNS_TYPE_PTR,
                callback, NULL);
    }
    return STATUS_OK;
}

static bool all_have_addresses(void) {
    for (size_t i = 0; i < heard.count; i++) {
        if (!heard.services[i].has_address) return false;
    }
    return true;
}

// A turn that lasts longer than it should found this process held up, neither asking nor listening.
static bool listen_once(int64_t *listened_ns, int64_t enough_ns) {
    int64_t started_ns = clock_now_ns();
    if (*listened_ns >= enough_ns || avahi_simple_poll_iterate(loop, TURN_MS) != 0) return false;
    int64_t turn_ns = clock_now_ns() - started_ns;
    *listened_ns += MIN(turn_ns, TURN_MS * MILLISECOND_NS);
    return true;
}

// The second question comes from a server that knows nothing. One that listed the answers it has would
// silence those workers for the next command on this machine too.
status mdns_browse(const struct interfaces *interfaces, struct error *error) {
    TRY(ask(interfaces, follow, &heard.server, error));
    int64_t listened_ns = 0;
    while (listen_once(&listened_ns, ASK_AGAIN_NS)) continue;
    AvahiServer *second = NULL;
    TRY(ask(interfaces, ignore, &second, error));
    while (listen_once(&listened_ns, all_have_addresses() ? HEARD_ALL_NS : GIVE_UP_NS)) continue;
    return STATUS_OK;
}
