#include "cluster/plan_report.h"

#include "base/alloc.h"
#include "cluster/plan_command.h"
#include "worker/report.h"

static json_t *devices_of(const struct plan *plan) {
    const struct measurements *measurements = plan->problem.measurements;
    json_t *devices = json_array();
    for (unsigned i = 0; i < measurements->device_count; i++) {
        const struct device_facts *device = &measurements->devices[i];
        json_array_append_new(devices,
                              json_pack("{ss so so sI sI sf sf sf ss?}", "worker",
                                        fleet_worker_name(&plan->fleet, device->worker).text, "name",
                                        json_text(device->description.name), "description",
                                        json_text(device->description.description), "free_bytes",
                                        (json_int_t)device->free_bytes, "usable_bytes",
                                        (json_int_t)plan->problem.room_bytes[i], "bytes_per_second",
                                        device->bytes_per_second, "multiply_adds_per_second",
                                        device->multiply_adds_per_second, "layer_seconds",
                                        device->layer_seconds, "left_out", plan_reason_left_out(plan, i)));
    }
    return devices;
}

static json_t *links_of(const struct measurements *measurements) {
    json_t *links = json_array();
    for (size_t to = 0; to < measurements->device_count; to++) {
        for (size_t from = 0; from <= to; from++) {
            const struct link_facts *link = &measurements->links[from == to ? CLIENT : from][to];
            if (link->bytes_per_second == 0) continue;
            json_t *start = from == to ? json_null() : json_integer((json_int_t)from);
            json_array_append_new(links,
                                  json_pack("{so sI so sf sf}", "from", start, "to", (json_int_t)to,
                                            "transport", json_text(link->transport), "seconds", link->seconds,
                                            "bytes_per_second", link->bytes_per_second));
        }
    }
    return links;
}

static json_t *candidate_of(const struct candidate *candidate) {
    json_t *stages = json_array();
    for (size_t i = 0; i < candidate->placement.count; i++) {
        const struct stage *stage = &candidate->placement.stages[i];
        const struct load *load = &candidate->estimate.loads[i];
        json_array_append_new(
            stages, json_pack("{si si sI sI sI sI}", "device", (int)stage->device, "share", (int)stage->share,
                              "weight_bytes", (json_int_t)load->weight_bytes, "cache_bytes",
                              (json_int_t)load->cache_bytes, "compute_bytes", (json_int_t)load->compute_bytes,
                              "companion_bytes", (json_int_t)load->companion_bytes));
    }
    const double *seconds = candidate->estimate.seconds;
    return json_pack("{ss sb so sf sf}", "split", split_names[candidate->placement.split], "fits",
                     candidate_fits(candidate), "stages", stages, "generated_tokens_per_second",
                     1 / seconds[PHASE_GENERATION], "prompt_tokens_per_second", 1 / seconds[PHASE_PROMPT]);
}

void plan_print_json(const struct plan *plan, FILE *stream) {
    const struct model_shape *shape = &plan->order->shape;
    json_t *alternatives = json_array();
    for (enum split split = SPLIT_NONE; split <= SPLIT_TENSOR; split++) {
        if (split != plan->chosen.placement.split && plan->best_of[split].placement.count)
            json_array_append_new(alternatives, candidate_of(&plan->best_of[split]));
    }
    struct words words = {0};
    plan_add_equivalent(plan, &words);
    json_t *command = json_array();
    for (size_t i = 0; i < words.count; i++) json_array_append_new(command, json_text(words.items[i]));
    words_free(&words);
    json_t *model =
        json_pack("{so so si sI}", "path", json_text(shape->path), "architecture",
                  json_text(shape->architecture), "layers", (int)shape->layer_count, "weight_bytes",
                  (json_int_t)model_work(shape, 0, shape->layer_count + 1).stored_bytes);
    json_t *refusal = *plan->tensor_refusal.text ? json_text(plan->tensor_refusal.text) : json_null();
    json_t *whole =
        json_pack("{so so so so sI so so so}", "model", model, "devices", devices_of(plan), "links",
                  links_of(plan->problem.measurements), "placement", candidate_of(&plan->chosen), "context",
                  (json_int_t)plan->context, "alternatives", alternatives, "tensor_split_refusal", refusal,
                  "command", command);
    json_dumpf(whole, stream, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    fputc('\n', stream);
    json_decref(whole);
}
