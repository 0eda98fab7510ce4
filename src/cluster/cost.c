#include "cluster/cost.h"

#include "base/alloc.h"

#include <math.h>

// llama.cpp's own work between two tokens, sampling aside.
#define CLIENT_SECONDS 150e-6

static const struct device_facts *device_at(const struct problem *problem, const struct placement *placement,
                                            size_t stage) {
    return &problem->measurements->devices[placement->stages[stage].device];
}

static double crossing_seconds(const struct link_facts *link, double bytes) {
    return link->seconds + bytes / link->bytes_per_second;
}

// When all stages work at once.
static double crowded(const struct problem *problem, const struct placement *placement, size_t stage,
                      enum phase phase) {
    double factor = 1;
    for (size_t other = 0; other < placement->count; other++)
        factor += device_at(problem, placement, stage)->crowding[phase][placement->stages[other].device];
    return factor;
}

// The tokens of a micro-batch use all experts between them.
static double micro_batch_seconds(const struct problem *problem, const struct device_facts *device,
                                  struct work work) {
    return (double)problem->micro_batch * work.multiply_adds / device->multiply_adds_per_second +
           (work.stored_bytes - work.read_bytes) / device->bytes_per_second;
}

// A token visits the stages in turn. Micro-batches follow each other at the pace of the slowest stage or
// link.
static void estimate_by_layer(const struct problem *problem, const struct placement *placement,
                              struct estimate *estimate) {
    const struct model_shape *shape = problem->shape;
    const struct footprint *footprint = &problem->footprint;
    double activation_bytes = (double)shape->width * sizeof(float);
    double micro_batch_bytes = activation_bytes * (double)problem->micro_batch;
    double token = CLIENT_SECONDS;
    double passage = 0;
    double pace = 0;
    unsigned previous = CLIENT;
    unsigned first = 0;
    for (size_t i = 0; i < placement->count; i++) {
        const struct device_facts *device = device_at(problem, placement, i);
        const struct link_facts *link = &problem->measurements->links[previous][placement->stages[i].device];
        unsigned end = first + placement->stages[i].share;
        unsigned layers = MIN(end, shape->layer_count) - first;
        struct work work = model_work(shape, first, end);
        estimate->loads[i] = (struct load){
            .weight_bytes = work.stored_bytes,
            .cache_bytes = footprint->cache_bytes * layers / shape->layer_count +
                           problem->cache_skew_before[first + layers] - problem->cache_skew_before[first],
            .compute_bytes =
                end > shape->layer_count ? footprint->last_compute_bytes : footprint->compute_bytes};
        token += crossing_seconds(link, activation_bytes) + layers * device->layer_seconds +
                 work.read_bytes / device->bytes_per_second;
        // Only the last token of a prompt goes through the head.
        double computing = micro_batch_seconds(problem, device, model_work(shape, first, first + layers));
        passage += crossing_seconds(link, micro_batch_bytes) + computing;
        pace = fmax(pace, computing * crowded(problem, placement, i, PHASE_PROMPT));
        pace = fmax(pace, micro_batch_bytes / link->bytes_per_second);
        previous = placement->stages[i].device;
        first = end;
    }
    double logits = crossing_seconds(&problem->measurements->links[previous][CLIENT],
                                     (double)shape->vocabulary * sizeof(float));
    double followers = (double)problem->batch / (double)problem->micro_batch - 1;
    estimate->seconds[PHASE_GENERATION] = token + logits;
    estimate->seconds[PHASE_PROMPT] = (passage + followers * pace + logits) / (double)problem->batch;
}

// llama.cpp rounds each boundary down to a whole grain, and starts from another device in each layer.
static void cut(const struct placement *placement, uint64_t grains, size_t start, double *fractions) {
    uint64_t total = 0;
    for (size_t i = 0; i < placement->count; i++) total += placement->stages[i].share;
    uint64_t shares = 0;
    uint64_t low = 0;
    for (size_t step = 0; step < placement->count; step++) {
        size_t i = (start + step) % placement->count;
        shares += placement->stages[i].share;
        uint64_t high = grains * shares / total;
        fractions[i] = (double)(high - low) / (double)grains;
        low = high;
    }
}

// Whichever is quicker: everything to everyone in one hop, or shares there and back in two.
static double sum_seconds(const struct link_facts *worst, size_t count, double bytes) {
    double others = (double)count - 1;
    return fmin(crossing_seconds(worst, bytes * others),
                2 * crossing_seconds(worst, bytes * others / (double)count));
}

static struct link_facts worst_link_among(const struct problem *problem, const struct placement *placement) {
    struct link_facts worst = {.bytes_per_second = INFINITY};
    for (size_t i = 0; i < placement->count; i++) {
        for (size_t j = 0; j < i; j++) {
            const struct link_facts *link =
                &problem->measurements->links[placement->stages[i].device][placement->stages[j].device];
            worst.seconds = fmax(worst.seconds, link->seconds);
            worst.bytes_per_second = fmin(worst.bytes_per_second, link->bytes_per_second);
        }
    }
    return worst;
}

// Adds one part of the model, of which each device does a slice while all wait for the slowest.
static void add_part(const struct problem *problem, const struct placement *placement, enum part part,
                     struct work work, struct estimate *estimate) {
    const struct model_shape *shape = problem->shape;
    double whole[PHASE_COUNT][MAX_DEVICES];
    for (size_t i = 0; i < placement->count; i++) {
        const struct device_facts *device = device_at(problem, placement, i);
        whole[PHASE_GENERATION][i] =
            work.read_bytes / device->bytes_per_second * crowded(problem, placement, i, PHASE_GENERATION);
        whole[PHASE_PROMPT][i] = micro_batch_seconds(problem, device, work) / (double)problem->micro_batch *
                                 crowded(problem, placement, i, PHASE_PROMPT);
    }
    for (size_t start = 0; start < MIN(placement->count, shape->layer_count); start++) {
        size_t layers = (shape->layer_count - start + placement->count - 1) / placement->count;
        double weight = (double)layers / shape->layer_count;
        double fractions[MAX_DEVICES];
        double slowest[PHASE_COUNT] = {0};
        cut(placement, shape->grains[part], start, fractions);
        for (size_t i = 0; i < placement->count; i++) {
            for (int phase = 0; phase < PHASE_COUNT; phase++)
                slowest[phase] = MAX(slowest[phase], fractions[i] * whole[phase][i]);
            // Each rank holds all of a tied head, although it reads only its slice.
            double held = part == PART_HEAD && shape->is_head_tied ? 1 : fractions[i];
            estimate->loads[i].weight_bytes += weight * held * work.stored_bytes;
            if (part == PART_ATTENTION)
                estimate->loads[i].cache_bytes += weight * fractions[i] * problem->footprint.cache_bytes;
        }
        estimate->seconds[PHASE_GENERATION] += weight * slowest[PHASE_GENERATION];
        if (part != PART_HEAD) estimate->seconds[PHASE_PROMPT] += weight * slowest[PHASE_PROMPT];
    }
}

static void estimate_by_tensor(const struct problem *problem, const struct placement *placement,
                               struct estimate *estimate) {
    const struct model_shape *shape = problem->shape;
    double activation_bytes = (double)shape->width * sizeof(float);
    double micro_batch = (double)problem->micro_batch;
    double fractions[MAX_DEVICES];
    cut(placement, shape->vocabulary, 0, fractions);
    double farthest = 0;
    double layer_seconds = 0;
    double sending = 0; // the client's own link may be the narrow one, so these add up
    double receiving = 0;
    for (size_t i = 0; i < placement->count; i++) {
        const struct link_facts *link = &problem->measurements->links[CLIENT][placement->stages[i].device];
        farthest = fmax(farthest, link->seconds);
        layer_seconds = fmax(layer_seconds, device_at(problem, placement, i)->layer_seconds);
        sending += activation_bytes / link->bytes_per_second;
        receiving += fractions[i] * (double)shape->vocabulary * sizeof(float) / link->bytes_per_second;
        estimate->loads[i] = (struct load){.compute_bytes = problem->footprint.last_compute_bytes};
    }
    struct link_facts worst = worst_link_among(problem, placement);
    double sums = 2.0 * shape->layer_count;
    estimate->seconds[PHASE_GENERATION] = CLIENT_SECONDS + 2 * farthest + sending + receiving +
                                          shape->layer_count * layer_seconds +
                                          sums * sum_seconds(&worst, placement->count, activation_bytes);
    estimate->seconds[PHASE_PROMPT] =
        sending + (2 * farthest + receiving) / (double)problem->batch +
        sums * sum_seconds(&worst, placement->count, activation_bytes * micro_batch) / micro_batch;
    struct work layers = model_work(shape, 0, shape->layer_count);
    struct work attention = {layers.stored_bytes * shape->stored_attention_fraction,
                             layers.read_bytes * shape->attention_fraction,
                             layers.multiply_adds * shape->attention_fraction};
    struct work feed_forward = {layers.stored_bytes - attention.stored_bytes,
                                layers.read_bytes - attention.read_bytes,
                                layers.multiply_adds - attention.multiply_adds};
    add_part(problem, placement, PART_ATTENTION, attention, estimate);
    add_part(problem, placement, PART_FEED_FORWARD, feed_forward, estimate);
    add_part(problem, placement, PART_HEAD, model_work(shape, shape->layer_count, shape->layer_count + 1),
             estimate);
}

void cost_estimate(const struct problem *problem, const struct placement *placement,
                   struct estimate *estimate) {
    (placement->split == SPLIT_TENSOR ? estimate_by_tensor : estimate_by_layer)(problem, placement, estimate);
    estimate->missing_bytes = 0;
    for (size_t i = 0; i < placement->count; i++) {
        struct load *load = &estimate->loads[i];
        if (i == 0) load->companion_bytes = problem->footprint.companion_bytes;
        estimate->missing_bytes +=
            fmax(load_bytes(load) - problem->room_bytes[placement->stages[i].device], 0);
    }
}
