// There are too many orders and ratios to try them all, so this climbs from a few likely starts.
#include "cluster/placement.h"

#include "base/alloc.h"

#include <math.h>
#include <string.h>

#define PROMPT_WEIGHT 0.5
#define DEVICE_SURCHARGE 0.015
#define UNEVEN_SURCHARGE                                                                                     \
    0.025 // so that noise in the measurements does not tilt a tensor split of equal devices

// Of each device, when a tensor split is even.
#define EVEN_SHARE 24

struct search {
    const struct problem *problem;
    size_t usable_count;
    unsigned usable[MAX_DEVICES];
    struct candidate best;
    bool improved;
};

double candidate_score(const struct candidate *candidate) {
    const double *seconds = candidate->estimate.seconds;
    const struct placement *placement = &candidate->placement;
    bool is_uneven = false;
    for (size_t i = 1; i < placement->count && placement->split == SPLIT_TENSOR; i++)
        is_uneven |= placement->stages[i].share != placement->stages[0].share;
    return (seconds[PHASE_GENERATION] + PROMPT_WEIGHT * seconds[PHASE_PROMPT]) *
           (1 + DEVICE_SURCHARGE * (double)(placement->count - 1) + UNEVEN_SURCHARGE * is_uneven);
}

bool candidate_beats(const struct candidate *candidate, const struct candidate *rival) {
    if (!candidate->placement.count || !rival->placement.count) return candidate->placement.count > 0;
    double missing = ceil(candidate->estimate.missing_bytes);
    double rival_missing = ceil(rival->estimate.missing_bytes);
    if (missing != rival_missing) return missing < rival_missing;
    return candidate_score(candidate) < candidate_score(rival);
}

static void consider(struct search *search, const struct placement *placement) {
    struct candidate candidate;
    candidate.placement = *placement;
    cost_estimate(search->problem, placement, &candidate.estimate);
    if (!candidate_beats(&candidate, &search->best)) return;
    search->best = candidate;
    search->improved = true;
}

static const struct device_facts *facts_of(const struct search *search, struct stage stage) {
    return &search->problem->measurements->devices[stage.device];
}

// About how many shares each stage has the memory for, if all layers are alike.
static void find_capacities(const struct problem *problem, const struct placement *placement, unsigned total,
                            double *capacities) {
    const struct model_shape *shape = problem->shape;
    const struct footprint *footprint = &problem->footprint;
    double layers_bytes = model_work(shape, 0, shape->layer_count).stored_bytes + footprint->cache_bytes;
    double head_bytes = model_work(shape, shape->layer_count, shape->layer_count + 1).stored_bytes;
    for (size_t i = 0; i < placement->count; i++) {
        double room = problem->room_bytes[placement->stages[i].device] - (i ? 0 : footprint->companion_bytes);
        if (placement->split == SPLIT_TENSOR) {
            double whole_bytes = shape->is_head_tied ? head_bytes : 0;
            room -= footprint->last_compute_bytes + whole_bytes;
            capacities[i] = room / (layers_bytes + head_bytes - whole_bytes) * total;
        } else if (i + 1 < placement->count) {
            capacities[i] = (room - footprint->compute_bytes) / layers_bytes * shape->layer_count;
        } else {
            room -= footprint->last_compute_bytes + head_bytes;
            capacities[i] = 1 + room / layers_bytes * shape->layer_count;
        }
    }
}

enum dealing { DEAL_EVENLY, DEAL_BY_SPEED, DEAL_TO_FASTEST, DEALING_COUNT };

// Deals out the shares one at a time, to stages that have room for as long as there are any.
static void deal(const struct search *search, struct placement *placement, enum dealing dealing) {
    bool by_tensor = placement->split == SPLIT_TENSOR;
    unsigned total = by_tensor ? EVEN_SHARE * placement->count : search->problem->shape->layer_count + 1;
    double capacities[MAX_DEVICES];
    find_capacities(search->problem, placement, total, capacities);
    struct stage *stages = placement->stages;
    for (size_t i = 0; i < placement->count; i++) stages[i].share = 1;
    for (size_t dealt = placement->count; dealt < total; dealt++) {
        size_t chosen = 0;
        double lowest = INFINITY;
        for (size_t i = 0; i < placement->count; i++) {
            double next = stages[i].share + 1;
            double seconds = 1 / facts_of(search, stages[i])->bytes_per_second;
            double price = dealing == DEAL_EVENLY     ? next
                           : dealing == DEAL_BY_SPEED ? next * seconds
                                                      : seconds;
            if (next > capacities[i]) price = total + 1 + next - capacities[i];
            if (price >= lowest) continue;
            lowest = price;
            chosen = i;
        }
        stages[chosen].share++;
    }
}

static void consider_devices(struct search *search, struct placement placement) {
    bool by_tensor = placement.split == SPLIT_TENSOR;
    if (!by_tensor && placement.count > search->problem->shape->layer_count + 1) return;
    for (enum dealing dealing = 0; dealing < (by_tensor ? DEAL_TO_FASTEST : DEALING_COUNT); dealing++) {
        deal(search, &placement, dealing);
        consider(search, &placement);
    }
}

static void vary_shares(struct search *search) {
    const struct placement base = search->best.placement;
    for (size_t from = 0; from < base.count; from++) {
        for (size_t to = 0; to < base.count; to++) {
            for (unsigned moved = 1; to != from && moved < base.stages[from].share; moved *= 2) {
                struct placement varied = base;
                varied.stages[from].share -= moved;
                varied.stages[to].share += moved;
                consider(search, &varied);
            }
        }
    }
}

static struct placement without(struct placement placement, size_t place) {
    placement.count--;
    memmove(&placement.stages[place], &placement.stages[place + 1],
            (placement.count - place) * sizeof(struct stage));
    return placement;
}

// Order does not matter by tensor.
static void consider_inserting(struct search *search, const struct placement *base, unsigned device) {
    for (size_t place = base->split == SPLIT_TENSOR ? base->count : 0; place <= base->count; place++) {
        struct placement varied = *base;
        memmove(&varied.stages[place + 1], &varied.stages[place],
                (varied.count++ - place) * sizeof(struct stage));
        varied.stages[place].device = device;
        consider_devices(search, varied);
    }
}

// Adds a device, drops one, moves one, or puts one in another's place.
static void vary_devices(struct search *search) {
    const struct placement base = search->best.placement;
    uint32_t used = 0;
    for (size_t i = 0; i < base.count; i++) {
        used |= 1u << base.stages[i].device;
        struct placement fewer = without(base, i);
        if (fewer.count > 1) consider_devices(search, fewer);
        consider_inserting(search, &fewer, base.stages[i].device);
    }
    for (size_t i = 0; i < search->usable_count; i++) {
        unsigned device = search->usable[i];
        if (used >> device & 1) continue;
        consider_inserting(search, &base, device);
        for (size_t place = 0; place < base.count; place++) {
            struct placement varied = base;
            varied.stages[place].device = device;
            consider_devices(search, varied);
        }
    }
}

static void climb(struct search *search) {
    do {
        search->improved = false;
        vary_shares(search);
        if (!search->improved) vary_devices(search);
    } while (search->improved);
}

enum merit { MERIT_SPEED, MERIT_ROOM, MERIT_LINK, MERIT_COUNT };

static double merit_of(const struct problem *problem, unsigned device, enum merit merit) {
    if (merit == MERIT_SPEED) return problem->measurements->devices[device].bytes_per_second;
    if (merit == MERIT_ROOM) return problem->room_bytes[device];
    return problem->measurements->links[CLIENT][device].bytes_per_second;
}

// The `count` best devices, with the very best last, where the head is.
static struct placement leaders(const struct search *search, enum split split, enum merit merit,
                                size_t count) {
    struct placement placement = {.split = split, .count = count};
    for (size_t i = 0; i < search->usable_count; i++) {
        double own = merit_of(search->problem, search->usable[i], merit);
        size_t rank = 0;
        for (size_t j = 0; j < search->usable_count; j++) {
            double other = merit_of(search->problem, search->usable[j], merit);
            rank += other > own || (other == own && j < i);
        }
        if (rank < count) placement.stages[count - 1 - rank].device = search->usable[i];
    }
    return placement;
}

struct candidate placement_search(const struct problem *problem, enum split split) {
    struct search search = {.problem = problem};
    for (unsigned device = 0; device < problem->measurements->device_count; device++) {
        if (problem->measurements->devices[device].bytes_per_second > 0)
            search.usable[search.usable_count++] = device;
    }
    if (split == SPLIT_NONE) {
        for (size_t i = 0; i < search.usable_count; i++)
            consider_inserting(&search, &(struct placement){.split = split}, search.usable[i]);
        return search.best;
    }
    struct candidate best = {0};
    for (enum merit merit = 0; merit < MERIT_COUNT; merit++) {
        for (size_t count = search.usable_count; count >= 2; count = count * 3 / 4) {
            search.best = (struct candidate){0};
            consider_devices(&search, leaders(&search, split, merit, count));
            if (search.best.placement.count) climb(&search);
            if (candidate_beats(&search.best, &best)) best = search.best;
        }
    }
    return best;
}
