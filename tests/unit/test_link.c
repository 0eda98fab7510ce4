// One suite for every transport, through the real handshake and a hub on each end. With the argument
// "rdma" it runs over that alone, for which tests/softroce/ provides devices.
#include "base/clock.h"
#include "base/descriptor.h"
#include "check.h"
#include "link/handshake.h"
#include "link/hub.h"
#include "link/key.h"
#include "link/local.h"
#include "link/rdma/lanes.h"
#include "link/rdma/verbs.h"
#include "link/tcp.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

struct end {
    struct hub *hub;
    struct channel *channel;
    struct link *link;
    int listener;
    struct key key;
    status accepted;
    uint64_t expected_seed;
    int received;
    status broken;
};

static struct error error;
static struct end ends[2];
#ifdef __SANITIZE_THREAD__
static int message_count = 30; // it checks every byte of every payload
#else
static int message_count = 400;
#endif
static enum purpose purpose = PURPOSE_PEER;

static size_t next_payload(uint64_t *seed, uint8_t *payload) {
    size_t size = (size_t)random_between(seed, 0, (int64_t)1 << random_between(seed, 0, 20));
    uint64_t start = random_next(seed);
    for (size_t i = 0; i < size; i++) payload[i] = (uint8_t)(start + i + (i >> 8));
    return size;
}

static status received(struct channel *channel, struct packet *packet, struct error *unused) {
    (void)unused;
    struct end *end = channel->owner;
    uint8_t *expected = alloc_zeroed(MIB, 1);
    size_t size = next_payload(&end->expected_seed, expected);
    CHECK(packet->message.payload_size == size && memcmp(packet->message.payload, expected, size) == 0);
    end->received++;
    free(expected);
    free(packet);
    return STATUS_OK;
}

static void broken(struct channel *channel, status cause, const struct error *unused) {
    (void)unused;
    ((struct end *)channel->owner)->broken = cause;
}

static void *accept_one(void *argument) {
    struct end *end = argument;
    struct error failure;
    struct preamble preamble;
    int64_t deadline_ns = clock_now_ns() + 30 * SECOND_NS;
    CHECK(descriptor_wait(end->listener, POLLIN, deadline_ns));
    int socket = accept(end->listener, NULL, NULL);
    CHECK(handshake_read_preamble(socket, deadline_ns, &preamble, &failure) == STATUS_OK &&
          preamble.attempt == 9);
    handshake_send_verdict(socket, VERDICT_PROCEED);
    end->accepted = handshake_accept(socket, preamble.purpose, &end->key, deadline_ns, &end->link, &failure);
    close(socket);
    return NULL;
}

static status connect_ends(const struct whereabouts *whereabouts, enum transport transport) {
    pthread_t thread;
    pthread_create(&thread, NULL, accept_one, &ends[1]);
    struct dial dial = {.whereabouts = whereabouts,
                        .preamble = {.purpose = purpose, .attempt = 9},
                        .key = &ends[0].key,
                        .transport = transport,
                        .deadline_ns = clock_now_ns() + 30 * SECOND_NS};
    status result = handshake_dial(&dial, &ends[0].link, &error);
    pthread_join(thread, NULL);
    return result;
}

// Neither end waits until both have queued everything, so the background threads must carry it.
static void test_full_duplex(void) {
    static const struct channel_handlers handlers = {received, broken};
    static uint8_t payload[MIB];
    for (struct end *end = ends; end < ends + 2; end++) {
        hub_lock(end->hub);
        end->expected_seed = end == ends;
        end->received = 0;
        end->broken = STATUS_OK;
        end->channel = hub_attach(end->hub, end->link, &handlers, end, "the other end");
        uint64_t seed = end != ends;
        for (int i = 0; i < message_count; i++) {
            channel_send(end->channel, &(struct message){.type = MESSAGE_REPLY,
                                                         .payload = payload,
                                                         .payload_size = next_payload(&seed, payload)});
        }
        hub_flush_within(end->hub, MILLISECOND_NS);
        hub_unlock(end->hub);
    }
    for (struct end *end = ends; end < ends + 2; end++) {
        hub_lock(end->hub);
        while (end->received < message_count && !end->broken) hub_wait(end->hub, 0, NEVER_NS);
        CHECK(!end->broken);
        hub_unlock(end->hub);
    }
}

static void test_ending(bool by_oversized_frame) {
    hub_lock(ends[0].hub);
    if (by_oversized_frame)
        write_fixed(spool_tail(&ends[0].channel->outgoing), MAX_MESSAGE_BYTES + 1, FRAME_HEADER_BYTES);
    hub_detach(ends[0].hub, ends[0].channel);
    hub_unlock(ends[0].hub);
    hub_lock(ends[1].hub);
    while (!ends[1].broken) hub_wait(ends[1].hub, 0, NEVER_NS);
    CHECK(ends[1].broken == (by_oversized_frame ? STATUS_TOO_LARGE : STATUS_CLOSED));
    hub_unlock(ends[1].hub);
}

static __typeof__(verbs.reg_mr_iova) register_window;

static struct ibv_mr *register_read_only(struct ibv_pd *domain, void *bytes, size_t size, uint64_t iova,
                                         int access) {
    CHECK(access == IBV_ACCESS_REMOTE_READ && iova != (uintptr_t)bytes);
    return register_window(domain, bytes, size, iova, access);
}

enum trespass { PAST_THE_END, BEFORE_THE_START, WITHDRAWN, FROM_THE_WORKER, TRESPASS_COUNT };

// A failed pull is permanent, so each trespass needs a link of its own.
static void test_window(enum trespass trespass) {
    static uint8_t source[5 * MIB], target[sizeof source];
    size_t size = trespass == PAST_THE_END ? sizeof source - 8 * KIB : 1000;
    uint8_t *exposed = source + (4 * KIB + 100 - (uintptr_t)source % (4 * KIB));
    random_fill(exposed, size);
    struct lanes *client = ends[0].link->lanes;
    struct lanes *worker = ends[1].link->lanes;
    struct window window;
    CHECK_OK(lanes_expose(client, exposed, size, &window, &error));
    CHECK_OK(lanes_pull(worker, window.handle, target, size, &error));
    CHECK(memcmp(target, exposed, size) == 0);
    if (trespass == PAST_THE_END) window.handle += (uint64_t)1 << 32;
    if (trespass == BEFORE_THE_START) window.handle -= (uint64_t)1 << 32;
    if (trespass == WITHDRAWN || trespass == FROM_THE_WORKER) lanes_withdraw(client, window);
    if (trespass == FROM_THE_WORKER) CHECK_OK(lanes_expose(worker, exposed, size, &window, &error));
    struct lanes *puller = trespass == FROM_THE_WORKER ? client : worker;
    CHECK_THAT(lanes_pull(puller, window.handle, target, size, &error) != STATUS_OK, "trespass %d", trespass);
}

static void test_windows(const struct whereabouts *whereabouts) {
    register_window = verbs.reg_mr_iova;
    verbs.reg_mr_iova = register_read_only;
    for (enum trespass trespass = 0; trespass < TRESPASS_COUNT; trespass++) {
        CHECK_OK(connect_ends(whereabouts, TRANSPORT_RDMA));
        test_window(trespass);
        link_close(ends[0].link);
        link_close(ends[1].link);
    }
    puts("windows checked");
}

static void run_suite(int listener, const struct whereabouts *whereabouts, enum transport transport,
                      const char *name) {
    ends[1].listener = listener;
    random_fill(ends[0].key.bytes, KEY_BYTES);
    CHECK(connect_ends(whereabouts, transport) == STATUS_DENIED && ends[1].accepted == STATUS_DENIED);
    ends[1].key = ends[0].key;
    bool has_lanes = false;
    for (int round = 0; round < 2; round++) {
        CHECK_OK(connect_ends(whereabouts, transport));
        CHECK(ends[1].accepted == STATUS_OK && strcmp(ends[0].link->name, name) == 0);
        has_lanes = ends[0].link->lanes != NULL;
        test_full_duplex();
        test_ending(round);
    }
    if (has_lanes) test_windows(whereabouts);
    close(listener);
}

static void test_addresses(void) {
    struct address addresses[MAX_DEVICES];
    size_t count = 0;
    CHECK_OK(address_parse_list(" a.example:1 , [::1]:2,fe80::1%eth0,b,\r\n", addresses, &count, &error));
    CHECK(count == 4 && strcmp(address_format(&addresses[1]).text, "[::1]:2") == 0);
    CHECK(strcmp(addresses[2].host, "fe80::1%eth0") == 0 && addresses[3].port == DEFAULT_PORT);
    static const char *const bad[] = {"a:0",    "a:70000", "a:",  ":1",  "[::1",
                                      "[::1]2", "a:1x",    "a b", "a\"", "b,B:50052"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        CHECK_THAT(address_parse_list(bad[i], addresses, &count, &error) == STATUS_INVALID, "accepted %s",
                   bad[i]);
    }
}

static void run_suite_on(const char *host, enum transport transport, const char *name) {
    struct whereabouts whereabouts = {.address_count = 1};
    snprintf(whereabouts.addresses[0].host, HOST_BYTES, "%s", host);
    struct listeners listeners;
    CHECK_OK(tcp_listen(&whereabouts.addresses[0], &listeners, &error));
    run_suite(listeners.sockets[0], &whereabouts, transport, name);
}

static void run_suite_locally(void) {
    struct whereabouts whereabouts = {0};
    snprintf(whereabouts.local_name, sizeof whereabouts.local_name, "test-%d", (int)getpid());
    int listener = -1;
    CHECK_OK(local_listen(whereabouts.local_name, &listener, &error));
    run_suite(listener, &whereabouts, TRANSPORT_SHM, "shared memory");
}

// This follows OpenSSL's clean-up. A hub's thread that ended now would show as a leak.
static void linger(void) {
    usleep(50000);
}

int main(int count, char **arguments) {
    atexit(linger);
    CHECK_OK(hub_create(&ends[0].hub, &error));
    CHECK_OK(hub_create(&ends[1].hub, &error));
    if (count == 2 && strcmp(arguments[1], "rdma") == 0) {
        message_count = 150; // still several times round the ring
        purpose = PURPOSE_CLIENT;
        run_suite_on("127.0.0.1", TRANSPORT_RDMA, "rdma");
    } else {
        setenv("GGML_RPC_NO_RDMA", "1", 1);
        test_addresses();
        run_suite_on("127.0.0.1", TRANSPORT_AUTO, "tcp");
        run_suite_on("::1", TRANSPORT_AUTO, "tcp");
        run_suite_locally();
    }
    hub_halt(ends[0].hub);
    hub_halt(ends[1].hub);
    return 0;
}
