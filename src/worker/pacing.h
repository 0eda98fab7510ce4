// Chooses between a worker's disk and its link for weights that either could supply: an SD card is slower
// than most networks, and any disk is faster than a poor one. Both rates are measured during the load.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Starts zeroed.
struct pacing {
    uint64_t disk_bytes;
    int64_t disk_ns;
    uint64_t trial_bytes; // asked of the link before its rate was known
    _Atomic uint64_t link_bytes;
    _Atomic int64_t link_ns;
    int64_t flowing_since_ns;
};

// With the hub's lock, as each command arrives. `more_follows` if the next one is sent without waiting for
// anything.
void pacing_note_arrival(struct pacing *pacing, uint64_t bytes, bool more_follows);

// From any thread, for bytes that were pulled rather than sent.
void pacing_note_pull(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns);

// One thread at a time may call these two. `reader_count` reads share the disk.
void pacing_note_disk(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns, int64_t reader_count);
bool pacing_prefers_link(struct pacing *pacing, uint64_t bytes);
