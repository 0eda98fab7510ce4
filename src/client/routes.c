#include "client/routes.h"

#include "base/clock.h"
#include "base/log.h"
#include "client/sessions.h"
#include "client/stream.h"
#include "link/key.h"

#define REPORT_TIMEOUT_NS ((PEER_DIAL_SECONDS + UPGRADE_SECONDS + 1) * SECOND_NS)
#define MAX_PAIRS (MAX_DEVICES * (MAX_DEVICES - 1) / 2)

struct pair {
    struct remote *caller;
    struct remote *callee;
};

static struct dial_report *report_of(struct pair pair) {
    return &pair.caller->dials[pair.callee->first_rank];
}

static void ask_to_dial(struct pair pair) {
    static uint32_t last_attempt;
    uint32_t attempt = ++last_attempt;
    *report_of(pair) = (struct dial_report){.attempt = attempt, .text = "no answer in time"};
    struct ticket ticket = pair.callee->ticket;
    ticket.key = key_for_peer(&pair.callee->ticket.key, (uint8_t)pair.caller->first_rank, attempt);
    struct writer payload = {0};
    ticket_encode(&ticket, &payload);
    stream_send_aside(pair.caller,
                      &(struct message){.type = MESSAGE_DIAL,
                                        .dial = {pair.callee->first_rank, attempt, cluster.transport},
                                        .payload = payload.data,
                                        .payload_size = payload.size});
    writer_free(&payload);
}

static void announce_route(struct remote *to, const struct remote *other, uint32_t attempt) {
    struct message route = message_with_text(MESSAGE_ROUTE, other->name.text);
    route.route.first_rank = other->first_rank;
    route.route.rank_count = other->description.device_count;
    route.route.attempt = attempt;
    stream_send_aside(to, &route);
    to->routed[other->first_rank] = true;
}

static void settle(struct pair pair, uint32_t attempt) {
    announce_route(pair.caller, pair.callee, attempt);
    announce_route(pair.callee, pair.caller, attempt);
}

// Returns how many pairs are left, turned round for another try.
static size_t dial_round(struct pair *pairs, size_t count) {
    for (size_t i = 0; i < count; i++) ask_to_dial(pairs[i]);
    int64_t deadline_ns = clock_now_ns() + REPORT_TIMEOUT_NS;
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        struct pair pair = pairs[i];
        const struct dial_report *report = report_of(pair);
        while (!report->arrived && !cluster.failed && clock_now_ns() < deadline_ns)
            hub_wait(cluster.hub, 0, deadline_ns);
        LOG_DEBUG("%s %s %s: %s", pair.caller->name.text, report->linked ? "reaches" : "cannot dial",
                  pair.callee->name.text, report->text);
        if (report->linked) {
            settle(pair, report->attempt);
        } else {
            pairs[left++] = (struct pair){pair.callee, pair.caller};
        }
    }
    return left;
}

static bool has_rank_in(const struct remote *remote, uint32_t rank_mask) {
    return rank_mask >> remote->first_rank & ((1u << remote->description.device_count) - 1);
}

void routes_ensure(uint32_t rank_mask) {
    struct pair pairs[MAX_PAIRS];
    size_t count = 0;
    for (struct remote *a = cluster.remotes; a < cluster.remotes + cluster.remote_count; a++) {
        if (!has_rank_in(a, rank_mask)) continue;
        for (struct remote *b = cluster.remotes; b < a; b++) {
            if (!has_rank_in(b, rank_mask) || a->routed[b->first_rank]) continue;
            if (!sessions_ensure(a) || !sessions_ensure(b)) return;
            pairs[count++] = (struct pair){b, a};
        }
    }
    if (!count) return;
    hub_lock(cluster.hub);
    count = dial_round(pairs, dial_round(pairs, count));
    for (size_t i = 0; i < count && !cluster.failed; i++) {
        log_line("workers %s and %s cannot reach each other (%s); their data goes through this machine",
                 pairs[i].caller->name.text, pairs[i].callee->name.text, report_of(pairs[i])->text);
        settle(pairs[i], 0);
    }
    hub_unlock(cluster.hub);
}
