// The bytes of an outgoing stream, from the oldest that may be needed again to the newest. They stay where
// they were written, in blocks that are reused, so keeping them costs no copy.
#pragma once

#include "base/bytes.h"

struct spool_block;

// Starts zeroed. Positions count from the start of the stream.
struct spool {
    struct spool_block *first;
    struct spool_block *sending; // the one that `sent` lies in, or at the end of
    struct spool_block *last;
    struct spool_block *spares;
    size_t spare_count;
    uint64_t released;
    uint64_t sent; // the owner advances it, by no more than spool_unsent() gave
};

// Where to append. It is valid until the next call on the spool.
struct writer *spool_tail(struct spool *spool);

uint64_t spool_end(const struct spool *spool);

// The next bytes to send, up to `limit` at most. NULL if there are none.
const uint8_t *spool_unsent(struct spool *spool, uint64_t limit, size_t *size);

// Nothing before the position, which is at most `sent`, will be needed again.
void spool_release(struct spool *spool, uint64_t position);

// Whatever has not been released is to be sent again.
void spool_rewind(struct spool *spool);

// Frees the blocks that are waiting to be reused.
void spool_trim(struct spool *spool);

void spool_free(struct spool *spool);
