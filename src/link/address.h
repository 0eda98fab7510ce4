// Addresses as users write them: HOST, HOST:PORT, [IPV6]:PORT or a bare IPV6.
#pragma once

#include "wire/description.h"

#include <sys/socket.h>

struct address_text {
    char text[HOST_BYTES + 8];
};

// A host holds only the characters of names and numeric addresses, so it is safe in logs and JSON.
MUST_CHECK status address_parse(const char *text, struct address *address, struct error *error);

// A comma-separated list, which may be empty. Refuses an address that is listed twice.
MUST_CHECK status address_parse_list(const char *text, struct address addresses[MAX_DEVICES], size_t *count,
                                     struct error *error);

struct address_text address_format(const struct address *address);
bool address_equal(const struct address *a, const struct address *b);

// False unless it is IPv4 or IPv6.
bool address_from_socket(const struct sockaddr *socket_address, struct address *address);
