#include "cluster/plan.h"

#include "base/alloc.h"
#include "base/host.h"
#include "cluster/plan_sizes.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

#define CONTEXT_STEP 256
#define CLIENT_BYTES (256.0 * MIB) // llama-server's own, besides its buffers
#define MAX_CORRECTIONS 12

status order_locate(struct order *order, struct error *error) {
    const struct server_options *options = &order->options;
    char path[PATH_MAX];
    TRY(model_locate(order->model, options->fetching.arguments, path, &order->is_from_hub, error));
    TRY(model_shape_read(path, &order->shape, error));
    if (options->offloaded_layers <= order->shape.layer_count) {
        return FAIL(error, STATUS_INVALID,
                    "-ngl %" PRIu64
                    " keeps layers off the workers, but a plan places all %u; leave it out, or "
                    "place the model yourself with `caravan run -- llama-server`",
                    options->offloaded_layers, order->shape.layer_count + 1);
    }
    bool is_from_hub = false;
    if (options->draft)
        TRY(model_locate(options->draft, (const char *[]){NULL}, order->draft_path, &is_from_hub, error));
    struct stat facts = {0};
    if (options->projector && stat(options->projector, &facts)) {
        return FAIL(error, STATUS_INVALID, "cannot read %s: %s", options->projector, strerror(errno));
    }
    order->projector_bytes = (double)facts.st_size;
    return STATUS_OK;
}

// A GPU's driver takes memory of its own for large products, and this machine's RAM must also hold llama.cpp.
static void find_room(struct plan *plan) {
    const struct measurements *measurements = plan->problem.measurements;
    double ram_bytes =
        (double)host_memory_read().available_bytes - CLIENT_BYTES - plan->problem.footprint.host_bytes;
    for (int wants_cpu = 0; wants_cpu < 2; wants_cpu++) {
        for (size_t i = 0; i < measurements->device_count; i++) {
            const struct device_facts *device = &measurements->devices[i];
            if (device->description.is_cpu != wants_cpu) continue;
            double room = device->bytes_per_second > 0 ? device->free_bytes : 0;
            room -= wants_cpu ? room / 50 : fmin(room / 4, 384.0 * MIB);
            if (device->is_on_this_machine && (wants_cpu || device->shares_ram)) {
                room = fmax(fmin(room, ram_bytes), 0);
                if (device->shares_ram) ram_bytes -= room;
            }
            plan->problem.room_bytes[i] = room;
        }
    }
}

static status refuse(const struct plan *plan, const double *room_bytes, struct error *error) {
    const struct problem *problem = &plan->problem;
    const struct candidate *nearest = &plan->chosen;
    struct load needed = {0};
    for (size_t i = 0; i < nearest->placement.count; i++) {
        const struct load *load = &nearest->estimate.loads[i];
        needed.weight_bytes += load->weight_bytes + load->companion_bytes;
        needed.cache_bytes += load->cache_bytes;
        needed.compute_bytes += load->compute_bytes;
    }
    double available = 0;
    for (size_t i = 0; i < problem->measurements->device_count; i++) available += room_bytes[i];
    error_format(error,
                 "the model does not fit: it needs %.0f MiB (%.0f of weights, %.0f of KV cache for %" PRIu64
                 " tokens, %.0f of compute buffers) and %.0f MiB are available",
                 load_bytes(&needed) / MIB, needed.weight_bytes / MIB, needed.cache_bytes / MIB,
                 plan->context, needed.compute_bytes / MIB, available / MIB);
    if (load_bytes(&needed) <= available) {
        error_format(error, "%s, but in such pieces that the nearest placement lacks %.0f MiB", error->text,
                     ceil(nearest->estimate.missing_bytes / MIB));
    }
    return FAIL(error, STATUS_NO_MEMORY,
                "%s; add a worker, take a smaller quantisation, or lower -c or -ub after `--`", error->text);
}

static status choose(struct plan *plan, struct error *error) {
    const struct order *order = plan->order;
    enum split wanted = order->options.split;
    plan->chosen = (struct candidate){0};
    for (enum split split = SPLIT_NONE; split <= SPLIT_TENSOR; split++) {
        struct candidate *best = &plan->best_of[split];
        bool is_refused = split == SPLIT_TENSOR && *plan->tensor_refusal.text;
        *best = is_refused ? (struct candidate){0} : placement_search(&plan->problem, split);
        // A draft model would be split by tensor too.
        bool is_allowed =
            wanted == SPLIT_ANY ? split != SPLIT_TENSOR || !*order->draft_path : split == wanted;
        is_allowed |= wanted == SPLIT_LAYER && split == SPLIT_NONE;
        if (is_allowed && candidate_beats(best, &plan->chosen)) plan->chosen = *best;
    }
    if (plan->chosen.placement.count) return STATUS_OK;
    if (!*plan->tensor_refusal.text) return FAIL(error, STATUS_UNSUPPORTED, "-sm tensor needs two devices");
    return FAIL(error, STATUS_UNSUPPORTED, "llama.cpp refuses -sm tensor here: %s",
                plan->tensor_refusal.text);
}

// Takes the longest context, up to `limit`, that leaves each device half of its spare memory, or a GPU 1 GiB.
static void lengthen_context(struct plan *plan, const struct footprints *footprints, uint64_t limit) {
    struct problem problem = plan->problem;
    const struct placement *placement = &plan->chosen.placement;
    struct estimate *estimate = &plan->chosen.estimate;
    cost_estimate(&problem, placement, estimate);
    for (size_t i = 0; i < placement->count; i++) {
        unsigned device = placement->stages[i].device;
        double kept = (problem.room_bytes[device] - load_bytes(&estimate->loads[i])) / 2;
        const struct device_facts *facts = &problem.measurements->devices[device];
        if (facts->has_vram_budget) limit = 0; // its cache would take the place of experts
        problem.room_bytes[device] -= facts->description.is_cpu ? kept : fmin(kept, 1024.0 * MIB);
    }
    uint64_t least = footprints->contexts[0];
    for (plan->context = MAX(limit, least);;
         plan->context = MAX((plan->context - 1) / CONTEXT_STEP * CONTEXT_STEP, least)) {
        problem.footprint = footprints_between(footprints, plan->context);
        cost_estimate(&problem, placement, estimate);
        if (estimate->missing_bytes == 0 || plan->context == least) break;
    }
    estimate->missing_bytes = 0;
}

// The search starts by taking all layers' caches to be alike. This spreads what a stage turned out to have
// more or less over its layers, and charges its device for anything else that was overlooked.
static void learn(struct problem *problem, const struct candidate *expected, const struct load *told,
                  const double *room_bytes) {
    unsigned layer = 0;
    double skew = 0;
    for (size_t i = 0; i < expected->placement.count; i++) {
        const struct stage *stage = &expected->placement.stages[i];
        const struct load *load = &expected->estimate.loads[i];
        unsigned layers = MIN(stage->share, problem->shape->layer_count - layer);
        double cache_bytes = told[i].cache_bytes - load->cache_bytes;
        for (unsigned step = 0; step < layers; step++) {
            skew += cache_bytes / layers;
            problem->cache_skew_before[++layer] += skew;
        }
        if (load_bytes(&told[i]) <= room_bytes[stage->device]) continue;
        double other_bytes = load_bytes(&told[i]) - load_bytes(load) - (layers ? cache_bytes : 0);
        problem->room_bytes[stage->device] =
            fmin(problem->room_bytes[stage->device], room_bytes[stage->device] - other_bytes);
    }
}

// llama.cpp has the last word on sizes. Of a tensor split it tells only their sum, which is known.
static status check_sizes(const struct plan *plan, const double *room_bytes, struct load *told, bool *fits,
                          struct error *error) {
    const struct candidate *chosen = &plan->chosen;
    memcpy(told, chosen->estimate.loads, sizeof chosen->estimate.loads);
    *fits = true;
    if (chosen->placement.split == SPLIT_TENSOR) return STATUS_OK;
    struct sizes sizes;
    TRY(sizes_of_plan(plan, &sizes, error));
    for (size_t i = 0; i < MIN(chosen->placement.count, sizes.device_count); i++) {
        const struct device_sizes *row = &sizes.devices[i];
        told[i] =
            (struct load){row->weight_bytes, row->cache_bytes, row->compute_bytes, told[i].companion_bytes};
        *fits &= load_bytes(&told[i]) <= room_bytes[chosen->placement.stages[i].device];
    }
    return STATUS_OK;
}

static status settle(struct plan *plan, const struct footprints *footprints, struct error *error) {
    double room_bytes[MAX_DEVICES];
    memcpy(room_bytes, plan->problem.room_bytes, sizeof room_bytes);
    uint64_t limit = footprints->contexts[1];
    for (int attempt = 0; attempt < MAX_CORRECTIONS; attempt++) {
        plan->context = footprints->contexts[0];
        TRY(choose(plan, error));
        if (!candidate_fits(&plan->chosen)) return refuse(plan, room_bytes, error);
        lengthen_context(plan, footprints, limit);
        struct load told[MAX_DEVICES];
        bool fits = false;
        TRY(check_sizes(plan, room_bytes, told, &fits, error));
        if (fits) {
            memcpy(plan->chosen.estimate.loads, told, sizeof told);
            memcpy(plan->problem.room_bytes, room_bytes, sizeof room_bytes);
            return STATUS_OK;
        }
        if (plan->context == footprints->contexts[0]) {
            learn(&plan->problem, &plan->chosen, told, room_bytes);
        } else {
            limit = attempt < 2 ? plan->context / 2 / CONTEXT_STEP * CONTEXT_STEP : 0;
        }
    }
    return FAIL(
        error, STATUS_NO_MEMORY,
        "no placement was found that llama.cpp agrees would fit; add a worker, or lower -c after `--`");
}

static status check_any_usable(const struct plan *plan, struct error *error) {
    const struct measurements *measurements = plan->problem.measurements;
    double free_bytes = 0;
    for (size_t i = 0; i < measurements->device_count; i++) {
        if (measurements->devices[i].bytes_per_second > 0) return STATUS_OK;
        free_bytes += measurements->devices[i].free_bytes;
    }
    const struct model_shape *shape = &plan->order->shape;
    return FAIL(error, STATUS_NO_MEMORY,
                "the model does not fit: its weights alone need %.0f MiB, and %.0f MiB are available, on no "
                "device that could run one layer",
                model_work(shape, 0, shape->layer_count + 1).stored_bytes / MIB, free_bytes / MIB);
}

status plan_make(struct plan *plan, const struct order *order, enum absence absence, struct error *error) {
    const struct server_options *options = &order->options;
    struct measuring *measuring = &plan->fleet.measuring;
    plan->order = order;
    TRY(fleet_gather(&plan->fleet, order->rpc, order->uses_this_machine, absence, error));
    measuring->sample = order->shape.sample;
    measuring->layer_count = order->shape.layer_count;
    measuring->batch = options->batch;
    measuring->micro_batch = options->micro_batch;
    TRY(measurements_take(measuring, error));
    plan->problem = (struct problem){.shape = &order->shape,
                                     .measurements = &measuring->measurements,
                                     .batch = options->batch,
                                     .micro_batch = options->micro_batch};
    TRY(check_any_usable(plan, error));
    struct footprints footprints;
    TRY(footprints_find(plan, &footprints, error));
    plan->problem.footprint = footprints.at[0];
    find_room(plan);
    return settle(plan, &footprints, error);
}

void plan_release(struct plan *plan) {
    fleet_release(&plan->fleet);
}
