// A session's start, its incoming connections, and the sorting of its client's messages.
#include "base/descriptor.h"
#include "base/host.h"
#include "base/log.h"
#include "link/handover.h"
#include "link/handshake.h"
#include "link/key.h"
#include "link/rdma/lanes.h"
#include "link/tcp.h"
#include "worker/executor.h"
#include "worker/keeper.h"
#include "worker/lobby.h"
#include "worker/peer_links.h"
#include "worker/peers.h"
#include "worker/probe.h"
#include "worker/pulls.h"
#include "worker/sandbox/sandbox.h"
#include "worker/session.h"
#include "worker/spawn.h"
#include "worker/stock_session.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#define CONNECTION_SOCKET (FIRST_PASSED_SOCKET + SOCKET_CONNECTIONS)

static struct executor *executors[MAX_DEVICES];

static status start(const struct message *message, struct error *error) {
    if (message->type != MESSAGE_START ||
        message->start.first_rank > MAX_DEVICES - session.config.device_count) {
        return FAIL(error, STATUS_INVALID, "the session was not started properly");
    }
    session.started = true;
    session.first_rank = (unsigned)message->start.first_rank;
    session.tracing = message->start.tracing;
    return STATUS_OK;
}

// Sets `*packet` to NULL if it is kept.
static status dispatch(struct packet **packet, struct error *error) {
    const struct message *message = &(*packet)->message;
    if (message->type == MESSAGE_FAILURE) {
        message_text(message, error->text, sizeof error->text);
        log_line("%s gave up: %s", session.client_name.text, error->text);
        hub_say_goodbye(session.hub);
        session_exit(1);
    }
    if (!session.started) return start(message, error);
    if (message->device >= session.config.device_count) {
        return FAIL(error, STATUS_INVALID, "there is no device %u", message->device);
    }
    if (message_is_command(message->type)) return executor_enqueue(executors[message->device], packet, error);
    switch (message->type) {
    case MESSAGE_QUERY:
        return executor_ask(executors[message->device], packet, error);
    case MESSAGE_DIAL:
        return peer_links_dial(message, error);
    case MESSAGE_ROUTE:
        return peers_route(message, error);
    case MESSAGE_WINDOW:
        return pulls_deliver(packet, error);
    default:
        return peers_deliver(packet, error);
    }
}

static status client_received(struct channel *channel, struct packet *packet, struct error *error) {
    (void)channel;
    if (!session.failed && dispatch(&packet, error) != STATUS_OK) session_fail(error);
    free(packet);
    return STATUS_OK;
}

static _Noreturn void leave(int exit_status) {
    session_announce_leaving();
    hub_say_goodbye(session.hub);
    keepers_finish();
    session_exit(exit_status);
}

static void client_broken(struct channel *channel, status cause, const struct error *error) {
    (void)channel;
    if (cause != STATUS_CLOSED)
        log_line("the session of %s failed: %s", session.client_name.text, error->text);
    leave(cause != STATUS_CLOSED || session.failed);
}

static bool client_is_cut_off(void) {
    return session.client && session.client->state == CHANNEL_CUT;
}

// The client's machine can reach this one again. If the client is alive, it is about to call too.
static void make_way(void) {
    int64_t deadline_ns = clock_now_ns() + SUCCESSION_NS;
    hub_lock(session.hub);
    hub_wait(session.hub, 0, clock_now_ns()); // the end of the connection may have arrived, and lie unread
    while (client_is_cut_off() && clock_now_ns() < deadline_ns) hub_wait(session.hub, 0, deadline_ns);
    if (client_is_cut_off()) {
        log_line("the session of %s has lost its client, and makes way for a new one",
                 session.client_name.text);
        leave(0);
    }
    hub_unlock(session.hub);
}

static void attach_client(struct link *link, bool is_watched) {
    static const struct channel_handlers handlers = {client_received, client_broken};
    if (session.client) {
        hub_resume(session.hub, session.client, link);
        return;
    }
    alarm(0);
    session.client_is_local = link->is_local;
    session.lanes = lanes_retain(link->lanes);
    LOG_DEBUG("linked to %s by %s", session.client_name.text, link->name);
    session.client = hub_attach(session.hub, link, &handlers, NULL, "the client");
    if (is_watched)
        hub_watch(session.hub, session.client, session.client_name.text, session.patience_ns, NULL);
    if (session.failed) session_report_failure();
}

static void serve(struct visitor *visitor) {
    const struct preamble *preamble = &visitor->preamble;
    if (preamble->purpose == PURPOSE_CONTROL) {
        make_way();
        return;
    }
    if (preamble->purpose == PURPOSE_FILE) {
        handover_receive(visitor->socket);
        return;
    }
    bool from_peer = preamble->purpose == PURPOSE_PEER;
    struct key key = session.config.key;
    if (from_peer) key = key_for_peer(&session.config.key, preamble->rank, preamble->attempt);
    struct link *link = NULL;
    struct error error;
    if (handshake_accept(visitor->socket, preamble->purpose, &key, clock_now_ns() + HANDSHAKE_TIMEOUT_NS,
                         &link, &error) != STATUS_OK) {
        LOG_DEBUG("a connection to the session of %s failed: %s", session.client_name.text, error.text);
        return;
    }
    lobby_leave(visitor);
    hub_lock(session.hub);
    if (from_peer) {
        peer_links_welcome(link, preamble->attempt, tcp_peer(visitor->socket).host);
    } else {
        attach_client(link, preamble->attempt == WATCHED_LINK);
    }
    hub_unlock(session.hub);
}

static void ggml_aborted(const char *text) {
    struct error error;
    error_format(&error, "ggml stopped: %s", text);
    session_abandon(&error);
}

static void time_is_up(int signal_number) {
    (void)signal_number;
    // NOLINTNEXTLINE(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): the main thread holds no link
    session_exit(1);
}

static status open_devices(struct error *error) {
    TRY(backends_load(error));
    for (size_t i = 0; i < session.config.device_count; i++) TRY(executor_start(i, &executors[i], error));
    return STATUS_OK;
}

int session_main(void) {
    host_name_process("caravan-session");
    struct error error;
    int stock_line = -1;
    if (!descriptor_receive(CONNECTION_SOCKET, &session.config, sizeof session.config, &stock_line)) {
        log_line("a session must be started by `caravan worker`");
        return 1;
    }
    if (sandbox_enter(&session.config, stock_line >= 0, &error) != STATUS_OK ||
        deadline_from_environment(&session.patience_ns, &error) != STATUS_OK ||
        hub_create(&session.hub, &error) != STATUS_OK) {
        log_line("%s", error.text);
        return 1;
    }
    session.client_name = address_format(&session.config.client);
    if (stock_line >= 0) stock_session_run(stock_line);
    signal(SIGALRM, time_is_up);
    if (open_devices(&error) != STATUS_OK) {
        hub_lock(session.hub);
        session_fail(&error);
        hub_unlock(session.hub);
    }
    ggml_set_abort_callback(ggml_aborted);
    alarm((unsigned)(session.patience_ns / SECOND_NS)); // until the client comes
    static struct lobby lobby = LOBBY_INITIALIZER(serve);
    struct preamble preamble;
    int socket = -1;
    while (descriptor_receive(CONNECTION_SOCKET, &preamble, sizeof preamble, &socket)) {
        if (socket >= 0) lobby_admit(&lobby, socket, &preamble);
    }
    // The supervisor has gone. A client that is still here must find that out at once.
    hub_halt(session.hub);
    session_exit(1);
}
