// Times a matrix product of every weight type on the engine and on ggml's CPU backend, taking turns. ggml is
// the one that is loaded, so preload a build for this processor. Its time is the better of its two layouts.
#include "base/alloc.h"
#include "base/clock.h"
#include "cpu/scene.h"

#include <ggml-alloc.h>

#include <err.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define USAGE "usage: product-speeds [-t THREADS] [-r ROWS] [-d DEPTH] [-n INPUTS].. [TYPE..]"
#define LEAST_ROUNDS 3
#define CELL_NS 60000000

struct settings {
    int threads, rows, depth;
    int batches[16];
    int batch_count;
};

// The same weights in each of the places that are timed.
enum { ON_ENGINE, ON_GGML, REPACKED, PLACE_COUNT };

struct contest {
    struct engine *engine;
    ggml_backend_t backend;
    struct ggml_tensor *weights[PLACE_COUNT];
};

static void *backend_function(ggml_backend_t backend, const char *name) {
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)),
                                             name);
}

// As llama.cpp does, takes the first extra buffer type that can multiply by these weights. NULL if none can.
static struct ggml_tensor *repack(ggml_backend_t backend, struct ggml_context *context,
                                  const struct ggml_tensor *weights) {
    ggml_backend_dev_get_extra_bufts_t extra_types =
        backend_function(backend, "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t *type = extra_types(ggml_backend_get_device(backend)); *type; type++) {
        struct ggml_tensor *copy = ggml_dup_tensor(context, weights);
        ggml_backend_buffer_t buffer =
            ggml_backend_buft_alloc_buffer(*type, ggml_backend_buft_get_alloc_size(*type, copy));
        CHECK(buffer);
        CHECK(ggml_backend_tensor_alloc(buffer, copy, ggml_backend_buffer_get_base(buffer)) ==
              GGML_STATUS_SUCCESS);
        struct ggml_tensor *input = ggml_new_tensor_1d(context, GGML_TYPE_F32, weights->ne[0]);
        if (ggml_backend_supports_op(backend, ggml_mul_mat(context, copy, input))) {
            ggml_backend_tensor_set(copy, weights->data, 0, ggml_nbytes(weights));
            return copy;
        }
        ggml_backend_buffer_free(buffer);
    }
    return NULL;
}

// Aligned like a worker's buffers.
static struct ggml_tensor *new_matrix(struct scene *scene, enum ggml_type type, int64_t depth, int64_t rows) {
    struct ggml_tensor *tensor = ggml_new_tensor_2d(scene->context, type, depth, rows);
    tensor->data = aligned_alloc(64, GGML_PAD(ggml_nbytes(tensor), 64));
    CHECK(tensor->data);
    scene->allocations[scene->allocation_count++] = tensor->data;
    fill_values(&scene->seed, type, tensor->data, depth * rows);
    return tensor;
}

static void time_cell(const struct contest *contest, int batch) {
    struct scene scene = scene_open(batch);
    struct ggml_tensor *inputs = new_matrix(&scene, GGML_TYPE_F32, contest->weights[0]->ne[0], batch);
    struct ggml_cgraph *graphs[PLACE_COUNT];
    int places = contest->weights[REPACKED] ? PLACE_COUNT : REPACKED;
    for (int place = 0; place < places; place++) {
        graphs[place] = scene_graph(&scene, ggml_mul_mat(scene.context, contest->weights[place], inputs));
    }
    struct error error;
    struct engine_plan *plan;
    CHECK_OK(engine_prepare(contest->engine, graphs[ON_ENGINE], &plan, &error));
    int64_t best_ns[PLACE_COUNT] = {INT64_MAX, INT64_MAX, INT64_MAX}, end_ns = clock_now_ns() + CELL_NS;
    for (int round = 0; round < LEAST_ROUNDS || clock_now_ns() < end_ns; round++) {
        for (int place = 0; place < places; place++) {
            int64_t start_ns = clock_now_ns();
            if (place == ON_ENGINE) {
                CHECK_OK(engine_run(contest->engine, plan, &error));
            } else {
                CHECK(ggml_backend_graph_compute(contest->backend, graphs[place]) == GGML_STATUS_SUCCESS);
            }
            int64_t elapsed_ns = clock_now_ns() - start_ns;
            best_ns[place] = MIN(best_ns[place], elapsed_ns);
        }
    }
    CHECK(tensor_error(ggml_graph_node(graphs[ON_ENGINE], -1), ggml_graph_node(graphs[ON_GGML], -1)) < 0.1);
    printf(" %6.1f %5.2fx", (double)ggml_nelements(contest->weights[0]) * batch / (double)best_ns[ON_ENGINE],
           (double)MIN(best_ns[ON_GGML], best_ns[REPACKED]) / (double)best_ns[ON_ENGINE]);
    engine_plan_free(plan);
    scene_close(&scene, contest->engine);
}

static void time_type(struct contest contest, const struct settings *settings, enum ggml_type type) {
    struct scene scene = scene_open(type);
    for (int place = ON_ENGINE; place <= ON_GGML; place++) {
        scene.seed = type;
        contest.weights[place] = new_matrix(&scene, type, settings->depth, settings->rows);
    }
    contest.weights[REPACKED] = repack(contest.backend, scene.context, contest.weights[ON_GGML]);
    printf("%-8s", ggml_type_name(type));
    for (int i = 0; i < settings->batch_count; i++) time_cell(&contest, settings->batches[i]);
    printf("\n");
    if (contest.weights[REPACKED]) ggml_backend_buffer_free(contest.weights[REPACKED]->buffer);
    scene_close(&scene, contest.engine);
}

static int positive_multiple(const char *text, int unit) {
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > 1 << 20 || value % unit) {
        errx(2, "%s is not a multiple of %d from %d to 2^20", text, unit, unit);
    }
    return (int)value;
}

static struct settings read_settings(int argc, char **argv) {
    struct settings settings = {.threads = 1, .rows = 1024, .depth = 2048, .batches = {1, 2, 4, 8, 32, 512}};
    for (int option; (option = getopt(argc, argv, "t:r:d:n:")) != -1;) {
        if (option == 't') {
            settings.threads = positive_multiple(optarg, 1);
        } else if (option == 'r') {
            settings.rows = positive_multiple(optarg, 1);
        } else if (option == 'd') {
            settings.depth = positive_multiple(optarg, 256);
        } else if (option == 'n' && settings.batch_count < (int)COUNT_OF(settings.batches)) {
            settings.batches[settings.batch_count++] = positive_multiple(optarg, 1);
        } else {
            errx(2, USAGE);
        }
    }
    if (!settings.batch_count) settings.batch_count = 6;
    return settings;
}

static enum ggml_type type_named(const char *name) {
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
        if (type_holds_numbers(type) && strcasecmp(name, ggml_type_name(type)) == 0) return type;
    }
    errx(2, "%s is not a weight type", name);
}

static void log_trouble(enum ggml_log_level level, const char *text, void *context) {
    (void)context;
    if (level >= GGML_LOG_LEVEL_WARN) fputs(text, stderr);
}

int main(int argc, char **argv) {
    struct settings settings = read_settings(argc, argv);
    ggml_log_set(log_trouble, NULL);
    struct contest contest = {.engine = start_engine(getenv("CARAVAN_CPU_ISA"), settings.threads)};
    contest.backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_set_n_threads_t set_threads =
        backend_function(contest.backend, "ggml_backend_set_n_threads");
    set_threads(contest.backend, settings.threads);
    printf("Billions of multiply-adds a second with %s, and the speed against ggml's\ninputs  ",
           engine_instruction_set());
    for (int i = 0; i < settings.batch_count; i++) printf(" %13d", settings.batches[i]);
    printf("\n");
    for (int i = optind; i < argc; i++) time_type(contest, &settings, type_named(argv[i]));
    for (enum ggml_type type = 0; optind == argc && type < GGML_TYPE_COUNT; type++) {
        if (type_holds_numbers(type)) time_type(contest, &settings, type);
    }
    ggml_backend_free(contest.backend);
    engine_destroy(contest.engine);
    return 0;
}
