#include "cluster/plan_sizes.h"

#include "base/alloc.h"
#include "cluster/plan_command.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define LEAST_CONTEXT 4096 // for each sequence, as in llama.cpp's own fitting

// llama-fit-params cannot be told that slots share one cache. Such a cache needs the compute buffers of a
// single slot and the state of them all, so both are asked for.
struct inquiry {
    size_t count;
    struct question questions[2];
};

static void inquiry_start(struct inquiry *inquiry, const struct plan *plan, const char *path,
                          const struct placement *placement, uint64_t context) {
    const struct server_options *options = &plan->order->options;
    struct seating seating = seating_of(&plan->fleet, placement, false);
    inquiry->count =
        options->is_cache_unified && options->slots > 1 && placement->split != SPLIT_TENSOR ? 2 : 1;
    for (size_t i = 0; i < inquiry->count; i++) {
        struct words arguments = {0};
        words_add_all(&arguments, (const char *[]){"-m", path, NULL});
        seating_add_flags(&seating, placement, MAX_MODEL_LAYERS, &arguments);
        static const char *const names[] = {"-c", "-np", "-b", "-ub"};
        uint64_t values[] = {context, i ? 1 : options->slots, options->batch, options->micro_batch};
        for (size_t j = 0; j < COUNT_OF(names); j++) {
            words_add(&arguments, "%s", names[j]);
            words_add(&arguments, "%" PRIu64, values[j]);
        }
        words_add_all(&arguments, options->sizing.arguments);
        question_start(&inquiry->questions[i], &seating.members, &arguments);
        words_free(&arguments);
    }
}

static status inquiry_finish(struct inquiry *inquiry, struct sizes *sizes, struct error *error) {
    status result = question_finish(&inquiry->questions[0], sizes, error);
    if (inquiry->count == 1) return result;
    struct sizes single;
    TRY(question_finish(&inquiry->questions[1], &single, error));
    TRY(result);
    for (size_t i = 0; i < sizes->device_count; i++)
        sizes->devices[i].compute_bytes =
            fmax(sizes->devices[i].compute_bytes, single.devices[i].compute_bytes);
    sizes->host.compute_bytes = fmax(sizes->host.compute_bytes, single.host.compute_bytes);
    return STATUS_OK;
}

// One device with the head and, if there is one, one without. A session starts sooner on a CPU.
static struct placement trial_placement(const struct plan *plan) {
    const struct measurements *measurements = plan->problem.measurements;
    struct placement placement = {.split = SPLIT_LAYER};
    for (int wants_cpu = 1; wants_cpu >= 0; wants_cpu--) {
        for (unsigned i = 0; i < measurements->device_count && placement.count < 2; i++) {
            const struct device_facts *device = &measurements->devices[i];
            if (device->bytes_per_second > 0 && device->description.is_cpu == wants_cpu)
                placement.stages[placement.count++] = (struct stage){i, 1};
        }
    }
    return placement;
}

static void choose_contexts(const struct order *order, uint64_t contexts[2]) {
    const struct server_options *options = &order->options;
    uint64_t trained = order->shape.trained_context ? order->shape.trained_context : LEAST_CONTEXT;
    uint64_t least = MIN(trained, LEAST_CONTEXT) * (options->is_cache_unified ? 1 : options->slots);
    contexts[0] = !options->has_context ? least : options->context ? options->context : trained;
    contexts[1] = options->has_context ? contexts[0] : MAX(trained, least);
}

// Asks at both contexts at once.
static status sizes_at_both(const struct plan *plan, const char *path, const struct placement *placement,
                            const uint64_t contexts[2], struct sizes sizes[2], struct error *error) {
    struct inquiry inquiries[2];
    bool differ = contexts[0] != contexts[1];
    inquiry_start(&inquiries[0], plan, path, placement, contexts[0]);
    if (differ) inquiry_start(&inquiries[1], plan, path, placement, contexts[1]);
    status result = inquiry_finish(&inquiries[0], &sizes[0], error);
    if (result == STATUS_OK) sizes[1] = sizes[0];
    status other = differ ? inquiry_finish(&inquiries[1], &sizes[1], error) : STATUS_OK;
    if (other != STATUS_OK) result = other;
    if (result == STATUS_UNSUPPORTED) error_format(error, "llama.cpp refuses %s: %s", path, error->text);
    TRY(result);
    if (sizes[0].device_count == placement->count && sizes[1].device_count == placement->count)
        return STATUS_OK;
    return FAIL(error, STATUS_SYSTEM, "llama-fit-params did not use the devices that it was given");
}

static status add_companions(const struct plan *plan, struct placement trial, struct footprints *footprints,
                             struct error *error) {
    const struct order *order = plan->order;
    struct sizes sizes[2] = {0};
    trial.count = 1;
    if (*order->draft_path)
        TRY(sizes_at_both(plan, order->draft_path, &trial, footprints->contexts, sizes, error));
    for (int i = 0; i < 2; i++) {
        const struct device_sizes *draft = &sizes[i].devices[0];
        // Nothing tells the size of a projector's compute buffer, so it is taken to equal the weights.
        footprints->at[i].companion_bytes =
            draft->weight_bytes + draft->cache_bytes + draft->compute_bytes + 2 * order->projector_bytes;
    }
    return STATUS_OK;
}

// llama.cpp 9222 lists these as unfit for a tensor split, but looks at its list before it knows the devices,
// and so goes ahead.
static bool is_barred_from_tensor_split(const char *architecture) {
    static const char *const barred[] = {
        "bitnet",         "deepseek2", "falcon-h1",   "gemma3n",  "glm-dsa", "granitehybrid",
        "grok",           "jamba",     "kimi-linear", "lfm2",     "lfm2moe", "mamba",
        "mamba2",         "minicpm3",  "minimax-m2",  "mistral4", "mpt",     "nemotron_h",
        "nemotron_h_moe", "olmo2",     "olmoe",       "plamo2",   "t5"};
    for (size_t i = 0; i < COUNT_OF(barred); i++) {
        if (strcmp(architecture, barred[i]) == 0) return true;
    }
    return false;
}

status footprints_find(struct plan *plan, struct footprints *footprints, struct error *error) {
    const struct order *order = plan->order;
    *footprints = (struct footprints){0};
    choose_contexts(order, footprints->contexts);
    struct placement trial = trial_placement(plan);
    struct placement by_tensor = trial;
    by_tensor.split = SPLIT_TENSOR;
    bool is_barred = is_barred_from_tensor_split(order->shape.architecture);
    bool asks = trial.count > 1 && !is_barred;
    struct inquiry permission;
    if (asks) inquiry_start(&permission, plan, order->shape.path, &by_tensor, footprints->contexts[0]);
    struct sizes sizes[2];
    status result = sizes_at_both(plan, order->shape.path, &trial, footprints->contexts, sizes, error);
    struct sizes unused;
    if (is_barred) {
        error_format(&plan->tensor_refusal, "it is not implemented for architecture '%s'",
                     order->shape.architecture);
    } else if (!asks || inquiry_finish(&permission, &unused, &plan->tensor_refusal) == STATUS_OK) {
        plan->tensor_refusal = (struct error){""};
    }
    TRY(result);
    for (int i = 0; i < 2; i++) {
        struct footprint *footprint = &footprints->at[i];
        for (size_t j = 0; j < trial.count; j++) footprint->cache_bytes += sizes[i].devices[j].cache_bytes;
        footprint->compute_bytes = sizes[i].devices[0].compute_bytes;
        footprint->last_compute_bytes = sizes[i].devices[trial.count - 1].compute_bytes;
        footprint->host_bytes = sizes[i].host.cache_bytes + sizes[i].host.compute_bytes;
    }
    return add_companions(plan, trial, footprints, error);
}

struct footprint footprints_between(const struct footprints *footprints, uint64_t context) {
    const struct footprint *low = &footprints->at[0];
    const struct footprint *high = &footprints->at[1];
    uint64_t span = footprints->contexts[1] - footprints->contexts[0];
    double part = span ? (double)(context - footprints->contexts[0]) / (double)span : 0;
#define BETWEEN(field) .field = (low->field + part * (high->field - low->field))
    return (struct footprint){BETWEEN(cache_bytes), BETWEEN(compute_bytes), BETWEEN(last_compute_bytes),
                              BETWEEN(companion_bytes), BETWEEN(host_bytes)};
#undef BETWEEN
}

status sizes_of_plan(const struct plan *plan, struct sizes *sizes, struct error *error) {
    struct inquiry inquiry;
    inquiry_start(&inquiry, plan, plan->order->shape.path, &plan->chosen.placement, plan->context);
    return inquiry_finish(&inquiry, sizes, error);
}
