#include "link/address.h"

#include "base/parse.h"

#include <ctype.h>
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
    return true;
}
