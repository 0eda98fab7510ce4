// The search against trying every placement, and the cost model against sums worked out by hand.
#include "../check.h"
#include "base/alloc.h"
#include "cluster/placement.h"

#include <math.h>

#define LAYERS 10
#define LAYER_BYTES 1e8
#define HEAD_BYTES 2e8

static struct model_shape shape;
static struct measurements measurements;

static void set_link(size_t from, size_t to, double seconds, double bytes_per_second) {
    measurements.links[from][to] = measurements.links[to][from] =
        (struct link_facts){.seconds = seconds, .bytes_per_second = bytes_per_second};
}

// Equal devices with room for everything, on links that cost next to nothing.
static struct problem plain_problem(size_t device_count) {
    shape = (struct model_shape){.layer_count = LAYERS,
                                 .width = 2500,
                                 .vocabulary = 25000,
                                 .attention_fraction = 0.25,
                                 .stored_attention_fraction = 0.25,
                                 .grains = {8, 32, 25000}};
    for (unsigned i = 1; i <= LAYERS + 1; i++) {
        double bytes = i <= LAYERS ? i * LAYER_BYTES : LAYERS * LAYER_BYTES + HEAD_BYTES;
        shape.before[i] = (struct work){bytes, bytes, 2 * bytes};
    }
    measurements = (struct measurements){.device_count = device_count};
    struct problem problem = {
        .shape = &shape,
        .measurements = &measurements,
        .footprint = {.cache_bytes = 1e8, .compute_bytes = 3e7, .last_compute_bytes = 1e8},
        .batch = 2048,
        .micro_batch = 512};
    for (size_t i = 0; i < device_count; i++) {
        measurements.devices[i] =
            (struct device_facts){.bytes_per_second = 2e10, .multiply_adds_per_second = 2e11};
        problem.room_bytes[i] = 1e10;
        set_link(i, CLIENT, 0, 1e15);
        for (size_t j = 0; j < i; j++) set_link(i, j, 0, 1e15);
    }
    return problem;
}

static struct candidate estimated(const struct problem *problem, struct placement placement) {
    struct candidate candidate = {.placement = placement};
    cost_estimate(problem, &placement, &candidate.estimate);
    return candidate;
}

static struct candidate best_of_all(const struct problem *problem) {
    struct candidate best = {0};
    for (enum split split = SPLIT_NONE; split <= SPLIT_TENSOR; split++) {
        struct candidate found = placement_search(problem, split);
        if (candidate_beats(&found, &best)) best = found;
    }
    return best;
}

#define CHECK_NEAR(value, expected)                                                                          \
    CHECK_THAT(fabs((value) / (expected) - 1) < 0.01, "%s is %g, not %g", #value, value, expected)

static void test_layers_add_up_with_their_links(void) {
    struct problem problem = plain_problem(2);
    measurements.devices[1].bytes_per_second = 1e10;
    set_link(0, 1, 0.005, 1e6);
    set_link(1, CLIENT, 0.002, 1e7);
    struct estimate estimate =
        estimated(&problem, (struct placement){SPLIT_LAYER, 2, {{0, 4}, {1, 7}}}).estimate;
    CHECK_NEAR(estimate.seconds[PHASE_GENERATION], 0.02 + (0.005 + 0.01) + 0.08 + (0.002 + 0.01));
    CHECK_NEAR(load_bytes(&estimate.loads[0]), 4e8 + 4e7 + 3e7);
    CHECK_NEAR(load_bytes(&estimate.loads[1]), 8e8 + 6e7 + 1e8);
}

// With 8 groups of heads, three devices get 2, 3 and 3.
static void test_a_tensor_split_waits_for_the_largest_slice(void) {
    struct problem problem = plain_problem(3);
    set_link(0, 2, 0.001, 1e15);
    struct placement even = {SPLIT_TENSOR, 3, {{0, 1}, {1, 1}, {2, 1}}};
    double bytes = 2.5e8 * 3 / 8 + 7.5e8 * 11 / 32 + 2e8 / 3;
    CHECK_NEAR(estimated(&problem, even).estimate.seconds[PHASE_GENERATION], bytes / 2e10 + 20 * 0.001);
    double shared = estimated(&problem, even).estimate.loads[0].weight_bytes;
    shape.is_head_tied = true;
    CHECK_NEAR(estimated(&problem, even).estimate.loads[0].weight_bytes - shared, HEAD_BYTES * 2 / 3);
}

static void test_plain_cases(void) {
    struct problem problem = plain_problem(4);
    struct placement chosen = best_of_all(&problem).placement;
    CHECK(chosen.split == SPLIT_TENSOR && chosen.count == 4);
    for (size_t i = 0; i <= 2; i++) set_link(i, 3, 0.01, 1e8);
    chosen = best_of_all(&problem).placement;
    CHECK(chosen.split == SPLIT_TENSOR && chosen.count == 3);
    for (size_t i = 0; i < chosen.count; i++) CHECK(chosen.stages[i].device != 3);

    // The logits avoid the narrow link.
    problem = plain_problem(2);
    set_link(0, 1, 0.005, 1e6);
    set_link(1, CLIENT, 0.005, 1e6);
    CHECK(best_of_all(&problem).placement.count == 1);
    problem.room_bytes[0] = problem.room_bytes[1] = 1e9;
    chosen = best_of_all(&problem).placement;
    CHECK(chosen.split == SPLIT_LAYER && chosen.stages[1].device == 0);
    problem.room_bytes[0] = 3e8;
    struct candidate nearest = best_of_all(&problem);
    CHECK(!candidate_fits(&nearest));
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as there are devices
static void try_all(const struct problem *problem, struct placement placement, unsigned left, uint32_t used,
                    struct candidate *best) {
    if (!left) {
        struct candidate candidate = estimated(problem, placement);
        if (candidate_beats(&candidate, best)) *best = candidate;
        return;
    }
    placement.count++;
    // Order does not matter by tensor.
    for (unsigned device = 0; device < measurements.device_count; device++) {
        if (placement.split == SPLIT_TENSOR ? used >> device : used >> device & 1) continue;
        for (unsigned share = 1; share <= left; share++) {
            placement.stages[placement.count - 1] = (struct stage){device, share};
            try_all(problem, placement, left - share, used | 1u << device, best);
        }
    }
}

static double random_scale(uint64_t *seed, double low, double high) {
    return low * pow(high / low, (random_float(seed) + 1) / 2);
}

static void test_the_search_is_near_the_best(void) {
    uint64_t seed = 1;
    int fitting = 0;
    for (int trial = 0; trial < 300; trial++) {
        struct problem problem = plain_problem((size_t)random_between(&seed, 2, 4));
        double slowest = random_scale(&seed, 5e-5, 1e-2);
        for (size_t i = 0; i < measurements.device_count; i++) {
            measurements.devices[i].bytes_per_second = random_scale(&seed, 1e10, 1e11);
            measurements.devices[i].multiply_adds_per_second = random_scale(&seed, 1e11, 2e12);
            problem.room_bytes[i] = random_scale(&seed, 2e8, 2e9);
            for (size_t j = 0; j <= i; j++)
                set_link(i, j == i ? CLIENT : j, random_scale(&seed, 2e-5, slowest),
                         random_scale(&seed, 1e7, 3e9));
        }
        struct candidate best = {0};
        try_all(&problem, (struct placement){.split = SPLIT_LAYER}, LAYERS + 1, 0, &best);
        try_all(&problem, (struct placement){.split = SPLIT_TENSOR}, 16, 0, &best);
        if (!candidate_fits(&best)) continue;
        fitting++;
        struct candidate found = best_of_all(&problem);
        CHECK_THAT(candidate_fits(&found), "trial %d: nothing that fits was found", trial);
        double excess = candidate_score(&found) / candidate_score(&best) - 1;
        CHECK_THAT(excess < 0.03, "trial %d: %.1f%% slower than the best", trial, 100 * excess);
    }
    CHECK(fitting > 100);
}

int main(void) {
    test_layers_add_up_with_their_links();
    test_a_tensor_split_waits_for_the_largest_slice();
    test_plain_cases();
    test_the_search_is_near_the_best();
    return 0;
}
