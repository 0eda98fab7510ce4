// Weights are re-laid in place, and nobody but the engine can tell.
#include "base/alloc.h"
#include "cpu/kernels.h"
#include "scene.h"

#include <string.h>

#define DEPTH 512
#define ROWS 43 // the last panel is ragged

// A matrix, a prepared product with it, and what both held in the standard layout.
struct rig {
    struct engine *engine;
    struct scene scene;
    struct ggml_tensor *weights, *standard, *input, *product;
    struct engine_plan *plan;
};

static struct error error;

static struct engine_plan *prepare(struct rig *rig, struct ggml_tensor *result) {
    struct engine_plan *plan;
    CHECK_OK(engine_prepare(rig->engine, scene_graph(&rig->scene, result), &plan, &error));
    return plan;
}

static int run(struct rig *rig, struct ggml_tensor *result) {
    return run_on_engine(rig->engine, scene_graph(&rig->scene, result));
}

static bool is_standard(const struct rig *rig) {
    return tensors_equal(rig->weights, rig->standard);
}

// The first plan against the same product on a view of the standard copy, which is never re-laid.
static void check_product(struct rig *rig) {
    struct ggml_context *context = rig->scene.context;
    struct ggml_tensor *expected =
        ggml_mul_mat(context, ggml_view_tensor(context, rig->standard), rig->input);
    run(rig, expected);
    memset(rig->product->data, 0, ggml_nbytes(rig->product));
    CHECK_OK(engine_run(rig->engine, rig->plan, &error));
    CHECK(tensors_equal(rig->product, expected));
}

static void rig_open(struct rig *rig, struct engine *engine, enum ggml_type type) {
    *rig = (struct rig){.engine = engine, .scene = scene_open(type)};
    rig->weights = scene_tensor(&rig->scene, type, DEPTH, ROWS, 2, 1);
    rig->standard = scene_tensor(&rig->scene, type, DEPTH, ROWS, 2, 1);
    memcpy(rig->standard->data, rig->weights->data, ggml_nbytes(rig->weights));
    rig->input = scene_tensor(&rig->scene, GGML_TYPE_F32, DEPTH, 3, 2, 1);
    rig->product = ggml_mul_mat(rig->scene.context, rig->weights, rig->input);
}

static void lay_out(struct rig *rig) {
    rig->plan = prepare(rig, rig->product);
    CHECK(!is_standard(rig));
    check_product(rig);
}

// Neither an old plan nor a new one lays the weights out again.
static void check_restored_for_good(struct rig *rig) {
    CHECK(is_standard(rig));
    check_product(rig);
    run(rig, rig->product);
    CHECK(is_standard(rig));
}

static void test_read_back(struct rig *rig) {
    lay_out(rig);
    char *data = rig->weights->data;
    engine_expose(rig->engine, data + 100, 0);
    engine_expose(rig->engine, data + ggml_nbytes(rig->weights), 1);
    CHECK(!is_standard(rig));
    engine_expose(rig->engine, data + ggml_nbytes(rig->weights) - 1, 1);
    check_restored_for_good(rig);
}

static void test_write(struct rig *rig) {
    lay_out(rig);
    size_t row_bytes = rig->weights->nb[1];
    char *row = (char *)rig->standard->data + 5 * row_bytes,
         *target = (char *)rig->weights->data + 5 * row_bytes;
    fill_values(&rig->scene.seed, rig->weights->type, row, DEPTH);
    engine_expose(rig->engine, target, row_bytes);
    memcpy(target, row, row_bytes);
    check_restored_for_good(rig);
}

static struct ggml_tensor *some_rows(struct rig *rig, struct ggml_tensor *matrix) {
    return ggml_view_2d(rig->scene.context, matrix, DEPTH, 20, matrix->nb[1], 3 * matrix->nb[1]);
}

static void test_view_in_another_graph(struct rig *rig) {
    lay_out(rig);
    struct ggml_tensor *actual = ggml_mul_mat(rig->scene.context, some_rows(rig, rig->weights), rig->input);
    struct ggml_tensor *expected =
        ggml_mul_mat(rig->scene.context, some_rows(rig, rig->standard), rig->input);
    run(rig, actual);
    run(rig, expected);
    CHECK(tensors_equal(actual, expected));
    check_restored_for_good(rig);
}

static void test_view_in_the_same_graph(struct rig *rig) {
    struct ggml_context *context = rig->scene.context;
    struct ggml_tensor *part = ggml_mul_mat(context, some_rows(rig, rig->weights), rig->input);
    rig->plan = prepare(rig, ggml_concat(context, rig->product, part, 0));
    check_restored_for_good(rig);
}

static void test_other_shape_on_the_same_bytes(struct rig *rig) {
    lay_out(rig);
    struct ggml_tensor *alias = ggml_new_tensor_2d(rig->scene.context, rig->weights->type, DEPTH, 2 * ROWS);
    alias->data = rig->weights->data;
    run(rig, ggml_mul_mat(rig->scene.context, alias, rig->input));
    check_restored_for_good(rig);
}

static void test_older_plan_reads_them(struct rig *rig) {
    struct ggml_tensor *actual = ggml_cast(rig->scene.context, rig->weights, GGML_TYPE_F32);
    struct ggml_tensor *expected = ggml_cast(rig->scene.context, rig->standard, GGML_TYPE_F32);
    struct engine_plan *older = prepare(rig, actual);
    lay_out(rig);
    CHECK_OK(engine_run(rig->engine, older, &error));
    run(rig, expected);
    CHECK(tensors_equal(actual, expected));
    check_restored_for_good(rig);
    engine_plan_free(older);
}

// As when the weights are an intermediate result that an earlier slice leaves in a compute buffer.
static void test_older_plan_writes_them(struct rig *rig) {
    struct engine_plan *older = prepare(rig, ggml_cpy(rig->scene.context, rig->standard, rig->weights));
    lay_out(rig);
    fill_values(&rig->scene.seed, rig->standard->type, rig->standard->data, ggml_nelements(rig->standard));
    CHECK_OK(engine_run(rig->engine, older, &error));
    check_restored_for_good(rig);
    engine_plan_free(older);
}

static void test_handed_to_ggml(struct rig *rig) {
    lay_out(rig);
    struct ggml_tensor *other = scene_tensor(&rig->scene, GGML_TYPE_F32, 2, ROWS, 2, 1);
    struct ggml_tensor *actual = ggml_out_prod(rig->scene.context, rig->weights, other);
    struct ggml_tensor *expected = ggml_out_prod(rig->scene.context, rig->standard, other);
    CHECK(run(rig, actual) == 1);
    run_on_ggml(scene_graph(&rig->scene, expected));
    CHECK(tensors_equal(actual, expected));
    check_restored_for_good(rig);
}

static void test_tied_head(struct rig *rig) {
    struct ggml_tensor *tokens = scene_indices(&rig->scene, GGML_TYPE_I32, ROWS, 200, 2, 1);
    struct ggml_tensor *actual = ggml_get_rows(rig->scene.context, rig->weights, tokens);
    struct ggml_tensor *expected = ggml_get_rows(rig->scene.context, rig->standard, tokens);
    struct engine_plan *embedding = prepare(rig, actual);
    CHECK(is_standard(rig));
    lay_out(rig);
    CHECK_OK(engine_run(rig->engine, embedding, &error));
    run_on_ggml(scene_graph(&rig->scene, expected));
    CHECK(tensors_equal(actual, expected));
    CHECK(!is_standard(rig));
    engine_plan_free(embedding);
}

// As a rank of a tensor split uses its share of a tied head.
static void test_runs_of_rows(struct rig *rig) {
    struct ggml_context *context = rig->scene.context;
    struct ggml_tensor *input = scene_tensor(&rig->scene, GGML_TYPE_F32, DEPTH, 2, 1, 1);
    struct ggml_tensor *part = ggml_new_tensor_2d(context, rig->weights->type, DEPTH, 2 * ROWS);
    part->data = rig->weights->data;
    engine_expect_weights(rig->engine, part);
    static const int runs[][2] = {{0, 64}, {64, 2 * ROWS - 64}, {3, 64}};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        CHECK(!is_standard(rig));
        size_t row_bytes = rig->weights->nb[1], offset = runs[i][0] * row_bytes;
        part = ggml_new_tensor_2d(context, rig->weights->type, DEPTH, runs[i][1]);
        part->data = (char *)rig->weights->data + offset;
        struct ggml_tensor *actual = ggml_mul_mat(context, part, input);
        struct ggml_tensor *expected = ggml_mul_mat(
            context, ggml_view_2d(context, rig->standard, DEPTH, runs[i][1], row_bytes, offset), input);
        run(rig, actual);
        run(rig, expected);
        CHECK(tensors_equal(actual, expected));
    }
    CHECK(is_standard(rig)); // the last run split a panel
}

static void test_forgotten_memory_starts_afresh(struct rig *rig) {
    for (int life = 0; life < 3; life++) {
        lay_out(rig);
        if (life == 1) engine_expose(rig->engine, rig->weights->data, 1);
        engine_plan_free(rig->plan);
        rig->plan = NULL;
        engine_forget(rig->engine, rig->weights->data, ggml_nbytes(rig->weights));
        memcpy(rig->weights->data, rig->standard->data, ggml_nbytes(rig->weights));
    }
}

int main(int argc, char **argv) {
    static void (*const tests[])(struct rig *) = {
        test_read_back,
        test_write,
        test_view_in_another_graph,
        test_view_in_the_same_graph,
        test_other_shape_on_the_same_bytes,
        test_older_plan_reads_them,
        test_older_plan_writes_them,
        test_handed_to_ggml,
        test_tied_head,
        test_runs_of_rows,
        test_forgotten_memory_starts_afresh,
    };
    const struct kernels *kernels;
    for (int set = first_set_to_check(argc, argv); (kernels = kernels_available(set)); set++) {
        struct engine *engine = start_engine(kernels->name, 2);
        for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
            for (size_t i = 0; kernels->quant[type].multiply && i < COUNT_OF(tests); i++) {
                struct rig rig;
                rig_open(&rig, engine, type);
                tests[i](&rig);
                engine_plan_free(rig.plan);
                scene_close(&rig.scene, engine);
            }
        }
        engine_destroy(engine);
    }
    return 0;
}
