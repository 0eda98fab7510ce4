#include "link/address.h"

#include "base/parse.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool is_host(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        if (!isalnum((unsigned char)text[i]) && !strchr(".-_:%", text[i])) return false;
    }
    return length > 0 && length < HOST_BYTES;
}

status address_parse(const char *text, struct address *address, struct error *error) {
    bool bracketed = *text == '[';
    const char *host = text + bracketed;
    bool bare_ipv6 = !bracketed && strchr(text, ':') != strrchr(text, ':');
    size_t length = bare_ipv6 ? strlen(host) : strcspn(host, bracketed ? "]" : ":");
    const char *rest = host + length;
    bool closed = bracketed && *rest == ']';
    rest += closed;
    if (!is_host(host, length) || bracketed != closed || (*rest && *rest != ':')) {
        return FAIL(error, STATUS_INVALID, "'%s' is not an address; write HOST:PORT, or [IPV6]:PORT", text);
    }
    uint64_t port = DEFAULT_PORT;
    if (*rest && parse_number("the port", rest + 1, 1, UINT16_MAX, &port, error) != STATUS_OK) {
        return FAIL(error, STATUS_INVALID, "%s: %s", text, error->text);
    }
    snprintf(address->host, sizeof address->host, "%.*s", (int)length, host);
    address->port = (uint16_t)port;
    return STATUS_OK;
}

status address_parse_listener(const char *option, const char *text, struct address *address,
                              struct error *error) {
    const char *colon = strrchr(text, ':');
    char host[HOST_BYTES + 2] = "127.0.0.1";
    if (colon) snprintf(host, sizeof host, "%.*s", (int)(colon - text), text);
    uint64_t port = 0;
    if ((strchr(host, ':') && host[strlen(host) - 1] != ']') ||
        address_parse(host, address, error) != STATUS_OK ||
        parse_number(option, colon ? colon + 1 : text, 0, UINT16_MAX, &port, error) != STATUS_OK) {
        return FAIL(error, STATUS_INVALID, "%s takes PORT, HOST:PORT or [IPV6]:PORT, not '%s'", option, text);
    }
    address->port = (uint16_t)port;
    return STATUS_OK;
}

static status parse_items(char *list, struct address addresses[MAX_DEVICES], size_t *count,
                          struct error *error) {
    *count = 0;
    for (const char *item = list_next(&list); item; item = list_next(&list)) {
        if (*count == MAX_DEVICES) {
            return FAIL(error, STATUS_TOO_LARGE, "too many workers: ggml schedules at most %d devices",
                        MAX_DEVICES);
        }
        TRY(address_parse(item, &addresses[*count], error));
        for (size_t i = 0; i < *count; i++) {
            if (!address_equal(&addresses[i], &addresses[*count])) continue;
            return FAIL(error, STATUS_INVALID, "%s is listed twice", address_format(&addresses[i]).text);
        }
        ++*count;
    }
    return STATUS_OK;
}

status address_parse_list(const char *text, struct address addresses[MAX_DEVICES], size_t *count,
                          struct error *error) {
    size_t size = strlen(text) + 1;
    char *list = memcpy(alloc_resized(NULL, size), text, size);
    status result = parse_items(list, addresses, count, error);
    free(list);
    return result;
}

struct address_text address_format(const struct address *address) {
    struct address_text result;
    snprintf(result.text, sizeof result.text, strchr(address->host, ':') ? "[%s]:%u" : "%s:%u", address->host,
             address->port);
    return result;
}

bool address_equal(const struct address *a, const struct address *b) {
    return a->port == b->port && strcasecmp(a->host, b->host) == 0;
}

bool address_from_socket(const struct sockaddr *socket_address, struct address *address) {
    int family = socket_address->sa_family;
    if (family != AF_INET && family != AF_INET6) return false;
    socklen_t size = family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    char port[8];
    if (getnameinfo(socket_address, size, address->host, sizeof address->host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV)) {
        return false;
    }
    address->port = (uint16_t)strtoul(port, NULL, 10);
    // An IPv4 caller of a socket that takes both families.
    if (family == AF_INET6 &&
        IN6_IS_ADDR_V4MAPPED(&((const struct sockaddr_in6 *)socket_address)->sin6_addr)) {
        const char *ipv4 = strrchr(address->host, ':') + 1;
        memmove(address->host, ipv4, strlen(ipv4) + 1);
    }
    return true;
}

struct host_number {
    uint8_t version; // 0 for a name
    uint8_t bytes[16];
};

static struct host_number number_of(const struct address *address) {
    struct host_number number = {0};
    if (inet_pton(AF_INET, address->host, number.bytes) == 1) number.version = 4;
    if (inet_pton(AF_INET6, address->host, number.bytes) == 1) number.version = 6;
    return number;
}

bool address_is_numeric(const struct address *address) {
    return number_of(address).version;
}

bool address_is_loopback(const struct address *address) {
    struct host_number number = number_of(address);
    return number.version == 4 ? number.bytes[0] == 127 : memcmp(number.bytes, &in6addr_loopback, 16) == 0;
}

bool address_is_own(const struct address *address) {
    bool own = address_is_loopback(address);
    struct ifaddrs *interfaces = NULL;
    if (own || getifaddrs(&interfaces)) return own;
    for (const struct ifaddrs *at = interfaces; at; at = at->ifa_next) {
        struct address ours;
        own |=
            at->ifa_addr && address_from_socket(at->ifa_addr, &ours) && strcmp(ours.host, address->host) == 0;
    }
    freeifaddrs(interfaces);
    return own;
}

bool whereabouts_are_loopback(const struct whereabouts *whereabouts) {
    for (size_t i = 0; i < whereabouts->address_count; i++) {
        if (!address_is_loopback(&whereabouts->addresses[i])) return false;
    }
    return whereabouts->address_count;
}

int address_compare(const struct address *a, const struct address *b) {
    struct host_number numbers[] = {number_of(a), number_of(b)};
    int order = memcmp(&numbers[0], &numbers[1], sizeof *numbers);
    if (!order) order = strcasecmp(a->host, b->host);
    return order ? order : a->port - b->port;
}
