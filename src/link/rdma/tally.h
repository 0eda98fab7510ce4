// The TCP connection beside an RDMA link. Its end shows that the other process has gone. A lost frame shows
// as a gap only once a later one arrives, so each end also says here, a little later, how many it has sent.
#pragma once

#include "link/link.h"

#define TALLY_BYTES 8

struct tally {
    struct link *connection;
    int64_t patience_ns;
    bool peer_gone;

    uint64_t told;
    int64_t tell_ns; // NEVER_NS while there is nothing new to tell

    uint8_t incoming[TALLY_BYTES];
    size_t incoming_bytes;
    uint64_t heard;
    uint64_t awaited; // the oldest count heard that has not been received
    int64_t overdue_ns;
};

enum tally_verdict { TALLY_SOUND, TALLY_FRAME_LOST, TALLY_ENDED };

// Borrows the connection.
struct tally tally_start(struct link *connection, int64_t patience_ns);

// Plans to tell of frames that were sent. No I/O.
void tally_note_sent(struct tally *tally, uint64_t sent, int64_t now_ns);

void tally_tell(struct tally *tally, uint64_t sent);

// Tells if that is due, and listens.
void tally_exchange(struct tally *tally, uint64_t sent, int64_t now_ns);

// `received` must have been counted after `now_ns`.
enum tally_verdict tally_judge(struct tally *tally, uint64_t received, int64_t now_ns);

// When the last two calls are next due, unless the connection becomes readable first.
static inline int64_t tally_due_ns(const struct tally *tally) {
    return MIN(tally->tell_ns, tally->overdue_ns);
}
