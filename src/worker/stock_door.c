#include "worker/stock_door.h"

#include "base/descriptor.h"
#include "base/thread.h"
#include "link/socket.h"
#include "wire/stock.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

// Until it has a buffer, a stock client connects anew for each of its hundreds of questions. So a session
// that was only asked questions waits this long for that host to come back,
#define LINGER_NS (2 * SECOND_NS)
// and a connection this long for such a session to notice that the last one closed.
#define PATIENCE_NS (50 * MILLISECOND_NS)

// A session is sent each connection over its line, and answers with a byte if it can take another.
struct seat {
    enum { SEAT_UNUSED, SEAT_OCCUPIED, SEAT_VACANT } state;
    int line;
    struct address client;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct seat seats[MAX_STOCK_SESSIONS];

status stock_door_check(struct error *error) {
    if (STOCK_VERSION_IS_KNOWN) return STATUS_OK;
    return FAIL(
        error, STATUS_UNSUPPORTED,
        "--stock-clients knows ggml-rpc 4.0 to 5.1, and this build's ggml speaks " STOCK_VERSION_FORMAT,
        STOCK_VERSION);
}

void stock_door_print(void) {
    printf("  stock clients: ggml-rpc " STOCK_VERSION_FORMAT ", for anyone who can reach this port\n",
           STOCK_VERSION);
}

static bool peek(int socket, int64_t deadline_ns, uint8_t *byte) {
    return descriptor_wait(socket, POLLIN, deadline_ns) && recv(socket, byte, 1, MSG_PEEK) == 1;
}

bool stock_door_hears_knock(const struct visitor *visitor) {
    uint8_t first = 0;
    return peek(visitor->socket, visitor->arrived_ns + HANDSHAKE_TIMEOUT_NS, &first) &&
           first < STOCK_COMMAND_COUNT;
}

static status other_version(const char *theirs, struct error *error) {
    return FAIL(
        error, STATUS_UNSUPPORTED,
        "it is a stock llama.cpp client that speaks %s, and this worker speaks ggml-rpc " STOCK_VERSION_FORMAT
        "; build both on the same ggml, or start it with `caravan run`",
        theirs, STOCK_VERSION);
}

static status greet(struct link *link, bool admitted, int64_t deadline_ns, struct error *error) {
    uint8_t request[STOCK_HEADER_BYTES + STOCK_HELLO_BYTES];
    if (link_read_all(link, request, STOCK_HEADER_BYTES, deadline_ns, error) != STATUS_OK)
        return STATUS_CLOSED;
    uint64_t size = load_fixed(request + 1, STOCK_SIZE_BYTES);
    if (size > KIB) return STATUS_CLOSED; // no client opens like this
    if (!admitted) {
        return FAIL(error, STATUS_DENIED,
                    "it is a stock llama.cpp client; start it with `caravan run`, or start this worker with "
                    "--stock-clients, which lets in anyone who can reach this port");
    }
    if (request[0] != STOCK_HELLO) return other_version("the ggml-rpc that had no version", error);
    if (size && size != STOCK_HELLO_BYTES) return other_version("a ggml-rpc later than 5", error);
    struct writer reply = {0};
    stock_hello_reply(!size, &reply);
    bool answered =
        link_read_all(link, request + STOCK_HEADER_BYTES, size, deadline_ns, error) == STATUS_OK &&
        link_write_all(link, reply.data, reply.size, deadline_ns, error) == STATUS_OK;
    writer_free(&reply);
    if (!size) return other_version("ggml-rpc 3 or older", error);
    return answered ? STATUS_OK : STATUS_CLOSED;
}

static void *attend(void *argument) {
    struct seat *seat = argument;
    for (bool in_use = true; in_use;) {
        uint8_t byte = 0;
        bool vacated =
            descriptor_wait(seat->line, POLLIN, NEVER_NS) && descriptor_receive(seat->line, &byte, 1, NULL);
        pthread_mutex_lock(&lock);
        seat->state = SEAT_VACANT;
        pthread_cond_broadcast(&changed);
        int64_t deadline_ns = vacated ? clock_now_ns() + LINGER_NS : 0;
        while (seat->state == SEAT_VACANT && clock_now_ns() < deadline_ns)
            condition_wait_until(&changed, &lock, deadline_ns);
        in_use = seat->state == SEAT_OCCUPIED;
        if (!in_use) {
            descriptor_close(&seat->line);
            seat->state = SEAT_UNUSED;
        }
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static struct seat *await_vacancy(const struct address *caller) {
    for (int64_t deadline_ns = clock_now_ns() + PATIENCE_NS;;
         condition_wait_until(&changed, &lock, deadline_ns)) {
        bool host_is_seated = false;
        for (struct seat *seat = seats; seat < seats + MAX_STOCK_SESSIONS; seat++) {
            if (seat->state == SEAT_UNUSED || strcmp(seat->client.host, caller->host) != 0) continue;
            if (seat->state == SEAT_VACANT) return seat;
            host_is_seated = true;
        }
        if (!host_is_seated || clock_now_ns() >= deadline_ns) return NULL;
    }
}

static status add_seat(struct roster *roster, const struct address *caller, struct seat **added,
                       struct error *error) {
    struct seat *seat = seats;
    while (seat < seats + MAX_STOCK_SESSIONS && seat->state != SEAT_UNUSED) seat++;
    if (seat == seats + MAX_STOCK_SESSIONS) {
        return FAIL(error, STATUS_TOO_LARGE,
                    "this worker already serves %d stock clients, which is its limit", MAX_STOCK_SESSIONS);
    }
    int line[2];
    TRY(descriptor_pair(line, error));
    status result = roster_start_stock_session(roster, caller, line[1], error);
    descriptor_close(&line[1]);
    if (result != STATUS_OK) {
        descriptor_close(&line[0]);
        return result;
    }
    *seat = (struct seat){.line = line[0], .client = *caller};
    descriptor_set_nonblocking(seat->line); // a frozen session must not hold up the others
    thread_start(attend, seat);
    *added = seat;
    return STATUS_OK;
}

status stock_door_serve(struct roster *roster, struct visitor *visitor, const struct address *caller,
                        struct error *error) {
    int64_t deadline_ns = visitor->arrived_ns + HANDSHAKE_TIMEOUT_NS;
    struct link *link = NULL;
    TRY(socket_link_open(visitor->socket, &link, error));
    status result = greet(link, roster->options->stock_clients, deadline_ns, error);
    link_close(link);
    TRY(result);
    // A client never names its version: it reads ours, and hangs up if that does not suit it.
    uint8_t next = 0;
    if (!peek(visitor->socket, deadline_ns, &next))
        return other_version("another version (it left on hearing ours)", error);
    lobby_leave(visitor);
    pthread_mutex_lock(&lock);
    struct seat *seat = await_vacancy(caller);
    if (!seat) result = add_seat(roster, caller, &seat, error);
    if (result == STATUS_OK) {
        seat->state = SEAT_OCCUPIED;
        descriptor_send(seat->line, &next, 1, visitor->socket);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return result;
}
