#include "cluster/plan_report.h"

#include "base/alloc.h"
#include "base/parse.h"
#include "cluster/plan_command.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define BAR_WIDTH 32

struct label {
    char text[sizeof(struct address_text) + 64];
};

struct page {
    const struct plan *plan;
    const struct measurements *measurements;
    FILE *stream;
    struct label labels[MAX_DEVICES + 1];
    int label_width;
};

const char *plan_reason_left_out(const struct plan *plan, unsigned device) {
    const struct problem *problem = &plan->problem;
    const struct placement *placement = &plan->chosen.placement;
    for (size_t i = 0; i < placement->count; i++) {
        if (placement->stages[i].device == device) return NULL;
    }
    double least_bytes = model_work(problem->shape, 0, 1).stored_bytes + problem->footprint.compute_bytes;
    if (problem->measurements->devices[device].free_bytes < least_bytes) return "it has no room for a layer";
    if (problem->measurements->devices[device].bytes_per_second == 0)
        return "it cannot run this model's layers";
    return plan->order->options.split == SPLIT_NONE ? "-sm none takes one device" : "it would add no speed";
}

static void name_devices(struct page *page) {
    page->label_width = (int)strlen("Placement");
    for (size_t i = 0; i < page->measurements->device_count; i++) {
        const struct device_facts *device = &page->measurements->devices[i];
        struct label *label = &page->labels[i];
        int length =
            snprintf(label->text, sizeof label->text, "%s %s",
                     fleet_worker_name(&page->plan->fleet, device->worker).text, device->description.name);
        page->label_width = MAX(page->label_width, length);
        text_printable(label->text);
    }
    page->labels[CLIENT] = (struct label){"llama.cpp"};
}

static void print_model(const struct page *page) {
    const struct order *order = page->plan->order;
    const char *slash = strrchr(order->shape.path, '/');
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s", slash ? slash + 1 : order->shape.path);
    struct work work = model_work(&order->shape, 0, order->shape.layer_count + 1);
    fprintf(page->stream, "%s: %s, %u layers, %.0f MiB, of which a token reads %.0f\n", text_printable(name),
            order->shape.architecture, order->shape.layer_count, work.stored_bytes / MIB,
            work.read_bytes / MIB);
}

static void print_devices(const struct page *page) {
    fprintf(page->stream, "\n%-*s  %9s  %9s  %15s\n", page->label_width, "Device", "Free MiB", "Read GB/s",
            "G multiplies/s");
    for (size_t i = 0; i < page->measurements->device_count; i++) {
        const struct device_facts *device = &page->measurements->devices[i];
        struct device_description description = device->description;
        fprintf(page->stream, "%-*s  %9.0f  %9.1f  %15.0f  %s\n", page->label_width, page->labels[i].text,
                device->free_bytes / MIB, device->bytes_per_second / 1e9,
                device->multiply_adds_per_second / 1e9, text_printable(description.description));
    }
}

static void print_link(const struct page *page, size_t from, size_t to) {
    const struct link_facts *link = &page->measurements->links[from][to];
    if (link->bytes_per_second == 0) return;
    fprintf(page->stream, "%-*s  %-*s  %10.2f  %7.0f  %s\n", page->label_width, page->labels[from].text,
            page->label_width, page->labels[to].text, link->seconds * 1e3, link->bytes_per_second * 8 / 1e6,
            link->transport);
}

// Of the links between devices, which grow with the square of their count, only those that are used.
static void print_links(const struct page *page) {
    const struct placement *placement = &page->plan->chosen.placement;
    fprintf(page->stream, "\n%-*s  %-*s  %10s  %7s  %s\n", page->label_width, "Link", page->label_width, "",
            "One way ms", "Mbit/s", "Transport");
    for (size_t i = 0; i < page->measurements->device_count; i++) print_link(page, CLIENT, i);
    for (size_t i = 0; i < placement->count; i++) {
        size_t end = placement->split == SPLIT_TENSOR ? placement->count : MIN(i + 2, placement->count);
        for (size_t j = i + 1; j < end; j++)
            print_link(page, placement->stages[i].device, placement->stages[j].device);
    }
}

static void describe_share(const struct plan *plan, unsigned first, unsigned end, unsigned total, char *text,
                           size_t size) {
    unsigned layers = plan->order->shape.layer_count;
    const char *head = end > layers ? ", head" : "";
    unsigned last = MIN(end, layers) - 1;
    if (plan->chosen.placement.split == SPLIT_TENSOR) {
        snprintf(text, size, "%.0f%% of each layer", 100.0 * (end - first) / total);
    } else if (first == layers) {
        snprintf(text, size, "head");
    } else if (first == last) {
        snprintf(text, size, "layer %u%s", first, head);
    } else {
        snprintf(text, size, "layers %u-%u%s", first, last, head);
    }
}

static void print_placement(const struct page *page) {
    const struct plan *plan = page->plan;
    const struct placement *placement = &plan->chosen.placement;
    fprintf(page->stream, "\n%-*s  %-*s  %-19s  %s\n", page->label_width, "Placement", BAR_WIDTH + 2, "", "",
            "MiB: weights + KV cache + compute");
    unsigned total = 0;
    for (size_t i = 0; i < placement->count; i++) total += placement->stages[i].share;
    unsigned first = 0;
    for (size_t i = 0; i < placement->count; i++) {
        const struct load *load = &plan->chosen.estimate.loads[i];
        unsigned device = placement->stages[i].device;
        unsigned end = first + placement->stages[i].share;
        char bar[BAR_WIDTH + 1] = "";
        size_t left = first * BAR_WIDTH / total;
        memset(bar, '.', BAR_WIDTH);
        memset(bar + left, '#', MAX(end * BAR_WIDTH / total - left, 1));
        char share[48];
        describe_share(plan, first, end, total, share, sizeof share);
        fprintf(page->stream, "%-*s  [%s]  %-19s  %.0f + %.0f + %.0f", page->label_width,
                page->labels[device].text, bar, share, load->weight_bytes / MIB, load->cache_bytes / MIB,
                load->compute_bytes / MIB);
        if (load->companion_bytes > 0)
            fprintf(page->stream, " + %.0f for the draft or projector", load->companion_bytes / MIB);
        fputc('\n', page->stream);
        first = end;
    }
    for (unsigned i = 0; i < page->measurements->device_count; i++) {
        const char *reason = plan_reason_left_out(plan, i);
        if (reason)
            fprintf(page->stream, "%-*s  left out: %s\n", page->label_width, page->labels[i].text, reason);
    }
}

static void print_predictions(const struct page *page) {
    const struct plan *plan = page->plan;
    static const char *const kinds[] = {
        [SPLIT_NONE] = "on one device", [SPLIT_LAYER] = "split by layer", [SPLIT_TENSOR] = "split by tensor"};
    const double *seconds = plan->chosen.estimate.seconds;
    fprintf(page->stream,
            "\nPredicted, %s: %.1f tokens/s generating, %.0f on prompts; a context of %" PRIu64 " tokens\n",
            kinds[plan->chosen.placement.split], 1 / seconds[PHASE_GENERATION], 1 / seconds[PHASE_PROMPT],
            plan->context);
    for (enum split split = SPLIT_NONE; split <= SPLIT_TENSOR; split++) {
        const struct candidate *other = &plan->best_of[split];
        if (split == SPLIT_TENSOR && *plan->tensor_refusal.text) {
            struct error refusal = plan->tensor_refusal;
            fprintf(page->stream, "  %s, llama.cpp refuses: %s\n", kinds[split],
                    text_printable(refusal.text));
        } else if (split == plan->chosen.placement.split || !other->placement.count) {
            continue;
        } else if (candidate_fits(other)) {
            fprintf(page->stream, "  %s it would be %.1f and %.0f\n", kinds[split],
                    1 / other->estimate.seconds[PHASE_GENERATION], 1 / other->estimate.seconds[PHASE_PROMPT]);
        } else {
            fprintf(page->stream, "  %s it would lack %.0f MiB\n", kinds[split],
                    ceil(other->estimate.missing_bytes / MIB));
        }
    }
}

void plan_print(const struct plan *plan, FILE *stream) {
    struct page page = {.plan = plan, .measurements = plan->problem.measurements, .stream = stream};
    name_devices(&page);
    print_model(&page);
    print_devices(&page);
    print_links(&page);
    print_placement(&page);
    print_predictions(&page);
    struct words command = {0};
    plan_add_equivalent(plan, &command);
    fputc('\n', stream);
    words_print(&command, stream);
    fputc('\n', stream);
    words_free(&command);
}
