#include "cluster/plan_command.h"

#include "base/alloc.h"

#include <inttypes.h>
#include <string.h>

static size_t devices_of(const struct measurements *measurements, size_t worker, size_t end) {
    size_t count = 0;
    for (size_t i = 0; i < end; i++) count += measurements->devices[i].worker == worker;
    return count;
}

struct seating seating_of(const struct fleet *fleet, const struct placement *placement, bool for_user) {
    const struct measurements *measurements = &fleet->measuring.measurements;
    struct seating seating = {0};
    size_t first_rank[MAX_DEVICES] = {0};
    bool is_seated[MAX_DEVICES] = {false};
    size_t rank_count = 0;
    for (int wants_own = 0; wants_own < 2; wants_own++) {
        for (size_t i = 0; i < placement->count; i++) {
            unsigned index = placement->stages[i].device;
            const struct device_facts *device = &measurements->devices[index];
            size_t worker = device->worker;
            bool is_own = fleet_started(fleet, worker);
            if (is_own != wants_own) continue;
            if (is_own && for_user && !device->description.is_cpu) {
                snprintf(seating.names[i], sizeof seating.names[i], "%s", device->description.name);
                continue;
            }
            if (!is_seated[worker]) {
                is_seated[worker] = true;
                first_rank[worker] = rank_count;
                rank_count += devices_of(measurements, worker, measurements->device_count);
                if (is_own && for_user) {
                    seating.needs_local_worker = true;
                } else {
                    seating.members.addresses[seating.members.count++] =
                        fleet->measuring.members.addresses[worker];
                }
            }
            snprintf(seating.names[i], sizeof seating.names[i], "RPC%zu",
                     first_rank[worker] + devices_of(measurements, worker, index));
        }
    }
    return seating;
}

void seating_add_flags(const struct seating *seating, const struct placement *placement, unsigned layer_count,
                       struct words *words) {
    char devices[sizeof seating->names];
    char shares[MAX_DEVICES * 12];
    size_t devices_length = 0;
    size_t shares_length = 0;
    for (size_t i = 0; i < placement->count; i++) {
        const char *comma = i ? "," : "";
        devices_length += (size_t)snprintf(devices + devices_length, sizeof devices - devices_length, "%s%s",
                                           comma, seating->names[i]);
        shares_length += (size_t)snprintf(shares + shares_length, sizeof shares - shares_length, "%s%u",
                                          comma, placement->stages[i].share);
    }
    words_add_all(words, (const char *[]){"-dev", devices, NULL});
    if (placement->count > 1)
        words_add_all(words, (const char *[]){"-sm", split_names[placement->split], "-ts", shares, NULL});
    words_add(words, "-ngl");
    words_add(words, "%u", layer_count + 1);
}

void plan_add_server(const struct plan *plan, const struct seating *seating, struct words *words) {
    const struct order *order = plan->order;
    words_add_all(words, (const char *[]){"llama-server", order->is_from_hub ? "-hf" : "-m",
                                          order->is_from_hub ? order->model : order->shape.path, NULL});
    seating_add_flags(seating, &plan->chosen.placement, order->shape.layer_count, words);
    words_add_all(words, (const char *[]){"-fit", "off", NULL});
    if (!order->options.has_context) {
        words_add(words, "-c");
        words_add(words, "%" PRIu64, plan->context);
    }
    if (*order->draft_path) words_add_all(words, (const char *[]){"-devd", seating->names[0], NULL});
    // One that comes with the model has no room in the plan.
    if (order->is_from_hub && !order->options.projector) words_add(words, "--no-mmproj-offload");
    words_add_all(words, order->options.arguments);
}

void plan_add_equivalent(const struct plan *plan, struct words *words) {
    struct seating seating = seating_of(&plan->fleet, &plan->chosen.placement, true);
    if (plan->order->options.projector) {
        words_add(words, "env");
        words_add(words, PROJECTOR_VARIABLE "=%s", seating.names[0]);
    }
    struct members_text members = members_format(&seating.members);
    words_add_all(words, (const char *[]){"caravan", "run", "--rpc", members.text, NULL});
    if (seating.needs_local_worker) words_add_all(words, (const char *[]){"--local", "1", NULL});
    words_add(words, "--");
    size_t first = words->count;
    plan_add_server(plan, &seating, words);
    // The command is printed, often into a log.
    static const char *const secrets[] = {"--api-key", "--api_key", "-hft", "--hf-token", "--hf_token"};
    for (size_t i = first; i + 1 < words->count; i++) {
        for (size_t j = 0; j < COUNT_OF(secrets); j++) {
            if (strcmp(words->items[i], secrets[j]) == 0) words_replace(words, i + 1, "SECRET");
        }
    }
}
