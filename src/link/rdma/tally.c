#include "link/rdma/tally.h"

#include "base/clock.h"

// A busy link costs four small writes a second, and an idle one none.
#define TELL_DELAY_NS (250 * MILLISECOND_NS)

struct tally tally_start(struct link *connection, int64_t patience_ns) {
    return (struct tally){
        .connection = connection, .patience_ns = patience_ns, .tell_ns = NEVER_NS, .overdue_ns = NEVER_NS};
}

void tally_note_sent(struct tally *tally, uint64_t sent, int64_t now_ns) {
    bool has_news = sent != tally->told || tally->connection->holds_bytes;
    if (has_news && !tally->peer_gone) tally->tell_ns = MIN(tally->tell_ns, now_ns + TELL_DELAY_NS);
}

// TLS takes the bytes whole or not at all. A connection that has broken shows when it is read.
void tally_tell(struct tally *tally, uint64_t sent) {
    uint8_t bytes[TALLY_BYTES];
    store_fixed(bytes, sent, sizeof bytes);
    size_t count = 0;
    struct error ignored;
    tally->connection->methods->write(tally->connection, bytes, sizeof bytes, &count, &ignored);
    if (count) tally->told = sent;
    tally->tell_ns = NEVER_NS;
}

void tally_exchange(struct tally *tally, uint64_t sent, int64_t now_ns) {
    if (now_ns >= tally->tell_ns) tally_tell(tally, sent);
    for (size_t count = 1; count && !tally->peer_gone;) {
        struct error ignored;
        tally->peer_gone = tally->connection->methods->read(
                               tally->connection, tally->incoming + tally->incoming_bytes,
                               TALLY_BYTES - tally->incoming_bytes, &count, &ignored) != STATUS_OK;
        tally->incoming_bytes = (tally->incoming_bytes + count) % TALLY_BYTES;
        if (count && !tally->incoming_bytes) tally->heard = load_fixed(tally->incoming, TALLY_BYTES);
    }
}

enum tally_verdict tally_judge(struct tally *tally, uint64_t received, int64_t now_ns) {
    if (received >= tally->awaited) {
        tally->awaited = tally->heard;
        tally->overdue_ns = received < tally->awaited ? now_ns + tally->patience_ns : NEVER_NS;
    }
    if (now_ns >= tally->overdue_ns) return TALLY_FRAME_LOST;
    return tally->peer_gone && received >= tally->heard ? TALLY_ENDED : TALLY_SOUND;
}
