// Times stand-ins for the model's layers: chains of square matrices of the model's own types, with attention.
#include "cluster/measuring.h"

#include <ggml-alloc.h>
#include <math.h>
#include <stdlib.h>

// The weights must be far more than a cache holds, yet a slow CPU must get through one layer's prompt soon.
#define CPU_WEIGHT_BYTES (320.0 * MIB)
#define GPU_WEIGHT_BYTES (2048.0 * MIB)
#define LAYERS_IN_BUDGET 8 // at least
#define MAX_LAYERS 32
#define CPU_PROMPT_TOKENS 128
#define GPU_PROMPT_TOKENS 512
#define LEAST_PROMPT_TOKENS 16
#define PILOT_PRODUCTS 8

#define SIDE_STEP 256 // a whole number of blocks of any type
#define CACHED_TOKENS 256

// In every type, bytes of this value make ordinary numbers: no infinities, and no slow denormals.
#define FILLER 0x3c

#define SAMPLE_SECONDS 0.025
#define PATIENCE_SECONDS 0.4 // a graph that takes longer is timed once

// The small chain costs only what every node costs: it is the large one less the reading. The pilots go
// first, and keep a slow device from being given more than it can soon do.
enum graph { GRAPH_GENERATION, GRAPH_PROMPT, GRAPH_SMALL, GRAPH_PILOT, GRAPH_PROMPT_PILOT, GRAPH_COUNT };

struct chain {
    struct ggml_cgraph *graph;
    struct ggml_tensor *result;
    struct work work; // of one token
    int64_t tokens;
    int repeats;
    size_t sample_count;
    double samples[ROUNDS];
};

struct subject {
    ggml_backend_t backend;
    struct device_facts *facts;
    double trip_seconds;
    const struct layer_sample *sample;
    int layer_count;
    struct ggml_context *leaves;
    struct ggml_context *nodes;
    struct chain chains[GRAPH_COUNT];
};

// With `fraction` of the model's heads, to match matrices that were cut down.
static void add_attention(struct subject *subject, struct chain *chain, double fraction, int64_t cached) {
    const struct layer_sample *sample = subject->sample;
    if (!sample->heads) return;
    int64_t kv_heads = MAX(llround((double)sample->kv_heads * fraction), 1);
    int64_t heads = sample->heads / sample->kv_heads * kv_heads;
    struct ggml_context *leaves = subject->leaves;
    struct ggml_tensor *query =
        ggml_new_tensor_3d(leaves, GGML_TYPE_F32, sample->head_width, chain->tokens, heads);
    struct ggml_tensor *cache =
        ggml_new_tensor_3d(leaves, GGML_TYPE_F16, sample->head_width, cached, kv_heads);
    struct ggml_tensor *node = ggml_flash_attn_ext(subject->nodes, query, cache, cache, NULL, 1, 0, 0);
    if (ggml_backend_supports_op(subject->backend, node)) ggml_build_forward_expand(chain->graph, node);
}

static struct chain *begin_chain(struct subject *subject, enum graph graph, int64_t side, int64_t tokens) {
    struct chain *chain = &subject->chains[graph];
    *chain = (struct chain){.graph = ggml_new_graph(subject->nodes),
                            .result = ggml_new_tensor_2d(subject->leaves, GGML_TYPE_F32, side, tokens),
                            .tokens = tokens};
    return chain;
}

static void extend_chain(struct subject *subject, struct chain *chain, struct ggml_tensor *matrix) {
    chain->result = ggml_mul_mat(subject->nodes, matrix, ggml_rms_norm(subject->nodes, chain->result, 1e-5f));
    ggml_build_forward_expand(chain->graph, chain->result);
    chain->work.read_bytes += (double)ggml_nbytes(matrix);
    chain->work.multiply_adds += (double)ggml_nelements(matrix);
}

static double layer_bytes_at(const struct layer_sample *sample, int64_t side) {
    double bytes = 0;
    for (size_t i = 0; i < sample->matrix_count; i++)
        bytes += (double)(ggml_row_size(sample->types[i], side) * side);
    return bytes;
}

static void build_pilots(struct subject *subject) {
    int64_t side = subject->facts->free_bytes < 256.0 * MIB ? SIDE_STEP : 8 * SIDE_STEP;
    enum ggml_type type = subject->sample->types[subject->sample->matrix_count / 2];
    struct ggml_tensor *matrix = ggml_new_tensor_2d(subject->leaves, type, side, side);
    struct chain *pilot = begin_chain(subject, GRAPH_PILOT, side, 1);
    for (int i = 0; i < PILOT_PRODUCTS; i++) extend_chain(subject, pilot, matrix);
    extend_chain(subject, begin_chain(subject, GRAPH_PROMPT_PILOT, side, LEAST_PROMPT_TOKENS), matrix);
}

static void build_chains(struct subject *subject, const struct measuring *measuring) {
    const struct layer_sample *sample = subject->sample;
    bool is_cpu = subject->facts->description.is_cpu;
    double budget = fmin(subject->facts->free_bytes / 2, is_cpu ? CPU_WEIGHT_BYTES : GPU_WEIGHT_BYTES);
    const struct chain *pilots = &subject->chains[GRAPH_PILOT];
    double pilot_rate = pilots[0].work.read_bytes / pilots[0].samples[0];
    budget = fmin(budget, pilot_rate * PATIENCE_SECONDS / 2);
    double matrix_size = sample->multiply_adds / (double)sample->matrix_count;
    int64_t side = MAX(llround(sqrt(matrix_size) / SIDE_STEP), 2) * SIDE_STEP;
    while (side > 2 * SIDE_STEP && layer_bytes_at(sample, side) * LAYERS_IN_BUDGET > budget)
        side -= SIDE_STEP;
    double fraction = fmin((double)(side * side) / matrix_size, 1);
    int affordable =
        (int)fmax(budget / (layer_bytes_at(sample, side) + layer_bytes_at(sample, SIDE_STEP)), 1);
    subject->layer_count = MIN(MIN(affordable, MAX_LAYERS), (int)measuring->layer_count);
    int64_t tokens = MIN((int64_t)measuring->micro_batch, is_cpu ? CPU_PROMPT_TOKENS : GPU_PROMPT_TOKENS);
    double token_seconds = (double)(side * side) * (double)sample->matrix_count /
                           pilots[1].work.multiply_adds * pilots[1].samples[0] / LEAST_PROMPT_TOKENS;
    while (tokens > LEAST_PROMPT_TOKENS && (double)tokens * token_seconds > PATIENCE_SECONDS) tokens /= 2;

    struct chain *large = begin_chain(subject, GRAPH_GENERATION, side, 1);
    struct chain *small = begin_chain(subject, GRAPH_SMALL, SIDE_STEP, 1);
    struct chain *prompt = begin_chain(subject, GRAPH_PROMPT, side, tokens);
    // On average, a token of a prompt follows half of it.
    add_attention(subject, prompt, fraction, (int64_t)GGML_PAD(MIN(measuring->batch + 1, 4096) / 2, 256));
    for (int layer = 0; layer < subject->layer_count; layer++) {
        add_attention(subject, large, 1, CACHED_TOKENS);
        add_attention(subject, small, 1, CACHED_TOKENS);
        for (size_t i = 0; i < sample->matrix_count; i++) {
            enum ggml_type type = sample->types[i];
            struct ggml_tensor *matrix = ggml_new_tensor_2d(subject->leaves, type, side, side);
            extend_chain(subject, large, matrix);
            if (layer == 0) extend_chain(subject, prompt, matrix);
            extend_chain(subject, small, ggml_new_tensor_2d(subject->leaves, type, SIDE_STEP, SIDE_STEP));
        }
    }
}

// For graphs [first, end), which are the newest. False if the device lacks the memory or a type.
static bool allocate(struct subject *subject, enum graph first, enum graph end) {
    struct ggml_cgraph *graph = subject->chains[first].graph;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        if (!ggml_backend_supports_op(subject->backend, ggml_graph_node(graph, i))) return false;
    }
    ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(subject->backend);
    ggml_backend_buffer_t weights = ggml_backend_alloc_ctx_tensors_from_buft(subject->leaves, type);
    if (!weights) return false;
    ggml_backend_buffer_set_usage(weights, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_buffer_clear(weights, FILLER);
    for (struct chain *chain = subject->chains + first; chain < subject->chains + end; chain++) {
        if (!ggml_gallocr_alloc_graph(ggml_gallocr_new(type), chain->graph)) return false;
    }
    return true;
}

static void queue_runs(const struct subject *subject, enum graph graph, int repeats, float *result) {
    const struct chain *chain = &subject->chains[graph];
    for (int i = 0; i < repeats; i++) ggml_backend_graph_compute_async(subject->backend, chain->graph);
    ggml_backend_tensor_get_async(subject->backend, chain->result, result, 0, sizeof *result);
}

// Of one run.
static double time_runs(const struct subject *subject, enum graph graph, int repeats) {
    float result = 0;
    int64_t start_ns = clock_now_ns();
    queue_runs(subject, graph, repeats, &result);
    ggml_backend_synchronize(subject->backend);
    double seconds = seconds_since(start_ns);
    return fmax(seconds - subject->trip_seconds, seconds / 100) / repeats;
}

static int repeats_for(double wanted_seconds, double run_seconds) {
    return (int)fmin(fmax(round(wanted_seconds / run_seconds), 1), 500);
}

static void take_sample(struct subject *subject, enum graph graph) {
    struct chain *chain = &subject->chains[graph];
    if (!chain->repeats) {
        double seconds = time_runs(subject, graph, 1);
        chain->repeats = repeats_for(SAMPLE_SECONDS + subject->trip_seconds, seconds);
        if (chain->repeats == 1) {
            chain->samples[chain->sample_count++] = seconds;
            return;
        }
    } else if (chain->samples[0] > PATIENCE_SECONDS) {
        return;
    }
    chain->samples[chain->sample_count++] = time_runs(subject, graph, chain->repeats);
}

static double seconds_of(struct subject *subject, enum graph graph) {
    return median_of(subject->chains[graph].samples, subject->chains[graph].sample_count);
}

static void conclude(struct subject *subject) {
    const struct chain *chains = subject->chains;
    struct device_facts *facts = subject->facts;
    double large = seconds_of(subject, GRAPH_GENERATION);
    double small = fmin(seconds_of(subject, GRAPH_SMALL), 0.95 * large);
    double small_bytes = chains[GRAPH_SMALL].work.read_bytes;
    facts->bytes_per_second = (chains[GRAPH_GENERATION].work.read_bytes - small_bytes) / (large - small);
    facts->layer_seconds = fmax(small - small_bytes / facts->bytes_per_second, 0) / subject->layer_count;
    facts->multiply_adds_per_second = chains[GRAPH_PROMPT].work.multiply_adds *
                                      (double)chains[GRAPH_PROMPT].tokens / seconds_of(subject, GRAPH_PROMPT);
}

// Two CPU devices of one machine share its memory bus, and perhaps its cores.
static double find_crowding(struct subject *pair[2], enum graph graph, size_t rounds) {
    double alone[2] = {seconds_of(pair[0], graph), seconds_of(pair[1], graph)};
    double wanted = fmax(fmax(alone[0], alone[1]), 2 * SAMPLE_SECONDS);
    double samples[ROUNDS];
    size_t count = graph == GRAPH_GENERATION && wanted < PATIENCE_SECONDS ? rounds : 1;
    for (size_t round = 0; round < count; round++) {
        float results[2];
        double expected = 0;
        int64_t start_ns = clock_now_ns();
        for (int i = 0; i < 2; i++) {
            int repeats = repeats_for(wanted, alone[i]);
            expected = fmax(expected, repeats * alone[i] + pair[i]->trip_seconds);
            queue_runs(pair[i], graph, repeats, &results[i]);
        }
        for (int i = 0; i < 2; i++) ggml_backend_synchronize(pair[i]->backend);
        samples[round] = seconds_since(start_ns) / expected - 1;
    }
    return fmax(median_of(samples, count), 0);
}

static void measure_crowding(struct subject *first, struct subject *second,
                             const struct measurements *measurements) {
    const struct device_facts *all = measurements->devices;
    size_t rounds = measurements->device_count > 4 ? 1 : ROUNDS; // the pairs are many
    struct device_facts *one = first->facts;
    struct device_facts *other = second->facts;
    if (one->machine != other->machine || !one->description.is_cpu || !other->description.is_cpu) return;
    for (int phase = 0; phase < PHASE_COUNT; phase++) {
        double crowding = find_crowding((struct subject *[]){first, second},
                                        phase == PHASE_PROMPT ? GRAPH_PROMPT : GRAPH_GENERATION, rounds);
        one->crowding[phase][other - all] = other->crowding[phase][one - all] = crowding;
    }
}

// A first run lays weights out and compiles shaders. All devices do that at once.
static void warm_up(const struct subject *subjects, size_t count, enum graph first, enum graph end) {
    float results[MAX_DEVICES][GRAPH_COUNT];
    for (size_t i = 0; i < count; i++) {
        for (enum graph graph = first; graph < end; graph++)
            queue_runs(&subjects[i], graph, 1, &results[i][graph]);
    }
    for (size_t i = 0; i < count; i++) ggml_backend_synchronize(subjects[i].backend);
}

// Returns how many devices can run the stand-ins.
static size_t prepare(ggml_backend_t *backends, struct measuring *measuring, struct subject *subjects) {
    struct measurements *measurements = &measuring->measurements;
    size_t graph_bytes = ggml_graph_overhead() + GGML_DEFAULT_GRAPH_SIZE * ggml_tensor_overhead();
    struct ggml_init_params sizes = {.mem_size = GRAPH_COUNT * graph_bytes, .no_alloc = true};
    size_t piloted = 0;
    for (size_t i = 0; i < measurements->device_count; i++) {
        const struct link_facts *link = &measurements->links[i][CLIENT];
        if (link->bytes_per_second == 0) continue;
        subjects[piloted] = (struct subject){.backend = backends[i],
                                             .facts = &measurements->devices[i],
                                             .trip_seconds = 2 * link->seconds,
                                             .sample = &measuring->sample,
                                             .leaves = ggml_init(sizes),
                                             .nodes = ggml_init(sizes)};
        build_pilots(&subjects[piloted]);
        piloted += allocate(&subjects[piloted], GRAPH_PILOT, GRAPH_COUNT);
    }
    warm_up(subjects, piloted, GRAPH_PILOT, GRAPH_COUNT);
    for (size_t i = 0; i < piloted; i++) {
        for (enum graph graph = GRAPH_PILOT; graph < GRAPH_COUNT; graph++)
            subjects[i].chains[graph].samples[0] = time_runs(&subjects[i], graph, 1);
        build_chains(&subjects[i], measuring);
    }
    size_t count = 0;
    for (size_t i = 0; i < piloted; i++) {
        if (allocate(&subjects[i], GRAPH_GENERATION, GRAPH_PILOT)) subjects[count++] = subjects[i];
    }
    warm_up(subjects, count, GRAPH_GENERATION, GRAPH_PILOT);
    return count;
}

void measure_devices(ggml_backend_t *backends, struct measuring *measuring) {
    struct subject subjects[MAX_DEVICES];
    size_t count = prepare(backends, measuring, subjects);
    // Taking turns spreads a passing disturbance over them all.
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t i = 0; i < count; i++) {
            for (enum graph graph = 0; graph < GRAPH_PILOT; graph++) take_sample(&subjects[i], graph);
        }
    }
    for (size_t i = 0; i < count; i++) {
        conclude(&subjects[i]);
        for (size_t j = 0; j < i; j++) measure_crowding(&subjects[j], &subjects[i], &measuring->measurements);
    }
}
