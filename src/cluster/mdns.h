// Workers as DNS-SD services on the local network. An announcement holds a name, addresses and a port.
// Nothing in it depends on the key: whether a worker holds ours is found by connecting to it.
#pragma once

#include "link/address.h"

#define MDNS_SERVICE "_caravan._tcp"
#define MDNS_LABEL_BYTES 64
#define MAX_INTERFACE_ADDRESSES 64

// It writes a `struct sighting` to its socket for each address that it hears of, and ends when it has heard
// enough. See also ROLE_ANNOUNCER.
#define ROLE_BROWSER "internal-browser"

struct sighting {
    char label[MDNS_LABEL_BYTES]; // the same for all of one worker's addresses; safe to print
    struct address address;
};

int announcer_main(void);
int browser_main(void);

struct interface_address {
    unsigned index;
    int family;
    struct address address;
};

struct interfaces {
    size_t count;
    struct interface_address addresses[MAX_INTERFACE_ADDRESSES];
};

// This machine's addresses on interfaces that carry multicast to other machines.
void mdns_interfaces(struct interfaces *interfaces);

// From each system's own file. The process exits afterwards, so they free nothing but what sends a goodbye.
// The first calls mdns_tell_announced(), and returns once `lifeline` is readable. The addresses have their
// port.
MUST_CHECK status mdns_announce(const char *label, const struct interfaces *interfaces, int lifeline,
                                struct error *error);
MUST_CHECK status mdns_browse(const struct interfaces *interfaces, struct error *error);

// For those two to call.
void mdns_tell_announced(void);
void mdns_tell_sighting(const char *label, const char *host, uint16_t port);
