#include "cluster/diagnosis.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "link/socket.h"
#include "link/tcp.h"
#include "wire/stock.h"

#include <errno.h>
#include <string.h>

#define HELLO_TIMEOUT_NS SECOND_NS

static status greet(struct link *link, size_t body_bytes, int64_t deadline_ns, uint8_t version[3],
                    struct error *error) {
    uint8_t bytes[STOCK_HEADER_BYTES + STOCK_HELLO_BYTES] = {STOCK_HELLO, (uint8_t)body_bytes};
    TRY(link_write_all(link, bytes, STOCK_HEADER_BYTES + body_bytes, deadline_ns, error));
    TRY(link_read_all(link, bytes, STOCK_SIZE_BYTES, deadline_ns, error));
    if (load_fixed(bytes, STOCK_SIZE_BYTES) != (body_bytes ? 4 + body_bytes : 3)) return STATUS_INVALID;
    return link_read_all(link, version, 3, deadline_ns, error);
}

static bool answers_hello(const struct address *address, size_t body_bytes, uint8_t version[3]) {
    int64_t deadline_ns = clock_now_ns() + HELLO_TIMEOUT_NS;
    struct tcp_race race;
    tcp_race_start(&race, address, 1);
    int socket = -1;
    struct link *link = NULL;
    struct error error;
    bool answers = tcp_race_next(&race, deadline_ns, &socket, &error) == STATUS_OK &&
                   socket_link_open(socket, &link, &error) == STATUS_OK &&
                   greet(link, body_bytes, deadline_ns, version, &error) == STATUS_OK;
    link_close(link);
    descriptor_close(&socket);
    tcp_race_end(&race);
    return answers;
}

static bool failed_with(const struct contact *contact, int number) {
    return strstr(contact->failure.text, strerror(number)) != NULL;
}

static void diagnose_connecting(const struct contact *contact, struct error *cause, struct error *fix) {
    unsigned port = contact->address.port;
    bool lost = failed_with(contact, ETIMEDOUT);
    if (failed_with(contact, ECONNREFUSED)) {
        error_format(cause,
                     "the machine refuses connections to port %u: no worker runs there, or it listens on "
                     "127.0.0.1 only, as it does by default, or a firewall rejects the port",
                     port);
        error_format(fix,
                     "start `caravan worker -H 0.0.0.0 -p %u` there; `caravan doctor` there shows where a "
                     "running one listens",
                     port);
    } else if (failed_with(contact, ENETUNREACH)) {
        error_format(cause, "this machine has no route to that address");
        error_format(fix, "check the address, and that both machines are on one network (`ip route`)");
    } else if (lost || failed_with(contact, EHOSTUNREACH)) {
        const char *otherwise = lost ? ", or the machine is off" : ", or no machine has that address";
        error_format(cause, "%s: a firewall %s TCP port %u%s",
                     contact->origin == ORIGIN_MDNS ? "it announces itself, but takes no connection"
                                                    : "no connection is made",
                     lost ? "drops" : "rejects", port, contact->origin == ORIGIN_MDNS ? "" : otherwise);
        error_format(fix,
                     "%sopen the port there, as with `ufw allow %u/tcp` or `firewall-cmd --add-port=%u/tcp`",
                     contact->origin == ORIGIN_MDNS ? "" : "if `ping` reaches it, ", port, port);
    } else if (strstr(contact->failure.text, "cannot resolve")) {
        error_format(fix, "correct the name, or use the address that the worker printed when it started");
    } else {
        error_format(fix, "check the address, and this machine's firewall and network settings");
    }
}

static void diagnose_greeting(const struct contact *contact, struct error *cause, struct error *fix) {
    const char *host = contact->address.host;
    uint8_t version[3];
    if (contact->result == STATUS_DENIED) {
        error_format(cause, "it holds another key");
        if (address_is_own(&contact->reached)) {
            error_format(fix,
                         "pipe `caravan key show` into `caravan key set` run as the worker's user, with its "
                         "CARAVAN_HOME; it needs no restart");
        } else {
            error_format(
                fix, "`caravan key show | ssh %s caravan key set`, as the worker's user; it needs no restart",
                host);
        }
    } else if (contact->result == STATUS_UNSUPPORTED) {
        error_format(
            fix, "install the same release on both machines (`caravan --version`), and restart the worker");
    } else if (contact->result == STATUS_TIMEOUT) {
        error_format(cause,
                     "something takes the connection and does not answer: a frozen or overloaded worker, "
                     "llama.cpp's rpc-server busy with a client, or another program");
        error_format(fix,
                     "see what holds the port there (`ss -ltnp 'sport = :%u'`), and restart or replace it",
                     contact->address.port);
    } else if (contact->result == STATUS_CLOSED &&
               // Before version 4 the request was empty.
               (answers_hello(&contact->reached, STOCK_HELLO_BYTES, version) ||
                answers_hello(&contact->reached, 0, version))) {
        error_format(cause,
                     "that is llama.cpp's own rpc-server (its protocol %u.%u.%u), not a Caravan worker",
                     version[0], version[1], version[2]);
        error_format(fix, "stop it, and run `caravan worker` there with the same options");
    } else {
        error_format(
            cause,
            contact->result == STATUS_CLOSED
                ? "it hangs up unasked: another program has the port, or the worker cannot read its key"
                : "another program has the port: it does not speak Caravan");
        error_format(
            fix,
            "check the port, see what holds it there (`ss -ltnp 'sport = :%u'`), and read the worker's log",
            contact->address.port);
    }
}

void diagnose(const struct contact *contact, struct diagnosis *diagnosis) {
    diagnosis->cause = contact->failure;
    (*contact->reached.host ? diagnose_greeting : diagnose_connecting)(contact, &diagnosis->cause,
                                                                       &diagnosis->fix);
}
