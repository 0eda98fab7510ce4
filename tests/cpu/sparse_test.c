// Products that skip zeros give the bits of those that do not, and their layout is as invisible as the
// panels.
#include "base/alloc.h"
#include "cpu/kernels.h"
#include "scene.h"

#include <math.h>
#include <string.h>

#define DEPTH 512
#define ROWS (4 * STRIP_ROWS + 43) // slabs, then panels, then a few rows
#define MATRICES 2

// The same weights twice: for an engine that skips zeros, and for one that does not.
struct rig {
    struct engine *skipping, *dense;
    struct scene scene;
    struct ggml_tensor *weights, *panels, *standard;
};

static void rig_open(struct rig *rig, enum ggml_type type) {
    rig->scene = scene_open(type);
    rig->standard = scene_tensor(&rig->scene, type, DEPTH, ROWS, MATRICES, 1);
    struct ggml_tensor **copies[] = {&rig->weights, &rig->panels};
    for (size_t i = 0; i < COUNT_OF(copies); i++) {
        *copies[i] = ggml_dup_tensor(rig->scene.context, rig->standard);
        (*copies[i])->data = alloc_resized(NULL, ggml_nbytes(rig->standard));
        memcpy((*copies[i])->data, rig->standard->data, ggml_nbytes(rig->standard));
    }
}

static void rig_close(struct rig *rig) {
    engine_forget(rig->skipping, rig->weights->data, ggml_nbytes(rig->weights));
    engine_forget(rig->dense, rig->panels->data, ggml_nbytes(rig->panels));
    free(rig->weights->data);
    free(rig->panels->data);
    scene_close(&rig->scene, NULL);
}

static bool has_slabs(const struct rig *rig) {
    return !tensors_equal(rig->weights, rig->panels);
}

enum form { SQUARED, GATED, BY_EXPERT, NO_RELU, INFINITE };

static void check_product(struct rig *rig, enum form form, int64_t columns, int live_percent) {
    struct scene scene = scene_open((uint64_t)scene_pick(&rig->scene, 0, INT32_MAX));
    struct ggml_context *context = scene.context;
    struct ggml_tensor *in = scene_tensor(&scene, GGML_TYPE_F32, DEPTH, columns, MATRICES, 1);
    float *values = in->data;
    for (int64_t i = 0; i < ggml_nelements(in); i++) {
        values[i] = scene_pick(&scene, 1, 100) <= live_percent ? fabsf(values[i]) : 0.0f;
    }
    if (form == INFINITE) values[300] = INFINITY;
    struct ggml_tensor *ids = scene_indices(&scene, GGML_TYPE_I32, MATRICES, columns, MATRICES, 1);
    if (form == GATED) {
        in = ggml_reglu_split(context, in, scene_tensor(&scene, GGML_TYPE_F32, DEPTH, columns, MATRICES, 1));
    } else {
        in = ggml_sqr(context, form == NO_RELU ? in : ggml_relu(context, in));
    }
    struct ggml_tensor *results[2];
    for (int i = 0; i < 2; i++) {
        struct ggml_tensor *weights = i ? rig->panels : rig->weights;
        results[i] = form == BY_EXPERT ? ggml_mul_mat_id(context, weights, in, ids)
                                       : ggml_mul_mat(context, weights, in);
        CHECK(run_on_engine(i ? rig->dense : rig->skipping, scene_graph(&scene, results[i])) == 0);
    }
    CHECK_THAT(form == INFINITE ? tensor_error(results[0], results[1]) == 0
                                : tensors_equal(results[0], results[1]),
               "%s, %s: form %d, %d columns at %d%%", engine_instruction_set(),
               ggml_type_name(rig->weights->type), form, (int)columns, live_percent);
    scene_close(&scene, NULL);
}

static void test_products(struct rig *rig) {
    static const struct {
        enum form form;
        int columns, live_percent;
    } cases[] = {{GATED, 1, 12},    {SQUARED, 1, 0},  {SQUARED, 1, 1}, {SQUARED, 50, 1}, {SQUARED, 3, 10},
                 {BY_EXPERT, 4, 3}, {INFINITE, 1, 0}, {GATED, 1, 100}, {GATED, 3, 70}};
    for (int i = 0; i < 3; i++) check_product(rig, SQUARED, 1, 0);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_product(rig, cases[i].form, cases[i].columns, cases[i].live_percent);
        CHECK(has_slabs(rig));
    }
}

static void test_reading(struct rig *rig) {
    check_product(rig, SQUARED, 1, 5);
    size_t size = ggml_nbytes(rig->weights);
    char *copy = alloc_zeroed(1, size);
    for (size_t at = 0, count; at < size; at += count) {
        count = (size_t)scene_pick(&rig->scene, 1, (int64_t)size / 5);
        count = MIN(count, size - at);
        engine_read(rig->skipping, (char *)rig->weights->data + at, count, copy + at);
    }
    CHECK(memcmp(copy, rig->standard->data, size) == 0 && has_slabs(rig));
    free(copy);
    engine_expose(rig->skipping, rig->weights->data, 1);
    CHECK(tensors_equal(rig->weights, rig->standard));
    check_product(rig, SQUARED, 1, 5);
}

static void test_following_the_inputs(struct rig *rig) {
    check_product(rig, SQUARED, 1, 50);
    CHECK(!has_slabs(rig));
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 20; i++) check_product(rig, SQUARED, 1, 2);
        CHECK(has_slabs(rig));
        // Denser inputs, and then small batches.
        for (int i = 0; i < 12; i++) check_product(rig, SQUARED, round ? 8 : 1, round ? 8 : 90);
        CHECK(!has_slabs(rig));
    }
}

static void test_no_relu(struct rig *rig) {
    check_product(rig, NO_RELU, 1, 5);
    CHECK(!has_slabs(rig));
}

static void test_rows_looked_up(struct rig *rig) {
    check_product(rig, SQUARED, 1, 5);
    struct ggml_tensor *tokens = scene_indices(&rig->scene, GGML_TYPE_I32, ROWS, 20, MATRICES, 1);
    struct ggml_tensor *actual = ggml_get_rows(rig->scene.context, rig->weights, tokens);
    struct ggml_tensor *expected = ggml_get_rows(rig->scene.context, rig->standard, tokens);
    run_on_engine(rig->skipping, scene_graph(&rig->scene, actual));
    run_on_ggml(scene_graph(&rig->scene, expected));
    CHECK(tensors_equal(actual, expected));
    check_product(rig, SQUARED, 1, 5);
    CHECK(!has_slabs(rig));
}

static void test_bad_setting(void) {
    struct engine *refused;
    struct error error;
    setenv("CARAVAN_CPU_SPARSITY", "half", 1);
    CHECK(engine_create(&(struct engine_options){.thread_count = 1}, &refused, &error) == STATUS_INVALID);
    CHECK(strstr(error.text, "CARAVAN_CPU_SPARSITY=half"));
}

static void run_test(struct rig *rig, enum ggml_type type, void (*test)(struct rig *)) {
    rig_open(rig, type);
    test(rig);
    rig_close(rig);
}

int main(int argc, char **argv) {
    const struct kernels *kernels;
    for (int set = first_set_to_check(argc, argv); (kernels = kernels_available(set)); set++) {
        struct rig rig;
        setenv("CARAVAN_CPU_SPARSITY", "off", 1);
        rig.dense = start_engine(kernels->name, 1);
        unsetenv("CARAVAN_CPU_SPARSITY");
        rig.skipping = start_engine(kernels->name, 2);
        for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
            if (!kernels->sparse[type].multiply) continue;
            run_test(&rig, type, test_products);
            run_test(&rig, type, test_reading);
        }
        run_test(&rig, GGML_TYPE_Q4_K, test_following_the_inputs);
        run_test(&rig, GGML_TYPE_Q4_K, test_no_relu);
        run_test(&rig, GGML_TYPE_Q4_K, test_rows_looked_up);
        engine_destroy(rig.dense);
        engine_destroy(rig.skipping);
    }
    test_bad_setting();
    return 0;
}
