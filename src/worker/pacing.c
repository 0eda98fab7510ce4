#include "worker/pacing.h"

#include "base/clock.h"
#include "wire/piece.h"

// A disk that outruns gigabit Ethernet is not worth spending bytes to compare.
#define QUICK_DISK_BYTES_PER_NS 0.1

// One seek, or one moment without a core, says nothing about a disk; nor does one socket buffer about a link.
#define DISK_TRIAL_NS (500 * MILLISECOND_NS)
#define LONGEST_READ_NS (DISK_TRIAL_NS / 4)
#define LINK_TRIAL_BYTES (2 * PIECE_BYTES)

void pacing_note_arrival(struct pacing *pacing, uint64_t bytes, bool more_follows) {
    if (!pacing->flowing_since_ns && !more_follows) return;
    int64_t now_ns = clock_now_ns();
    if (pacing->flowing_since_ns) {
        pacing->link_bytes += bytes;
        pacing->link_ns += now_ns - pacing->flowing_since_ns;
    }
    pacing->flowing_since_ns = more_follows ? now_ns : 0;
}

void pacing_note_pull(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns) {
    pacing->link_bytes += bytes;
    pacing->link_ns += elapsed_ns;
}

// A long read counts at its own rate, but for no more than a part of the trial.
void pacing_note_disk(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns, int64_t reader_count) {
    if (elapsed_ns > LONGEST_READ_NS) {
        bytes = bytes * LONGEST_READ_NS / (uint64_t)elapsed_ns;
        elapsed_ns = LONGEST_READ_NS;
    }
    pacing->disk_bytes += bytes;
    pacing->disk_ns += elapsed_ns / reader_count;
}

bool pacing_prefers_link(struct pacing *pacing, uint64_t bytes) {
    if (pacing->disk_ns < DISK_TRIAL_NS) return false;
    double disk_rate = (double)pacing->disk_bytes / (double)pacing->disk_ns;
    if (disk_rate > QUICK_DISK_BYTES_PER_NS) return false;
    if (pacing->link_bytes >= LINK_TRIAL_BYTES / 4)
        return (double)pacing->link_bytes > disk_rate * (double)pacing->link_ns;
    pacing->trial_bytes += bytes;
    return pacing->trial_bytes <= LINK_TRIAL_BYTES;
}
