// Chooses between a worker's disk and its link for weights that either could supply: an SD card is slower
// than most networks, and any disk is faster than a poor one. Both rates are measured during the load.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Starts zeroed.
struct pacing {
    double disk_bytes, disk_ns;
    double link_bytes, link_ns;
    double awaited_bytes; // asked of the link, and not here yet
};

void pacing_note_disk(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns);

// For a write, with the time since the command before it ended.
void pacing_note_link(struct pacing *pacing, uint64_t bytes, int64_t elapsed_ns);

// Counts the bytes as awaited if the answer is yes.
bool pacing_prefers_link(struct pacing *pacing, uint64_t bytes);
