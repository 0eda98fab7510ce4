#include "worker/pacing.h"

#include "base/clock.h"
#include "wire/piece.h"

// Until it has been tried, the link is taken for gigabit Ethernet.
#define PRESUMED_LINK_BYTES_PER_NS 0.1

// One seek, or one moment without a core, says nothing about a disk.
#define FAIR_TRIAL_NS (500 * MILLISECOND_NS)

void pacing_note_disk(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns) {
    pacing->disk_bytes += (double)bytes;
    pacing->disk_ns += (double)elapsed_ns;
}

void pacing_note_link(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns) {
    if (pacing->awaited_bytes <= 0) return;
    pacing->awaited_bytes -= (double)bytes;
    pacing->link_bytes += (double)bytes;
    pacing->link_ns += (double)elapsed_ns;
}

bool pacing_prefers_link(struct pacing *pacing, uint64_t bytes) {
    if (pacing->disk_ns < FAIR_TRIAL_NS) return false;
    double link_rate =
        (pacing->link_bytes + PIECE_BYTES) / (pacing->link_ns + PIECE_BYTES / PRESUMED_LINK_BYTES_PER_NS);
    // The link earns trust as it delivers, so a wrong guess about a slow one costs little.
    if (link_rate <= pacing->disk_bytes / pacing->disk_ns || pacing->awaited_bytes > 4 * pacing->link_bytes)
        return false;
    pacing->awaited_bytes += (double)bytes;
    return true;
}
