// Both ends run the same steps, and after each tell the other over TCP how it went. So they always agree on
// whether to go on, to try the next pair of ports or to stay on TCP.
#include "link/rdma/upgrade.h"

#include "base/clock.h"
#include "base/log.h"
#include "link/rdma/lanes.h"
#include "link/rdma/rdma_link.h"
#include "link/tcp.h"

#include <stdlib.h>
#include <string.h>

// No attempt starts after this long, and the proofs of all attempts share it.
#define TRYING_NS (3 * SECOND_NS)
#define SHORTEST_PROOF_NS (300 * MILLISECOND_NS)
#define LONGEST_PROOF_NS (2 * SECOND_NS)

// Enough to send a frame of the largest size and a shorter one.
#define PROOF_SLOTS 2

struct talk {
    struct upgrade *upgrade;
    struct link *connection;
    struct writer storage;
    struct fabric_offer ours;
    struct fabric_offer theirs;
    struct port ports[MAX_FABRIC_PORTS];
    int64_t last_start_ns;
    int64_t proof_ns;
    bool out_of_time;
    struct error obstacle; // the first
};

struct attempt {
    const struct port *port;
    const struct fabric_port *peer;
    struct fabric_step ours;
    struct fabric_step theirs;
    struct link *ring;
    struct link *link; // the ring, or TLS that owns it
    struct lanes *lanes;
};

static bool is_caller(const struct talk *talk) {
    return talk->upgrade->role == TLS_CONNECT;
}

static bool is_trusted(const struct talk *talk) {
    return talk->ours.trusted && talk->theirs.trusted;
}

static void note_obstacle(struct talk *talk, const char *place, const struct error *cause) {
    if (!*talk->obstacle.text) error_format(&talk->obstacle, "%s, %s", place, cause->text);
}

// Sends what is in `storage`, and receives the other end's message of that type.
static status swap(struct talk *talk, enum message_type type, struct message *message, struct error *error) {
    *message =
        (struct message){.type = type, .payload = talk->storage.data, .payload_size = talk->storage.size};
    TRY(link_send(talk->connection, message, talk->upgrade->deadline_ns, error));
    return link_receive(talk->connection, type, message, &talk->storage, talk->upgrade->deadline_ns, error);
}

// Sets `ours.failed` if the step failed on either end.
static status agree(struct talk *talk, struct attempt *attempt, status outcome, struct error *error) {
    struct fabric_step *ours = &attempt->ours;
    struct fabric_step *theirs = &attempt->theirs;
    ours->failed = outcome != STATUS_OK;
    ours->out_of_time = clock_now_ns() >= talk->last_start_ns;
    if (ours->failed) {
        error_format(&ours->cause, "%s: %s", attempt->port->device, ours->cause.text);
    } else {
        *ours->cause.text = '\0';
    }
    talk->storage.size = 0;
    fabric_step_encode(ours, &talk->storage);
    struct message message;
    TRY(swap(talk, MESSAGE_FABRIC_STEP, &message, error));
    TRY(fabric_step_decode(message.payload, message.payload_size, theirs, error));
    if (ours->failed) note_obstacle(talk, "here", &ours->cause);
    if (theirs->failed) note_obstacle(talk, "there", &theirs->cause);
    ours->failed |= theirs->failed;
    talk->out_of_time = ours->out_of_time || theirs->out_of_time;
    return STATUS_OK;
}

static status open_queues(const struct talk *talk, struct attempt *attempt, struct error *error) {
    TRY(rdma_link_open(attempt->port, &attempt->ours.ring, &attempt->ring, error));
    attempt->link = attempt->ring;
    if (is_trusted(talk) && talk->upgrade->purpose == PURPOSE_CLIENT &&
        port_rules(attempt->port)->is_reliable &&
        lanes_open(attempt->port, is_caller(talk), &attempt->ours.lanes, &attempt->lanes, error) !=
            STATUS_OK) {
        log_line("weights are sent, not pulled: %s", error->text);
    }
    return STATUS_OK;
}

static status connect_queues(const struct talk *talk, struct attempt *attempt, struct error *error) {
    (void)talk;
    TRY(rdma_link_connect(attempt->ring, attempt->peer, &attempt->theirs.ring, error));
    if (!attempt->theirs.lanes.count) {
        lanes_close(attempt->lanes);
        attempt->lanes = NULL;
    }
    return attempt->lanes ? lanes_connect(attempt->lanes, attempt->peer, &attempt->theirs.lanes, error)
                          : STATUS_OK;
}

static void fill_pattern(uint8_t *bytes, size_t size, uint32_t seed) {
    for (size_t i = 0; i < size; i++) bytes[i] = (uint8_t)((seed + i) * 0x9e3779b1u >> 24);
}

static status trade_patterns(struct attempt *attempt, int64_t deadline_ns, struct error *error) {
    size_t size = PROOF_SLOTS * port_rules(attempt->port)->slot_bytes;
    uint8_t *bytes = alloc_resized(NULL, 2 * size);
    fill_pattern(bytes, size, attempt->ours.ring.first_packet);
    fill_pattern(bytes + size, size, attempt->theirs.ring.first_packet);
    status result = link_write_all(attempt->ring, bytes, size, deadline_ns, error);
    if (result == STATUS_OK) result = link_read_all(attempt->ring, bytes, size, deadline_ns, error);
    if (result == STATUS_OK && memcmp(bytes, bytes + size, size) != 0)
        result = FAIL(error, STATUS_INVALID, "test frames arrived damaged");
    free(bytes);
    return result;
}

static status prove(const struct talk *talk, struct attempt *attempt, struct error *error) {
    int64_t deadline_ns = clock_now_ns() + talk->proof_ns;
    status result = trade_patterns(attempt, deadline_ns, error);
    if (result == STATUS_OK && !is_trusted(talk)) {
        attempt->link = NULL;
        result = tls_link_open(attempt->ring, talk->upgrade->role, talk->upgrade->key, deadline_ns,
                               &attempt->link, error);
    }
    if (result != STATUS_TIMEOUT) return result;
    return FAIL(error, result, "test frames did not get through; %s",
                port_rules(attempt->port)->silence_advice);
}

// The agreement after the second step is the barrier between posting receives and sending.
static status run_steps(struct talk *talk, struct attempt *attempt, struct error *error) {
    static status (*const steps[])(const struct talk *, struct attempt *,
                                   struct error *) = {open_queues, connect_queues, prove};
    for (size_t i = 0; i < COUNT_OF(steps) && !attempt->ours.failed; i++)
        TRY(agree(talk, attempt, steps[i](talk, attempt, &attempt->ours.cause), error));
    return STATUS_OK;
}

static void log_success(const struct talk *talk, const struct attempt *attempt) {
    const struct fabric_rules *rules = port_rules(attempt->port);
    const char *protection = "encrypted";
    if (is_trusted(talk))
        protection = attempt->lanes ? "not encrypted, with one-sided READs" : "not encrypted";
    if (talk->ours.trusted != talk->theirs.trusted)
        protection = "encrypted: only one end has --trusted-fabric";
    log_line("RDMA to %s: %s on %s port %u, GID %d, %s", tcp_peer(talk->upgrade->socket).host, rules->name,
             attempt->port->device, attempt->port->number, attempt->port->gid_index, protection);
}

// Sets `*link` if the pair works.
static status try_pair(struct talk *talk, struct fabric_pair pair, struct link **link, struct error *error) {
    struct attempt attempt = {.port = &talk->ports[is_caller(talk) ? pair.caller : pair.callee],
                              .peer = &talk->theirs.ports[is_caller(talk) ? pair.callee : pair.caller]};
    status result = run_steps(talk, &attempt, error);
    if (result != STATUS_OK || attempt.ours.failed) {
        lanes_close(attempt.lanes);
        link_close(attempt.link);
        return result;
    }
    rdma_link_adopt(attempt.ring, talk->connection);
    attempt.link->lanes = attempt.lanes;
    *link = attempt.link;
    if (talk->upgrade->purpose != PURPOSE_CHECK) log_success(talk, &attempt);
    return STATUS_OK;
}

static status try_pairs(struct talk *talk, struct link **link, struct error *error) {
    struct fabric_pair pairs[MAX_FABRIC_PAIRS];
    size_t count = is_caller(talk) ? fabric_pairs(&talk->ours, &talk->theirs, pairs)
                                   : fabric_pairs(&talk->theirs, &talk->ours, pairs);
    if (!count) {
        error_format(&talk->obstacle, "no two ports can be joined: they differ in fabric or IP version, or "
                                      "are one Thunderbolt port; see `ibv_devinfo -v` on both machines");
        return STATUS_OK;
    }
    talk->upgrade->deadline_ns += UPGRADE_SECONDS * SECOND_NS;
    talk->last_start_ns = clock_now_ns() + TRYING_NS;
    talk->proof_ns = MIN(MAX(TRYING_NS / (int64_t)count, SHORTEST_PROOF_NS), LONGEST_PROOF_NS);
    for (size_t i = 0; i < count && *link == talk->connection && !talk->out_of_time; i++)
        TRY(try_pair(talk, pairs[i], link, error));
    return STATUS_OK;
}

static status make_offer(struct talk *talk, struct error *error) {
    struct fabric_offer *offer = &talk->ours;
    enum transport own = TRANSPORT_AUTO;
    TRY(transport_from_environment(&own, error));
    TRY(trust_from_environment(&offer->trusted, error));
    offer->required = own == TRANSPORT_RDMA || talk->upgrade->transport == TRANSPORT_RDMA;
    if (own == TRANSPORT_TCP || talk->upgrade->transport == TRANSPORT_TCP) {
        error_format(&offer->obstacle, "CARAVAN_TRANSPORT is tcp");
    } else if (getenv("GGML_RPC_NO_RDMA")) {
        error_format(&offer->obstacle, "GGML_RPC_NO_RDMA is set");
    } else {
        ports_list(talk->upgrade->socket, offer, talk->ports);
    }
    return STATUS_OK;
}

// Staying on TCP is news only if some RDMA hardware goes unused against its owner's wish.
static status stay_on_tcp(const struct talk *talk, struct error *error) {
    const struct fabric_offer *ours = &talk->ours;
    const struct fabric_offer *theirs = &talk->theirs;
    struct address peer = tcp_peer(talk->upgrade->socket);
    if (ours->required || theirs->required) {
        error_format(error, "CARAVAN_TRANSPORT%s asks for RDMA, but %s", ours->required ? "" : " there",
                     talk->obstacle.text);
        if (!is_caller(talk)) log_line("refused %s: %s", peer.host, error->text);
        return STATUS_UNSUPPORTED;
    }
    bool is_news = MAX(ours->state, theirs->state) == FABRIC_PRESENT &&
                   MIN(ours->state, theirs->state) != FABRIC_SWITCHED_OFF;
    talk->upgrade->not_rdma = (struct not_rdma){talk->obstacle, is_news};
    if (talk->upgrade->purpose == PURPOSE_CHECK) return STATUS_OK;
    if (is_news || log_debug_enabled()) log_line("TCP to %s, not RDMA: %s", peer.host, talk->obstacle.text);
    return STATUS_OK;
}

static status negotiate(struct talk *talk, struct link **link, struct error *error) {
    TRY(make_offer(talk, error));
    fabric_offer_encode(&talk->ours, &talk->storage);
    struct message message;
    TRY(swap(talk, MESSAGE_FABRIC_OFFER, &message, error));
    TRY(fabric_offer_decode(message.payload, message.payload_size, &talk->theirs, error));
    if (!talk->ours.port_count) {
        note_obstacle(talk, "here", &talk->ours.obstacle);
    } else if (!talk->theirs.port_count) {
        note_obstacle(talk, "there", &talk->theirs.obstacle);
    } else {
        TRY(try_pairs(talk, link, error));
    }
    return *link == talk->connection ? stay_on_tcp(talk, error) : STATUS_OK;
}

status upgrade_link(struct upgrade *upgrade, struct link **link, struct error *error) {
    if (upgrade->purpose == PURPOSE_CONTROL || (*link)->is_local) return STATUS_OK;
    struct talk *talk = alloc_zeroed(1, sizeof *talk);
    talk->upgrade = upgrade;
    talk->connection = *link;
    status result = negotiate(talk, link, error);
    writer_free(&talk->storage);
    free(talk);
    if (result == STATUS_OK) return STATUS_OK;
    link_close(*link);
    *link = NULL;
    return result;
}
