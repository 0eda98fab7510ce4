// Blocks of experts of every build that llama.cpp has, on a GPU whose budget holds only some of them, against
// ggml's CPU backend. The GPU is the mock, or the device that the first argument names.
#include "base/clock.h"
#include "base/ggml_abi.h"
#include "check.h"
#include "unit/workers.h"

#include <ggml-alloc.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WIDTH = 128, INNER = 96, EXPERTS = 160, CHOSEN = 4, LORA_RANK = 8 };

enum build {
    BUILD_GATED,
    BUILD_MERGED_GATE,
    BUILD_BIASED,
    BUILD_CLAMPED,
    BUILD_UNGATED,
    BUILD_WEIGHTED_INPUT,
    BUILD_LORA,
    BUILD_SCALED,       // another node comes between the products
    BUILD_GATE_IS_READ, // by a node after the block
    BUILD_GATE_IS_OUTPUT,
    BUILD_COUNT,
};

enum weight { GATE, UP, MERGED, DOWN, GATE_BIAS, UP_BIAS, LORA_IN, LORA_OUT, SCALES, WEIGHT_COUNT };

// The same weights on a worker and here.
static struct side {
    ggml_backend_t backend;
    ggml_gallocr_t allocator;
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    struct ggml_tensor *weights[WEIGHT_COUNT];
} sides[2];

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
}

static void side_open(struct side *side, ggml_backend_t backend) {
    static const struct {
        enum ggml_type type;
        int64_t counts[3];
    } shapes[WEIGHT_COUNT] = {[GATE] = {GGML_TYPE_Q8_0, {WIDTH, INNER, EXPERTS}},
                              [UP] = {GGML_TYPE_Q4_0, {WIDTH, INNER, EXPERTS}},
                              [MERGED] = {GGML_TYPE_Q8_0, {WIDTH, 2 * INNER, EXPERTS}},
                              [DOWN] = {GGML_TYPE_F16, {INNER, WIDTH, EXPERTS}},
                              [GATE_BIAS] = {GGML_TYPE_F32, {INNER, EXPERTS, 1}},
                              [UP_BIAS] = {GGML_TYPE_F32, {INNER, EXPERTS, 1}},
                              [LORA_IN] = {GGML_TYPE_F32, {WIDTH, LORA_RANK, EXPERTS}},
                              [LORA_OUT] = {GGML_TYPE_F32, {LORA_RANK, INNER, EXPERTS}},
                              [SCALES] = {GGML_TYPE_F32, {1, EXPERTS, 1}}};
    CHECK(backend);
    *side = (struct side){.backend = backend,
                          .allocator = ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend)),
                          .context = new_context()};
    for (int i = 0; i < WEIGHT_COUNT; i++)
        side->weights[i] = ggml_new_tensor(side->context, shapes[i].type, 3, shapes[i].counts);
    side->buffer = ggml_backend_alloc_ctx_tensors(side->context, backend);
    CHECK(side->buffer);
}

static void side_close(struct side *side) {
    ggml_gallocr_free(side->allocator);
    ggml_backend_buffer_free(side->buffer);
    ggml_free(side->context);
    ggml_backend_free(side->backend);
}

// Writes the bytes that it last made for this weight, or new ones.
static void load(uint64_t *seed, enum weight weight, bool anew) {
    static void *bytes[WEIGHT_COUNT];
    const struct ggml_tensor *shape = sides[0].weights[weight];
    if (anew || !bytes[weight]) {
        float *values = alloc_zeroed(ggml_nelements(shape), sizeof *values);
        float scale = shape->ne[2] > 1 ? 2 / sqrtf((float)shape->ne[0]) : 1;
        for (int64_t i = 0, end = ggml_nelements(shape); i < end; i++) values[i] = random_float(seed) * scale;
        bytes[weight] = alloc_resized(bytes[weight], ggml_nbytes(shape));
        ggml_quantize_chunk(shape->type, values, bytes[weight], 0, ggml_nrows(shape), shape->ne[0], NULL);
        free(values);
    }
    for (int i = 0; i < 2; i++)
        ggml_backend_tensor_set(sides[i].weights[weight], bytes[weight], 0, ggml_nbytes(shape));
}

// What goes into the last product. `*gate` is the first product.
static struct ggml_tensor *activate(struct ggml_context *c, struct ggml_tensor *const *weights,
                                    enum build build, struct ggml_tensor *input, struct ggml_tensor *ids,
                                    struct ggml_tensor **gate) {
    *gate = ggml_mul_mat_id(c, weights[build == BUILD_MERGED_GATE ? MERGED : GATE], input, ids);
    struct ggml_tensor *first = *gate;
    struct ggml_tensor *up = ggml_mul_mat_id(c, weights[UP], input, ids);
    switch (build) {
    case BUILD_MERGED_GATE:
        return ggml_swiglu_split(
            c, ggml_view_3d(c, first, INNER, CHOSEN, ids->ne[1], first->nb[1], first->nb[2], 0),
            ggml_view_3d(c, first, INNER, CHOSEN, ids->ne[1], first->nb[1], first->nb[2],
                         INNER * sizeof(float)));
    case BUILD_BIASED:
        return ggml_swiglu_oai(c, ggml_add_id(c, first, weights[GATE_BIAS], ids),
                               ggml_add_id(c, up, weights[UP_BIAS], ids), 1.7f, 1.5f);
    case BUILD_CLAMPED:
        return ggml_mul(c, ggml_clamp(c, ggml_silu(c, first), -INFINITY, 0.5f),
                        ggml_clamp(c, up, -0.5f, 0.5f));
    case BUILD_UNGATED:
        return ggml_sqr(c, ggml_relu(c, first));
    case BUILD_LORA:
        up = ggml_add(c, up,
                      ggml_scale(c,
                                 ggml_mul_mat_id(c, weights[LORA_OUT],
                                                 ggml_mul_mat_id(c, weights[LORA_IN], input, ids), ids),
                                 0.7f));
        break;
    case BUILD_SCALED:
        up = ggml_mul(c, up,
                      ggml_get_rows(c, ggml_repeat_4d(c, weights[SCALES], 1, EXPERTS, ids->ne[1], 1), ids));
        break;
    default:
        break;
    }
    return ggml_swiglu_split(c, first, up);
}

// Returns the result's values, which the caller frees. Tokens choose experts that come soon after the
// favourite, which do not exist if that is EXPERTS.
static float *compute(const struct side *side, enum build build, int64_t tokens, int favourite, uint64_t seed,
                      size_t *count) {
    struct ggml_context *c = new_context();
    struct ggml_tensor *input =
        ggml_new_tensor_3d(c, GGML_TYPE_F32, WIDTH, build == BUILD_WEIGHTED_INPUT ? CHOSEN : 1, tokens);
    struct ggml_tensor *ranked = ggml_new_tensor_2d(c, GGML_TYPE_I32, EXPERTS, tokens);
    ggml_set_input(input);
    ggml_set_input(ranked);
    struct ggml_tensor *gate = NULL;
    struct ggml_tensor *ids = ggml_view_2d(c, ranked, CHOSEN, tokens, ranked->nb[1], 0);
    struct ggml_cgraph *graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, ids);
    struct ggml_tensor *result =
        ggml_mul_mat_id(c, side->weights[DOWN], activate(c, side->weights, build, input, ids, &gate), ids);
    if (build == BUILD_GATE_IS_READ) result = ggml_concat(c, result, gate, 0);
    ggml_build_forward_expand(graph, result);
    if (build == BUILD_GATE_IS_OUTPUT) result = gate;
    ggml_set_output(result);
    CHECK(ggml_gallocr_alloc_graph(side->allocator, graph));

    float *values = alloc_zeroed(MAX(ggml_nelements(input), ggml_nelements(result)), sizeof *values);
    for (int64_t i = 0; i < ggml_nelements(input); i++) values[i] = random_float(&seed);
    ggml_backend_tensor_set(input, values, 0, ggml_nbytes(input));
    int32_t *experts = alloc_zeroed(ggml_nelements(ranked), sizeof *experts);
    for (int64_t token = 0; token < tokens; token++) {
        int64_t expert = favourite;
        for (int i = 0; i < CHOSEN; i++) {
            expert += random_between(&seed, 1, random_between(&seed, 1, EXPERTS / CHOSEN - 1));
            experts[token * EXPERTS + i] = (int32_t)(favourite == EXPERTS ? expert : expert % EXPERTS);
        }
    }
    ggml_backend_tensor_set(ranked, experts, 0, ggml_nbytes(ranked));
    CHECK(ggml_backend_graph_compute(side->backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_tensor_get(result, values, 0, ggml_nbytes(result));
    *count = (size_t)ggml_nelements(result);
    free(experts);
    ggml_free(c);
    return values;
}

// Row by row, so that one choice that went to the wrong expert shows.
static void compare(uint64_t *seed, enum build build, int64_t tokens, int favourite) {
    size_t count = 0;
    uint64_t input_seed = random_next(seed);
    float *actual = compute(&sides[0], build, tokens, favourite, input_seed, &count);
    float *expected = compute(&sides[1], build, tokens, favourite, input_seed, &count);
    size_t width = count / (size_t)(CHOSEN * tokens);
    for (size_t row = 0; row < count; row += width) {
        double wrong = 0;
        double total = 0;
        for (size_t i = row; i < row + width; i++) {
            wrong += (actual[i] - expected[i]) * (actual[i] - expected[i]);
            total += expected[i] * expected[i];
        }
        CHECK_THAT(total > 0 && wrong < 2e-3 * total,
                   "build %d with %d tokens: the row at %zu is off by %g of %g", build, (int)tokens, row,
                   wrong, total);
    }
    free(actual);
    free(expected);
}

static void check_weights_read_back(void) {
    for (int i = 0; i < WEIGHT_COUNT; i++) {
        const struct ggml_tensor *expected = sides[1].weights[i];
        void *actual = alloc_zeroed(ggml_nbytes(expected), 1);
        ggml_backend_tensor_get(sides[0].weights[i], actual, 0, ggml_nbytes(expected));
        CHECK(memcmp(actual, expected->data, ggml_nbytes(expected)) == 0);
        free(actual);
    }
}

// A graph halves one expert's matrix, in place.
static void halve_an_expert(int expert) {
    for (const struct side *side = sides; side < sides + 2; side++) {
        struct ggml_context *c = new_context();
        struct ggml_tensor *lora = side->weights[LORA_OUT];
        struct ggml_cgraph *graph = ggml_new_graph(c);
        ggml_build_forward_expand(
            graph,
            ggml_scale_inplace(c, ggml_view_1d(c, lora, LORA_RANK * INNER, expert * lora->nb[2]), 0.5f));
        CHECK(ggml_gallocr_alloc_graph(side->allocator, graph));
        CHECK(ggml_backend_graph_compute(side->backend, graph) == GGML_STATUS_SUCCESS);
        ggml_free(c);
    }
}

static void open_sides(uint64_t *seed) {
    side_open(&sides[0], ggml_backend_init_by_name("RPC0", NULL));
    side_open(&sides[1], ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL));
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(sides[1].backend->device);
    ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"))(
        sides[1].backend, 1);
    for (enum weight weight = 0; weight < WEIGHT_COUNT; weight++) load(seed, weight, false);
}

// What follows `text` in the next line of the worker's log that has it.
static const char *await_log(FILE *log, const char *text) {
    static char line[1024];
    for (int64_t deadline_ns = clock_now_ns() + 30 * SECOND_NS; clock_now_ns() < deadline_ns;) {
        if (fgets(line, sizeof line, log)) {
            fputs(line, stderr);
            if (strstr(line, text)) return strstr(line, text) + strlen(text);
        } else {
            CHECK(!ferror(log));
            clearerr(log);
            usleep(1000);
        }
    }
    CHECK_THAT(false, "the worker did not log '%s'", text);
}

static void test_build(uint64_t *seed, enum build build, FILE *log) {
    open_sides(seed);
    // The largest batch takes more than one share on either side.
    static const int64_t batches[] = {300, 300, 1, 1, 1, 1, 2, 7, 40, 40, 40, 1, 1, 3};
    int64_t tokens = 0;
    for (size_t i = 0; i < COUNT_OF(batches); tokens += batches[i++])
        compare(seed, build, batches[i], i < 8 ? 0 : EXPERTS / 2);
    check_weights_read_back();
    ggml_backend_buffer_free(ggml_backend_alloc_buffer(sides[0].backend, 1)); // has the worker log its counts
    // Both sides had work, and a build that can be one block was one.
    char *rest = NULL;
    double hit_percent = strtod(await_log(log, " computed "), &rest);
    CHECK(hit_percent > 10 && hit_percent < 90);
    CHECK(strtol(rest + strlen("% of the "), NULL, 10) == tokens * CHOSEN * (build < BUILD_SCALED ? 1 : 3));
    if (build == BUILD_LORA) halve_an_expert(EXPERTS / 2 + 1);
    // Another build shares some of its matrices, and one of them changes.
    for (int round = 0; round < 6; round++) {
        if (round == 3) load(seed, UP, true);
        compare(seed, round % 2 ? BUILD_GATED : build, 9, EXPERTS / 2);
    }
    side_close(&sides[0]);
    side_close(&sides[1]);
    await_log(log, " computed ");
}

static void test_an_expert_that_does_not_exist(const struct address *worker, FILE *log) {
    pid_t child = fork();
    if (child == 0) {
        uint64_t seed = 1;
        ggml_backend_load_all();
        plugin_load(worker, 1);
        open_sides(&seed);
        compare(&seed, BUILD_GATED, 1, EXPERTS);
        _exit(0);
    }
    int wait_status = 0;
    CHECK(waitpid(child, &wait_status, 0) == child && WIFEXITED(wait_status) &&
          WEXITSTATUS(wait_status) == 1);
    await_log(log, "failed: MUL_MAT_ID was given expert ");
}

int main(int count, char **arguments) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/log", test_home());
    int own_log = dup(STDERR_FILENO);
    FILE *log = fopen(path, "w+");
    CHECK(log && own_log >= 0 && freopen(path, "a", stderr));
    setenv("GGML_BACKEND_PATH", MOCK_GPU, 1);
    struct address worker = worker_start(count > 1 ? arguments[1] : "Mock0", "--vram-budget=8M");
    dup2(own_log, STDERR_FILENO);
    setvbuf(stderr, NULL, _IONBF, 0);
    test_an_expert_that_does_not_exist(&worker, log);
    ggml_backend_load_all();
    plugin_load(&worker, 1);
    uint64_t seed = 1;
    for (enum build build = 0; build < BUILD_COUNT; build++) test_build(&seed, build, log);
    fclose(log);
    return 0;
}
