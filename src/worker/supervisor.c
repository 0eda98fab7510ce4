// The worker's first process. It listens, holds the cluster key and the memory budget, and starts sessions.
// It never opens a GPU and never reads a graph.
#include "worker/supervisor.h"

#include "base/cloexec.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "cpu/engine.h"
#include "link/key.h"
#include "link/local.h"
#include "link/pulse.h"
#include "link/rdma/teardown.h"
#include "link/socket.h"
#include "worker/announcement.h"
#include "worker/inquiry.h"
#include "worker/metrics.h"
#include "worker/probe.h"
#include "worker/sandbox/sandbox.h"
#include "worker/stock_door.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void serve(struct visitor *visitor);

struct supervisor supervisor = {.lobby = LOBBY_INITIALIZER(serve)};

// At most one line a second, so that a stranger cannot fill the log.
static void complain(const struct address *caller, const char *text) {
    static _Atomic int64_t next_complaint_ns;
    int64_t now_ns = clock_now_ns();
    if (now_ns < next_complaint_ns) return;
    next_complaint_ns = now_ns + SECOND_NS;
    log_line("refused %s: %s", *caller->host ? address_format(caller).text : "a connection", text);
}

static status send_payload(struct link *link, enum message_type type, struct writer *payload,
                           int64_t deadline_ns, struct error *error) {
    struct message message = {.type = type, .payload = payload->data, .payload_size = payload->size};
    return link_send(link, &message, deadline_ns, error);
}

static status converse(struct link *link, const struct address *client, struct writer *scratch,
                       struct error *error) {
    int64_t deadline_ns = clock_now_ns() + HANDSHAKE_TIMEOUT_NS;
    struct description description = supervisor.description;
    tcp_announce(&supervisor.listeners, &description.whereabouts);
    description_encode(&description, scratch);
    TRY(send_payload(link, MESSAGE_DESCRIPTION, scratch, deadline_ns, error));
    struct message message;
    TRY(link_receive(link, MESSAGE_ANY, &message, scratch, deadline_ns, error));
    if (message.type != MESSAGE_OPEN) return inquiry_serve(link, &message, scratch, error);
    struct ticket ticket = {.whereabouts = description.whereabouts};
    struct error refusal;
    if (roster_start_session(&supervisor.roster, client, &ticket, &refusal) != STATUS_OK) {
        complain(client, refusal.text);
        message = message_with_text(MESSAGE_FAILURE, refusal.text);
        return link_send(link, &message, deadline_ns, error);
    }
    scratch->size = 0;
    ticket_encode(&ticket, scratch);
    return send_payload(link, MESSAGE_TICKET, scratch, deadline_ns, error);
}

static status serve_check(struct link *link, struct writer *scratch, struct error *error) {
    struct message message;
    TRY(link_receive(link, MESSAGE_INQUIRY, &message, scratch, clock_now_ns() + HANDSHAKE_TIMEOUT_NS, error));
    return inquiry_serve(link, &message, scratch, error);
}

// The connections that prove the cluster key itself.
static void serve_key_holder(struct visitor *visitor) {
    const struct address *client = &visitor->caller;
    enum purpose purpose = visitor->preamble.purpose;
    struct error error;
    struct key key;
    // Read anew each time, so that `caravan key set` needs no restart.
    if (key_load(&key, &error) != STATUS_OK) {
        complain(client, error.text);
        return;
    }
    handshake_send_verdict(visitor->socket, VERDICT_PROCEED);
    struct link *link = NULL;
    status result = handshake_accept(visitor->socket, purpose, &key,
                                     visitor->arrived_ns + HANDSHAKE_TIMEOUT_NS, &link, &error);
    if (result == STATUS_DENIED) {
        supervisor.keys_refused++;
        complain(client, "it does not hold this worker's key");
    }
    if (result != STATUS_OK) return;
    lobby_leave(visitor);
    struct writer scratch = {0};
    // A client that only wanted the description just leaves.
    result = purpose == PURPOSE_CHECK ? serve_check(link, &scratch, &error)
                                      : converse(link, client, &scratch, &error);
    if (result != STATUS_OK) LOG_DEBUG("control connection: %s", error.text);
    writer_free(&scratch);
    link_close(link);
}

static void serve(struct visitor *visitor) {
    bool local = socket_is_local(visitor->socket);
    if (local && !local_peer_is_same_user(visitor->socket)) return;
    if (!local) tcp_configure(visitor->socket);
    struct error error;
    if (!local && stock_door_hears_knock(visitor)) {
        visitor->has_spoken = true;
        status outcome = stock_door_serve(&supervisor.roster, visitor, &visitor->caller, &error);
        if (outcome != STATUS_OK && outcome != STATUS_CLOSED) complain(&visitor->caller, error.text);
        return;
    }
    status result = handshake_read_preamble(visitor->socket, visitor->arrived_ns + HANDSHAKE_TIMEOUT_NS,
                                            &visitor->preamble, &error);
    if (result == STATUS_UNSUPPORTED) complain(&visitor->caller, error.text);
    if (result != STATUS_OK) return;
    visitor->has_spoken = true;
    enum purpose purpose = visitor->preamble.purpose;
    if (purpose != PURPOSE_CONTROL && !local && supervisor.transport == TRANSPORT_SHM) {
        complain(&visitor->caller, "CARAVAN_TRANSPORT allows only shared memory");
    } else if (purpose == PURPOSE_CONTROL || purpose == PURPOSE_CHECK) {
        serve_key_holder(visitor);
    } else {
        roster_pass_connection(&supervisor.roster, &visitor->preamble, visitor->socket);
    }
}

// Callers of the metrics port have a lobby of their own, and so never displace a client.
static void accept_until_lifeline_ends(int local_listener, const struct listeners *metrics, int lifeline) {
    static struct lobby metrics_lobby = LOBBY_INITIALIZER(metrics_serve);
    struct pollfd watches[2 + 2 * MAX_LISTENERS] = {{.fd = lifeline, .events = POLLIN},
                                                    {.fd = local_listener, .events = POLLIN}};
    size_t first_metrics = 2 + supervisor.listeners.count;
    size_t count = first_metrics + metrics->count;
    for (size_t i = 2; i < count; i++) {
        int listener =
            i < first_metrics ? supervisor.listeners.sockets[i - 2] : metrics->sockets[i - first_metrics];
        watches[i] = (struct pollfd){.fd = listener, .events = POLLIN};
    }
    while (!watches[0].revents) {
        if (poll(watches, count, -1) < 0) continue;
        for (size_t i = 1; i < count; i++) {
            if (!watches[i].revents) continue;
            int socket = cloexec_accept(watches[i].fd);
            if (socket >= 0) {
                lobby_admit(i < first_metrics ? &supervisor.lobby : &metrics_lobby, socket, NULL);
            } else if (errno == EMFILE || errno == ENFILE) {
                usleep(10000); // the listener stays readable until a descriptor is free
            }
        }
    }
}

// A cap that was lowered takes effect here. A store that cannot be written can still be read.
static void print_storage(const struct storage *storage) {
    if (*storage->models) printf("  models: %s\n", storage->models);
    if (!storage->has_store) return;
    struct store store = {.options = &storage->store};
    struct store_usage usage;
    struct error error;
    if (store_trim(&store, false, &usage, &error) == STATUS_OK) {
        printf("  store: %s, %" PRIu64 " of %" PRIu64 " MiB used\n", storage->store.shelf.path,
               usage.used_bytes / MIB, usage.cap_bytes / MIB);
    } else {
        printf("  store: %s\n", error.text);
    }
    store_close(&store);
}

static void print_devices(const struct worker_options *options, bool trusted) {
    printf("caravan %s worker, ggml %s\n", CARAVAN_VERSION, supervisor.description.ggml_version);
    for (size_t i = 0; i < supervisor.description.device_count; i++) {
        const struct device_description *device = &supervisor.description.devices[i];
        struct budget_standing memory = budget_read(&supervisor.roster.budget, i);
        printf("  %s: %s, %" PRIu64 " MiB", device->name, device->description,
               MIN(memory.total_bytes, device->total_bytes) / MIB);
        if (!device->is_cpu && options->experts.vram_budget_bytes) {
            printf(", with a budget of %" PRIu64 " MiB; other experts stay in RAM (%" PRIu64 " MiB free)",
                   options->experts.vram_budget_bytes / MIB, memory.free_bytes / MIB);
        }
        if (device->is_cpu) {
            printf(" (%" PRIu64 " free), %d thread%s, %s kernels", memory.free_bytes / MIB,
                   options->thread_count, options->thread_count == 1 ? "" : "s",
                   options->use_engine ? engine_instruction_set() : "ggml's");
        }
        printf("\n");
    }
    print_storage(&options->storage);
    if (sandbox_shortfall()) printf("  sandbox: %s\n", sandbox_shortfall());
    if (options->stock_clients) stock_door_print();
    if (trusted) printf("  trusted fabric: RDMA is not encrypted if the other end agrees\n");
}

// Sessions see their sockets to us close, and end at once.
static void stop(int signal_number) {
    (void)signal_number;
    // NOLINTNEXTLINE(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): the main thread holds no link
    teardown_before_exit();
    _Exit(0);
}

// Sessions inherit the environment, and libraries read it as they load.
static void prepare_session_environment(const struct worker_options *options) {
    bool any_gpu = false;
    for (size_t i = 0; i < supervisor.description.device_count; i++) {
        any_gpu |= !supervisor.description.devices[i].is_cpu;
    }
    if (!any_gpu) backends_hide_gpus();
    // OpenMP threads that spin after one of ggml's ops would take the cores from the engine's threads.
    if (options->use_engine) setenv("OMP_WAIT_POLICY", "passive", 0);
}

status supervisor_run(const struct worker_options *options, struct error *error) {
    // When the lifeline ends, this returns while visitors' threads may be in OpenSSL.
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
    struct description *description = &supervisor.description;
    supervisor.options = options;
    supervisor.address = options->address;
    supervisor.started_ns = clock_now_ns();
    bool discoverable = false;
    struct key key;
    bool trusted = false;
    TRY(transport_from_environment(&supervisor.transport, error));
    TRY(trust_from_environment(&trusted, error));
    TRY(discovery_from_environment(&discoverable, error));
    TRY(deadline_from_environment(&(int64_t){0}, error)); // for the sessions
    TRY(key_load(&key, error));
    TRY(sandbox_prepare(options, error));
    signal(SIGCHLD, SIG_DFL);
    TRY(probe_run(options->devices, description, error));
    TRY(probe_check_budget(options, description, error));
    prepare_session_environment(options);
    random_fill(description->instance, sizeof description->instance);
    TRY(tcp_listen(&supervisor.address, &supervisor.listeners, error));
    struct address metrics_address = options->metrics;
    struct listeners metrics = {0};
    if (*metrics_address.host) TRY(tcp_listen(&metrics_address, &metrics, error));
    int local_listener = -1;
    if (transport_allows_shm(supervisor.transport)) {
        char *name = description->whereabouts.local_name;
        snprintf(name, sizeof description->whereabouts.local_name, "%016" PRIx64,
                 load_fixed(description->instance, 8));
        TRY(local_listen(name, &local_listener, error));
    }
    roster_init(&supervisor.roster, options, description);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    if (options->lifeline < 0) {
        print_devices(options, trusted);
        if (metrics.count) printf("  metrics: http://%s/metrics\n", address_format(&metrics_address).text);
        printf("listening on %s\n", address_format(&supervisor.address).text);
        announcement_start(discoverable && !options->keeps_quiet);
        fflush(stdout);
    } else {
        descriptor_send(options->lifeline, &supervisor.address.port, sizeof supervisor.address.port, -1);
    }
    accept_until_lifeline_ends(local_listener, &metrics, options->lifeline);
    return STATUS_OK;
}
