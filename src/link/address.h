// Addresses as users write them: HOST, HOST:PORT, [IPV6]:PORT or a bare IPV6.
#pragma once

#include "wire/description.h"

#include <sys/socket.h>

struct address_text {
    char text[HOST_BYTES + 8];
};

// A host holds only the characters of names and numeric addresses, so it is safe in logs and JSON.
MUST_CHECK status address_parse(const char *text, struct address *address, struct error *error);

// PORT or HOST:PORT, for something that listens on loopback unless told otherwise. Port 0 is any free one.
MUST_CHECK status address_parse_listener(const char *option, const char *text, struct address *address,
                                         struct error *error);

// A comma-separated list, which may be empty. Refuses an address that is listed twice.
MUST_CHECK status address_parse_list(const char *text, struct address addresses[MAX_DEVICES], size_t *count,
                                     struct error *error);

struct address_text address_format(const struct address *address);
bool address_equal(const struct address *a, const struct address *b);

// False unless it is IPv4 or IPv6.
bool address_from_socket(const struct sockaddr *socket_address, struct address *address);

// These look at numeric hosts, and resolve no names.
bool address_is_numeric(const struct address *address);
bool address_is_loopback(const struct address *address);
bool address_is_own(const struct address *address);

// Whether there are addresses, and no other machine can use any.
bool whereabouts_are_loopback(const struct whereabouts *whereabouts);

// A total order, as for qsort(): names, then IPv4 and then IPv6 by number; ports last.
int address_compare(const struct address *a, const struct address *b);
