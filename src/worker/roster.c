#include "worker/roster.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/log.h"
#include "base/thread.h"
#include "link/address.h"
#include "link/handshake.h"
#include "link/key.h"
#include "worker/sandbox/switchboard.h"
#include "worker/spawn.h"

#include <openssl/crypto.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

struct member {
    struct roster *roster;
    size_t place;
    uint8_t id[SESSION_ID_BYTES];
    struct address client;
    int64_t started_ns;
    struct child child;
    struct account account;
};

void roster_init(struct roster *roster, const struct worker_options *options,
                 const struct description *description) {
    *roster = (struct roster){.options = options, .description = description};
    pthread_mutex_init(&roster->lock, NULL);
    budget_init(&roster->budget, description, options->memory_limit_bytes);
    roster->budget.vram_budget_bytes = options->experts.vram_budget_bytes;
}

// Serves one session's leases for as long as it lives.
static void *attend(void *argument) {
    struct member *member = argument;
    struct roster *roster = member->roster;
    int socket = member->child.sockets[SOCKET_LEASES];
    struct lease_request request;
    while (descriptor_receive(socket, &request, sizeof request, NULL) && !request.notice) {
        struct lease_answer answer = budget_lease(&roster->budget, &member->account, request);
        if (!descriptor_send(socket, &answer, sizeof answer, -1)) break;
    }
    budget_mark_leaving(&roster->budget, &member->account);
    pthread_mutex_lock(&roster->lock);
    roster->members[member->place] = NULL;
    pthread_mutex_unlock(&roster->lock);
    bool stays = false;
    while (descriptor_receive(socket, &request, sizeof request, NULL)) {
        if (stays || request.notice != NOTICE_EMPTIED) continue;
        stays = true;
        budget_close_account(&roster->budget, &member->account);
    }
    int wait_status = child_reap(&member->child);
    if (!stays) budget_close_account(&roster->budget, &member->account);
    if (WIFSIGNALED(wait_status)) {
        roster->crashed_count++;
        log_line("the session of %s ended on signal %d%s", address_format(&member->client).text,
                 WTERMSIG(wait_status),
                 WTERMSIG(wait_status) == SIGKILL ? " (killed, or out of memory)" : "");
    }
    free(member);
    return NULL;
}

static status start_member(struct roster *roster, struct member *member, struct error *error) {
    while (member->place < MAX_SESSIONS && roster->members[member->place]) member->place++;
    if (member->place == MAX_SESSIONS) {
        return FAIL(error, STATUS_TOO_LARGE, "it already serves %d clients, which is its limit",
                    MAX_SESSIONS);
    }
    return spawn_self((const char *[]){"caravan", ROLE_SESSION, NULL}, false, &member->child, error);
}

// A client that was killed looks like one that is cut off, and its session must not keep memory from the next
// run. Each session of that machine is passed a socket, which it closes once it has its client, or by ending.
static void announce_successor(struct roster *roster, const struct address *client) {
    int pair[2];
    struct error ignored;
    if (descriptor_pair(pair, &ignored) != STATUS_OK) return;
    struct preamble notice = {.purpose = PURPOSE_CONTROL};
    pthread_mutex_lock(&roster->lock);
    for (size_t i = 0; i < MAX_SESSIONS; i++) {
        const struct member *member = roster->members[i];
        if (member && strcmp(member->client.host, client->host) == 0)
            descriptor_send(member->child.sockets[SOCKET_CONNECTIONS], &notice, sizeof notice, pair[1]);
    }
    pthread_mutex_unlock(&roster->lock);
    descriptor_close(&pair[1]);
    descriptor_wait(pair[0], POLLIN, clock_now_ns() + SUCCESSION_NS + SECOND_NS);
    descriptor_close(&pair[0]);
}

static status start_session(struct roster *roster, const struct address *client, int stock_line,
                            struct ticket *ticket, struct error *error) {
    random_fill(ticket->session, sizeof ticket->session);
    random_fill(ticket->key.bytes, KEY_BYTES);
    struct member *member = alloc_zeroed(1, sizeof *member);
    *member = (struct member){.roster = roster, .client = *client, .started_ns = clock_now_ns()};
    memcpy(member->id, ticket->session, sizeof member->id);
    pthread_mutex_lock(&roster->lock);
    status result = start_member(roster, member, error);
    if (result == STATUS_OK) {
        struct session_config *config = alloc_zeroed(1, sizeof *config);
        config->key = ticket->key;
        config->client = *client;
        config->thread_count = roster->options->thread_count;
        config->use_engine = roster->options->use_engine;
        config->experts = roster->options->experts;
        config->storage = roster->options->storage;
        config->device_count = roster->description->device_count;
        memcpy(config->devices, roster->description->devices, sizeof config->devices);
        int socket = member->child.sockets[SOCKET_CONNECTIONS];
        descriptor_send(socket, config, sizeof *config, stock_line);
        free(config);
        descriptor_set_nonblocking(socket); // a frozen session must not hold up the others
        switchboard_serve(socket);
        budget_open_account(&roster->budget, &member->account, member->child.process);
        roster->members[member->place] = member;
        roster->started_count++;
        thread_start(attend, member);
    } else {
        free(member);
    }
    pthread_mutex_unlock(&roster->lock);
    return result;
}

status roster_start_session(struct roster *roster, const struct address *client, struct ticket *ticket,
                            struct error *error) {
    announce_successor(roster, client);
    return start_session(roster, client, -1, ticket, error);
}

status roster_start_stock_session(struct roster *roster, const struct address *client, int line,
                                  struct error *error) {
    struct ticket unissued;
    return start_session(roster, client, line, &unissued, error);
}

void roster_pass_connection(struct roster *roster, const struct preamble *preamble, int socket) {
    pthread_mutex_lock(&roster->lock);
    const struct member *found = NULL;
    for (size_t i = 0; i < MAX_SESSIONS; i++) {
        const struct member *member = roster->members[i];
        if (member && CRYPTO_memcmp(member->id, preamble->session, SESSION_ID_BYTES) == 0) found = member;
    }
    handshake_send_verdict(socket, found ? VERDICT_PROCEED : VERDICT_NO_SUCH_SESSION);
    if (found) descriptor_send(found->child.sockets[SOCKET_CONNECTIONS], preamble, sizeof *preamble, socket);
    pthread_mutex_unlock(&roster->lock);
}

size_t roster_list(struct roster *roster, struct session_summary summaries[MAX_SESSIONS]) {
    size_t count = 0;
    pthread_mutex_lock(&roster->lock);
    for (size_t i = 0; i < MAX_SESSIONS; i++) {
        const struct member *member = roster->members[i];
        if (!member) continue;
        summaries[count++] =
            (struct session_summary){member->client, member->child.process, member->started_ns,
                                     budget_leased_to(&roster->budget, &member->account)};
    }
    pthread_mutex_unlock(&roster->lock);
    return count;
}
