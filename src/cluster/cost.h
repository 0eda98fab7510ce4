// Predicts the speed and the memory of a placement. It is arithmetic only.
#pragma once

#include "cluster/measurements.h"
#include "cluster/server_options.h"

// What a model takes besides its weights, at one size of context.
struct footprint {
    double cache_bytes; // of all layers
    double compute_bytes;
    double last_compute_bytes; // of a device that holds the output head
    double companion_bytes;    // a draft model and a projector, on the first device
    double host_bytes;
};

struct problem {
    const struct model_shape *shape;
    const struct measurements *measurements;
    struct footprint footprint;
    double room_bytes[MAX_DEVICES];
    double cache_skew_before[MAX_MODEL_LAYERS +
                             1]; // running totals of the bytes by which caches exceed the mean
    uint64_t batch;
    uint64_t micro_batch;
};

// By layer, a share is a count of layers, and the head is the last of them. By tensor it is a proportion.
struct placement {
    enum split split;
    size_t count;
    struct stage {
        unsigned device;
        unsigned share;
    } stages[MAX_DEVICES];
};

struct load {
    double weight_bytes;
    double cache_bytes;
    double compute_bytes;
    double companion_bytes;
};

static inline double load_bytes(const struct load *load) {
    return load->weight_bytes + load->cache_bytes + load->compute_bytes + load->companion_bytes;
}

struct estimate {
    struct load loads[MAX_DEVICES]; // by stage
    double missing_bytes;           // 0 if it fits
    double seconds[PHASE_COUNT];    // for each token; the prompt is one batch long
};

void cost_estimate(const struct problem *problem, const struct placement *placement,
                   struct estimate *estimate);
