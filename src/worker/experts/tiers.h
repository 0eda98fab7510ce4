// A GPU under --vram-budget, with RAM and a CPU engine behind it. The client's buffers start in RAM. Graphs
// show what each part of them is, and then everything but the experts moves to the GPU, as far as it fits.
// The rest of the budget holds copies of the experts that are used most.
//
// Calls need the device's lock, and leave the GPU idle.
#pragma once

#include "worker/experts/vram.h"

struct tiers {
    struct device *device;
    struct engine *engine;
    struct vram vram;
    uint64_t generation; // changes whenever anything moves, which outdates every plan

    struct slab *slabs; // newest first
    struct bank *banks;
    uint64_t banks_fitted_bytes; // what their slots were last fitted into; UINT64_MAX once banks have changed
    double slot_fraction;        // of all their experts
    struct tiered_plan *plans;

    uint64_t allowance_bytes;        // set aside for what the GPU's backend allocates by itself
    ggml_backend_buffer_t gpu_bench; // where a block of experts is worked on
    size_t gpu_bench_bytes;
    ggml_backend_buffer_t host_bench;

    bool overflowed;               // something besides experts found no room
    uint64_t overflow_slack_bytes; // what the other sessions and our own needs left free at the time
    bool is_kept_waiting;          // by a session that does not give up the room that it should
    bool has_warned;
    int64_t tended_ns;
    struct expert_counts logged;
};

MUST_CHECK status tiers_open(struct device *device, struct tiers **tiers, struct error *error);

// Follows the other sessions' comings and goings, if that is due.
void tiers_tend(struct tiers *tiers);

// Logs the hit rate since the last time, if experts were used. Needs no lock at the session's end.
void tiers_log_counts(struct tiers *tiers);
void tiers_log_all_counts(void);
