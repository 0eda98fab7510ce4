// Lanes: ordered streams of chunks from one device to another, bounded by credits. A lane runs inside this
// session, over a direct link, or through the client. Devices are named by rank, the client's numbering.
#pragma once

#include "link/channel.h"
#include "wire/narrowing.h"

// With the hub's lock.
MUST_CHECK status peers_route(const struct message *message, struct error *error);

// With the hub's lock, for PEER_DATA and PEER_CREDIT. Sets `*packet` to NULL if it is kept.
MUST_CHECK status peers_deliver(struct packet **packet, struct error *error);

struct lane {
    unsigned own_rank;
    unsigned other_rank;
    enum wire_type wire_type;
    int64_t spin_ns; // how long to stay awake for a chunk
};

// Without the lock. Both ends must cut the stream into the same chunks, of at most CHUNK_BYTES.
MUST_CHECK status lane_send(struct lane lane, const void *bytes, size_t size, struct error *error);
MUST_CHECK status lane_receive(struct lane lane, void *bytes, size_t size, struct error *error);

// The same for data that is packed (wire/shadows.h). The chunk lies at `at`, and is part of `total_size`
// bytes.
MUST_CHECK status lane_send_packed(struct lane lane, struct location at, const void *bytes, size_t size,
                                   size_t total_size, struct error *error);
MUST_CHECK status lane_receive_packed(struct lane lane, void *bytes, size_t size, struct error *error);
