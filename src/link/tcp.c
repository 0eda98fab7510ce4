#include "link/tcp.h"

#include "base/clock.h"
#include "base/cloexec.h"
#include "base/descriptor.h"
#include "base/spellings.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

// BBR would spread each token's burst over a whole round trip, and its pacing outlives a change made once
// connected. Reno is the one choice that every user is allowed.
static int unpaced(int socket) {
#ifdef TCP_CONGESTION
    if (socket >= 0 && setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "cubic", sizeof "cubic")) {
        setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno");
    }
#endif
    return socket;
}

void tcp_configure(int socket) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    // An idle connection to a machine that lost power ends after a minute.
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 20);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 8);
}

void tcp_probe_often(int socket) {
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
}

static status resolve(const struct address *address, struct addrinfo **found, struct error *error) {
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(address->host, port, &hints, found);
    if (!failure) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "cannot resolve '%s': %s", address->host, gai_strerror(failure));
}

static struct address address_of(int socket, bool of_peer) {
    struct sockaddr_storage storage = {0};
    socklen_t size = sizeof storage;
    struct sockaddr *raw = (struct sockaddr *)&storage;
    struct address address = {0};
    if ((of_peer ? getpeername(socket, raw, &size) : getsockname(socket, raw, &size)) == 0) {
        address_from_socket(raw, &address);
    }
    return address;
}

struct address tcp_peer(int socket) {
    return address_of(socket, true);
}

// Returns 0 or an errno.
static int listen_on(const struct addrinfo *info, struct address *address, struct listeners *listeners) {
    int socket = unpaced(cloexec_socket(info->ai_family));
    if (socket < 0) return errno;
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (info->ai_family == AF_INET6) {
        set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        ((struct sockaddr_in6 *)info->ai_addr)->sin6_port = htons(address->port);
    } else {
        ((struct sockaddr_in *)info->ai_addr)->sin_port = htons(address->port);
    }
    if (bind(socket, info->ai_addr, info->ai_addrlen) || listen(socket, SOMAXCONN)) {
        int failure = errno;
        descriptor_close(&socket);
        return failure;
    }
    address->port = address_of(socket, false).port;
    listeners->sockets[listeners->count++] = socket;
    return 0;
}

static bool repeats_earlier(const struct addrinfo *first, const struct addrinfo *info) {
    for (; first != info; first = first->ai_next) {
        struct address a = {0};
        struct address b = {0};
        address_from_socket(first->ai_addr, &a);
        address_from_socket(info->ai_addr, &b);
        if (strcmp(a.host, b.host) == 0) return true;
    }
    return false;
}

status tcp_listen(struct address *address, struct listeners *listeners, struct error *error) {
    struct addrinfo *found = NULL;
    TRY(resolve(address, &found, error));
    listeners->count = 0;
    int failure = 0;
    for (const struct addrinfo *info = found; info && listeners->count < MAX_LISTENERS;
         info = info->ai_next) {
        if (repeats_earlier(found, info)) continue;
        // A name may include an address family that this machine has switched off.
        failure = listen_on(info, address, listeners);
        if (failure == EADDRINUSE) break;
    }
    freeaddrinfo(found);
    if (listeners->count && failure != EADDRINUSE) return STATUS_OK;
    while (listeners->count) descriptor_close(&listeners->sockets[--listeners->count]);
    return FAIL(error, STATUS_SYSTEM, "cannot listen on %s: %s", address_format(address).text,
                strerror(failure));
}

static void announce(struct whereabouts *whereabouts, const struct address *address) {
    // The client adds the address by which it came.
    if (whereabouts->address_count + 1 == MAX_ANNOUNCED_ADDRESSES) return;
    whereabouts->addresses[whereabouts->address_count++] = *address;
}

static void announce_interfaces(struct whereabouts *whereabouts, uint16_t port, bool with_ipv6) {
    struct ifaddrs *interfaces = NULL;
    if (getifaddrs(&interfaces)) return;
    for (const struct ifaddrs *at = interfaces; at; at = at->ifa_next) {
        struct address address;
        if (!at->ifa_addr || !(at->ifa_flags & IFF_RUNNING) || at->ifa_flags & IFF_LOOPBACK) continue;
        if (!address_from_socket(at->ifa_addr, &address)) continue;
        // A link-local address's zone means nothing on another machine.
        if (at->ifa_addr->sa_family == AF_INET6 && (!with_ipv6 || strchr(address.host, '%'))) continue;
        address.port = port;
        announce(whereabouts, &address);
    }
    freeifaddrs(interfaces);
}

void tcp_announce(const struct listeners *listeners, struct whereabouts *whereabouts) {
    whereabouts->address_count = 0;
    for (size_t i = 0; i < listeners->count; i++) {
        struct address own = address_of(listeners->sockets[i], false);
        bool any_ipv6 = strcmp(own.host, "::") == 0;
        if (any_ipv6 || strcmp(own.host, "0.0.0.0") == 0) {
            announce_interfaces(whereabouts, own.port, any_ipv6);
        } else {
            announce(whereabouts, &own);
        }
    }
}

static void note_failure(struct tcp_race *race, int failure) {
    error_format(&race->last_failure, "cannot connect (%s)", strerror(failure));
    race->refused = failure == ECONNREFUSED;
}

void tcp_race_start(struct tcp_race *race, const struct address *addresses, size_t count) {
    race->count = 0;
    note_failure(race, EDESTADDRREQ);
    for (size_t i = 0; i < count; i++) {
        struct addrinfo *found = NULL;
        if (resolve(&addresses[i], &found, &race->last_failure) != STATUS_OK) continue;
        for (const struct addrinfo *info = found; info && race->count < MAX_ATTEMPTS; info = info->ai_next) {
            int socket = unpaced(cloexec_socket(info->ai_family));
            if (socket >= 0 &&
                (connect(socket, info->ai_addr, info->ai_addrlen) == 0 || errno == EINPROGRESS)) {
                race->attempts[race->count++] = (struct pollfd){.fd = socket, .events = POLLOUT};
            } else {
                note_failure(race, errno);
                descriptor_close(&socket);
            }
        }
        freeaddrinfo(found);
    }
}

status tcp_race_next(struct tcp_race *race, int64_t deadline_ns, int *socket, struct error *error) {
    while (race->count) {
        int ready = poll(race->attempts, race->count, clock_timeout_ms(deadline_ns));
        if (ready < 0 && errno == EINTR) continue;
        if (ready <= 0) {
            note_failure(race, ready ? errno : ETIMEDOUT);
            break;
        }
        size_t first = 0;
        while (!race->attempts[first].revents) first++;
        *socket = race->attempts[first].fd;
        race->attempts[first] = race->attempts[--race->count];
        int failure = 0;
        socklen_t size = sizeof failure;
        getsockopt(*socket, SOL_SOCKET, SO_ERROR, &failure, &size);
        if (!failure) {
            tcp_configure(*socket);
            return STATUS_OK;
        }
        note_failure(race, failure);
        descriptor_close(socket);
    }
    *error = race->last_failure;
    return STATUS_SYSTEM;
}

void tcp_race_end(struct tcp_race *race) {
    while (race->count) descriptor_close(&race->attempts[--race->count].fd);
}
