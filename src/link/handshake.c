#include "link/handshake.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/parse.h"
#include "link/local.h"
#include "link/rdma/upgrade.h"
#include "link/shm.h"
#include "link/socket.h"
#include "link/tcp.h"
#include "link/tls.h"

#define CONNECT_TIMEOUT_NS (5 * SECOND_NS)

status transport_from_environment(enum transport *transport, struct error *error) {
    static const char *const names[TRANSPORT_COUNT] = {"auto", "tcp", "shm", "rdma"};
    size_t choice = 0;
    TRY(parse_environment_choice("CARAVAN_TRANSPORT", names, TRANSPORT_COUNT, &choice, error));
    *transport = (enum transport)choice;
    return STATUS_OK;
}

status trust_from_environment(bool *trusted, struct error *error) {
    static const char *const names[] = {"0", "1"};
    size_t choice = 0;
    TRY(parse_environment_choice(TRUST_VARIABLE, names, COUNT_OF(names), &choice, error));
    *trusted = choice;
    return STATUS_OK;
}

// On a local socket TLS only proves the key. The accepting end, which finishes last, then offers the memory,
// so TLS has read nothing past its own handshake.
static status secure(int socket, enum tls_role role, const struct key *key, int64_t deadline_ns,
                     struct link **link, struct error *error) {
    struct link *plain = NULL;
    TRY(socket_link_open(socket, &plain, error));
    TRY(tls_link_open(plain, role, key, deadline_ns, link, error));
    if (!socket_is_local(socket)) return STATUS_OK;
    link_close(*link);
    *link = NULL;
    return role == TLS_ACCEPT ? shm_link_offer(socket, link, error)
                              : shm_link_take(socket, deadline_ns, link, error);
}

static status exchange_openings(struct link *plain, const struct dial *dial, struct error *error) {
    uint8_t bytes[PREAMBLE_BYTES];
    preamble_encode(&dial->preamble, bytes);
    TRY(link_write_all(plain, bytes, sizeof bytes, dial->deadline_ns, error));
    status result = link_read_all(plain, bytes, VERDICT_BYTES, dial->deadline_ns, error);
    if (result != STATUS_OK) return FAIL(error, result, "%s; is it a Caravan worker?", error->text);
    return verdict_decode(bytes, error);
}

static status introduce(int socket, const struct dial *dial, struct link **link, struct error *error) {
    struct link *plain = NULL;
    status result = socket_link_open(socket, &plain, error);
    if (result == STATUS_OK) result = exchange_openings(plain, dial, error);
    link_close(plain);
    if (result == STATUS_OK) {
        result = secure(socket, TLS_CONNECT, dial->key, dial->deadline_ns, link, error);
        if (result == STATUS_DENIED) {
            LOG_DEBUG("%s", error->text);
            error_format(
                error, "refused our key; run `caravan key show` here, and `caravan key set` on that machine");
        }
    }
    return result;
}

static status dial_local(const struct dial *dial, struct link **link, struct error *error) {
    if (!*dial->whereabouts->local_name) return FAIL(error, STATUS_UNSUPPORTED, "it is set to use TCP only");
    int socket = -1;
    TRY(local_connect(dial->whereabouts->local_name, &socket, error));
    status result = introduce(socket, dial, link, error);
    descriptor_close(&socket);
    return result;
}

static status dial_tcp(struct dial *dial, struct link **link, struct error *error) {
    struct tcp_race race;
    tcp_race_start(&race, dial->whereabouts->addresses, dial->whereabouts->address_count);
    int64_t connect_deadline_ns =
        MIN(dial->deadline_ns, clock_now_ns() + (dial->connect_ns ? dial->connect_ns : CONNECT_TIMEOUT_NS));
    status result = STATUS_SYSTEM;
    struct error connect_error;
    bool connected = false;
    int socket = -1;
    // An address can lead elsewhere: every machine has its own 127.0.0.1, and many their own 172.17.0.1.
    while (result != STATUS_OK &&
           tcp_race_next(&race, connect_deadline_ns, &socket, &connect_error) == STATUS_OK) {
        connected = true;
        dial->reached = tcp_peer(socket);
        tcp_probe_often(socket);
        result = introduce(socket, dial, link, error);
        if (result != STATUS_OK) descriptor_close(&socket);
    }
    tcp_race_end(&race);
    if (!connected) *error = connect_error;
    dial->refused = connected ? result == STATUS_DENIED || result == STATUS_UNSUPPORTED : race.refused;
    if (result != STATUS_OK) return result;
    struct upgrade upgrade = {socket,          TLS_CONNECT,       dial->preamble.purpose, dial->key,
                              dial->transport, dial->deadline_ns, {{""}, false}};
    result = upgrade_link(&upgrade, link, error);
    dial->deadline_ns = upgrade.deadline_ns;
    if (dial->preamble.purpose != PURPOSE_CONTROL) tcp_configure(socket);
    dial->not_rdma = upgrade.not_rdma;
    descriptor_close(&socket);
    return result;
}

status handshake_dial(struct dial *dial, struct link **link, struct error *error) {
    if (transport_allows_shm(dial->transport)) {
        status result = dial_local(dial, link, error);
        if (result == STATUS_OK) return STATUS_OK;
        if (dial->transport == TRANSPORT_SHM) {
            return FAIL(error, result, "CARAVAN_TRANSPORT asks for shared memory, but %s", error->text);
        }
        LOG_DEBUG("using TCP, not shared memory: %s", error->text);
    }
    return dial_tcp(dial, link, error);
}

status handshake_read_preamble(int socket, int64_t deadline_ns, struct preamble *preamble,
                               struct error *error) {
    struct link *plain = NULL;
    TRY(socket_link_open(socket, &plain, error));
    uint8_t bytes[PREAMBLE_BYTES];
    status result = link_read_all(plain, bytes, sizeof bytes, deadline_ns, error);
    link_close(plain);
    TRY(result);
    result = preamble_decode(bytes, preamble, error);
    if (result == STATUS_UNSUPPORTED) handshake_send_verdict(socket, VERDICT_WRONG_VERSION);
    return result;
}

// A new connection always has room for these few bytes; if it has gone, the next step finds out.
void handshake_send_verdict(int socket, enum verdict verdict) {
    uint8_t bytes[VERDICT_BYTES];
    verdict_encode(verdict, bytes);
    descriptor_send(socket, bytes, sizeof bytes, -1);
}

status handshake_accept(int socket, enum purpose purpose, const struct key *key, int64_t deadline_ns,
                        struct link **link, struct error *error) {
    TRY(secure(socket, TLS_ACCEPT, key, deadline_ns, link, error));
    struct upgrade upgrade = {socket, TLS_ACCEPT, purpose, key, TRANSPORT_AUTO, deadline_ns, {{""}, false}};
    return upgrade_link(&upgrade, link, error);
}
