#include "worker/session.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/thread.h"
#include "link/rdma/teardown.h"
#include "worker/experts/tiers.h"
#include "worker/spawn.h"

#include <sys/socket.h>
#include <unistd.h>

#define LEASE_SOCKET (FIRST_PASSED_SOCKET + SOCKET_LEASES)

// Closing at once could reset the connection before the client has read the reason.
#define FAREWELL_SECONDS 2

struct session session;

void session_report_failure(void) {
    struct message message = message_with_text(MESSAGE_FAILURE, session.failure.text);
    channel_send(session.client, &message);
    hub_flush_within(session.hub, 0);
    alarm(FAREWELL_SECONDS);
}

void session_fail(const struct error *error) {
    if (session.failed) return;
    session.failed = true;
    session.failure = *error;
    log_line("the session of %s failed: %s", session.client_name.text, error->text);
    if (session.client) session_report_failure();
}

static _Noreturn void stop_thread(void) {
    hub_unlock(session.hub);
    thread_sleep_forever();
}

void session_abandon(const struct error *error) {
    hub_lock(session.hub);
    session_fail(error);
    stop_thread();
}

void session_wait(int64_t spin_until_ns) {
    if (!session.failed) hub_wait(session.hub, spin_until_ns, NEVER_NS);
    if (session.failed) stop_thread();
}

void session_notify(enum lease_notice notice) {
    struct lease_request request = {.notice = notice};
    descriptor_send(LEASE_SOCKET, &request, sizeof request, -1);
}

void session_announce_leaving(void) {
    session_notify(NOTICE_LEAVING);
    shutdown(LEASE_SOCKET, SHUT_RD);
}

void session_exit(int exit_status) {
    session_announce_leaving();
    tiers_log_all_counts();
    teardown_before_exit();
    _exit(exit_status);
}

struct lease_answer session_lease(size_t device, int64_t change_bytes) {
    return session_ask((struct lease_request){.device = device, .change_bytes = change_bytes});
}

struct lease_answer session_ask(struct lease_request request) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct lease_answer answer = {0};
    pthread_mutex_lock(&lock);
    if (!descriptor_send(LEASE_SOCKET, &request, sizeof request, -1) ||
        !descriptor_receive(LEASE_SOCKET, &answer, sizeof answer, NULL)) {
        // The session or its supervisor is ending, and another thread sees to the exit. Any answer would be
        // made up.
        if (request.change_bytes >= 0 && !request.about_vram) thread_sleep_forever();
    }
    pthread_mutex_unlock(&lock);
    return answer;
}
