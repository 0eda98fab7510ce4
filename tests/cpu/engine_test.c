// How the engine treats graphs: slices, fusion, skipped nodes, bad indices and shapes that disagree.
#include "base/alloc.h"
#include "cpu/kernels.h"
#include "recurrent.h"
#include "scene.h"

#include <string.h>

#define F32 GGML_TYPE_F32

static struct engine *engine;
static struct error error;

static bool is_untouched(const struct ggml_tensor *tensor) {
    for (size_t i = 0; i < ggml_nbytes(tensor); i++) {
        if (((const char *)tensor->data)[i]) return false;
    }
    return true;
}

static void test_options(void) {
    struct engine *refused;
    CHECK(engine_default_thread_count() >= 1);
    CHECK(engine_create(&(struct engine_options){0}, &refused, &error) == STATUS_INVALID);
    setenv("CARAVAN_CPU_ISA", "portable", 1);
    CHECK(strcmp(engine_instruction_set(), "portable") == 0);
    setenv("CARAVAN_CPU_ISA", "mmx", 1);
    CHECK(engine_create(&(struct engine_options){1}, &refused, &error) == STATUS_UNSUPPORTED);
    CHECK(strstr(error.text, "CARAVAN_CPU_ISA=mmx") && strstr(error.text, "portable"));
    unsetenv("CARAVAN_CPU_ISA");
    int best = 0;
    while (kernels_available(best + 1)) best++;
    CHECK(strcmp(engine_instruction_set(), kernels_available(best)->name) == 0);
}

enum norm_use { PRIVATE, IN_PLACE, OUTPUT, READ_BY_A_LATER_SLICE, PRODUCT_SHIFTED_ON_INPUT, NORM_USE_COUNT };

// Returns the product.
static struct ggml_tensor *run_norm(struct scene *scene, enum norm_use use, bool on_engine) {
    struct ggml_tensor *memory = scene_tensor(scene, F32, 50, 9, 1, 1);
    struct ggml_tensor *in = ggml_view_2d(scene->context, memory, 50, 8, memory->nb[1], 0);
    struct ggml_tensor *norm = ggml_rms_norm(scene->context, in, 1e-5f);
    struct ggml_tensor *product = ggml_mul(scene->context, norm, scene_tensor(scene, F32, 50, 1, 1, 1));
    if (use == OUTPUT) ggml_set_output(norm);
    if (use == IN_PLACE) product->data = memory->data;
    if (use == PRODUCT_SHIFTED_ON_INPUT) product->data = (char *)memory->data + memory->nb[1];
    struct ggml_tensor *last =
        use == READ_BY_A_LATER_SLICE ? ggml_add(scene->context, product, norm) : product;
    struct ggml_cgraph slice = graph_slice(scene_graph(scene, last), 0, 3);
    if (on_engine) {
        run_on_engine(engine, &slice);
    } else {
        // One node at a time, so that ggml fuses nothing either.
        for (int i = 0; i < slice.node_count; i++) {
            struct ggml_cgraph node = graph_slice(&slice, i, 1);
            run_on_ggml(&node);
        }
    }
    return product;
}

static void test_fusion(void) {
    for (enum norm_use use = 0; use < NORM_USE_COUNT; use++) {
        struct scene scene = scene_open(use), reference = scene_open(use);
        struct ggml_tensor *actual = run_norm(&scene, use, true),
                           *expected = run_norm(&reference, use, false);
        CHECK(tensor_error(actual, expected) < 1e-5);
        bool is_fused = use == PRIVATE || use == IN_PLACE;
        CHECK(is_fused ? is_untouched(actual->src[0])
                       : tensor_error(actual->src[0], expected->src[0]) < 1e-5);
        scene_close(&scene, engine);
        scene_close(&reference, NULL);
    }
}

enum {
    STATE_WIDTH = 12,
    STATE_HEADS = 2,
    STATE_SEQUENCES = 2,
    STATE_VALUES = STATE_WIDTH * STATE_WIDTH * STATE_HEADS
};

enum state_use {
    STAYING,
    MOVING,
    NEW_STATES_ARE_READ,
    ROWS_ARE_OUTPUT,
    CACHE_CHANGES_MEANWHILE,
    STATE_USE_COUNT
};

struct recurrent_layer {
    struct ggml_tensor *cache, *indices, *rows, *states, *result;
    struct ggml_cgraph *graph;
};

static struct ggml_tensor *gathered_delta_net(struct scene *scene, struct recurrent_layer *layer,
                                              enum state_use use) {
    struct ggml_context *context = scene->context;
    layer->rows = ggml_get_rows(context, layer->cache, layer->indices);
    if (use == ROWS_ARE_OUTPUT) ggml_set_output(layer->rows);
    ggml_build_forward_expand(layer->graph, layer->rows);
    if (use == CACHE_CHANGES_MEANWHILE)
        ggml_build_forward_expand(layer->graph, ggml_scale_inplace(context, layer->cache, 2));
    struct ggml_tensor *sources[6];
    for (int i = 0; i < 5; i++)
        sources[i] = scene_tensor(scene, F32, i < 3 ? STATE_WIDTH : 1, STATE_HEADS, 2, STATE_SEQUENCES);
    sources[5] =
        ggml_reshape_4d(context, layer->rows, STATE_WIDTH, STATE_WIDTH, STATE_HEADS, STATE_SEQUENCES);
    if (!delta_net_is_revised())
        sources[5] = ggml_reshape_3d(context, sources[5], STATE_VALUES, 1, STATE_SEQUENCES);
    return delta_net_node(context, sources);
}

static struct ggml_tensor *cached_scan(struct scene *scene, const struct recurrent_layer *layer) {
    struct ggml_tensor *sources[7] = {
        ggml_reshape_4d(scene->context, layer->cache, STATE_WIDTH, STATE_WIDTH, STATE_HEADS, 4)};
    sources[1] = scene_tensor(scene, F32, STATE_WIDTH, STATE_HEADS, 2, STATE_SEQUENCES);
    sources[2] = scene_tensor(scene, F32, STATE_HEADS, 2, STATE_SEQUENCES, 1);
    sources[3] = scene_tensor(scene, F32, 1, STATE_HEADS, 1, 1);
    for (int i = 4; i < 6; i++) sources[i] = scene_tensor(scene, F32, STATE_WIDTH, 1, 2, STATE_SEQUENCES);
    sources[6] = layer->indices;
    return scan_node(scene->context, sources);
}

// As llama.cpp builds one. The sequences' new states go to rows 1 and 2 of the cache.
static struct recurrent_layer recurrent_layer(struct scene *scene, bool is_scan, enum state_use use) {
    struct ggml_context *context = scene->context;
    struct recurrent_layer layer = {.cache = scene_tensor(scene, F32, STATE_VALUES, 4, 1, 1),
                                    .indices = scene_indices(scene, GGML_TYPE_I32, 1, STATE_SEQUENCES, 1, 1),
                                    .graph = ggml_new_graph_custom(context, 64, false)};
    memcpy(layer.indices->data, (int32_t[]){use == MOVING ? 2 : 1, use == MOVING ? 1 : 2},
           2 * sizeof(int32_t));
    struct ggml_tensor *update =
        is_scan ? cached_scan(scene, &layer) : gathered_delta_net(scene, &layer, use);
    int64_t state_count = (int64_t)STATE_VALUES * STATE_SEQUENCES,
            output_count = ggml_nelements(update) - state_count;
    layer.states = ggml_view_1d(context, update, state_count, output_count * sizeof(float));
    ggml_build_forward_expand(
        layer.graph,
        ggml_cpy(context, layer.states, ggml_view_1d(context, layer.cache, state_count, layer.cache->nb[1])));
    output_count += use == NEW_STATES_ARE_READ;
    layer.result = ggml_scale(context, ggml_view_1d(context, update, output_count, 0), 2);
    ggml_build_forward_expand(layer.graph, layer.result);
    scene_give_memory(scene, layer.graph);
    return layer;
}

static void test_states_in_the_cache(bool is_scan) {
    for (enum state_use use = 0; use < (is_scan ? ROWS_ARE_OUTPUT : STATE_USE_COUNT); use++) {
        struct scene scene = scene_open(use), reference = scene_open(use);
        struct recurrent_layer actual = recurrent_layer(&scene, is_scan, use),
                               expected = recurrent_layer(&reference, is_scan, use);
        CHECK(run_on_engine(engine, actual.graph) == 0);
        run_on_ggml(expected.graph);
        CHECK(tensor_error(actual.result, expected.result) < 1e-4);
        CHECK(tensor_error(actual.cache, expected.cache) < 1e-4);
        CHECK(is_untouched(actual.states) == (use == STAYING));
        CHECK(is_scan ||
              (use == STAYING ? is_untouched(actual.rows) : tensors_equal(actual.rows, expected.rows)));

        struct engine_plan *plan;
        CHECK_OK(engine_prepare(engine, actual.graph, &plan, &error));
        ((int32_t *)actual.indices->data)[1] = 4;
        CHECK(engine_run(engine, plan, &error) == STATUS_INVALID &&
              strstr(error.text, is_scan ? "SSM_SCAN" : "GET_ROWS"));
        engine_plan_free(plan);
        scene_close(&scene, engine);
        scene_close(&reference, NULL);
    }
}

static struct ggml_tensor *mixed_chain(struct scene *scene) {
    struct ggml_context *context = scene->context;
    struct ggml_tensor *node = ggml_cos(context, ggml_sin(context, scene_tensor(scene, F32, 512, 300, 1, 1)));
    node = ggml_scale(context, ggml_reshape_2d(context, node, 256, 600), 2.0f);
    return ggml_silu(context, ggml_mean(context, node));
}

static void test_mixing_with_ggml(void) {
    struct scene scene = scene_open(1), reference = scene_open(1);
    struct ggml_tensor *actual = mixed_chain(&scene), *expected = mixed_chain(&reference);
    CHECK(run_on_engine(engine, scene_graph(&scene, actual)) == 3);
    run_on_ggml(scene_graph(&reference, expected));
    CHECK(tensor_error(actual, expected) < 1e-5);
    scene_close(&scene, engine);
    scene_close(&reference, NULL);
}

static void test_skipped_nodes(void) {
    struct scene scene = scene_open(2);
    struct ggml_tensor *in = scene_tensor(&scene, F32, 8, 2, 1, 1), *sine = ggml_sin(scene.context, in);
    struct ggml_tensor *scaled = ggml_scale(scene.context, sine, 2.0f),
                       *cosine = ggml_cos(scene.context, scaled);
    struct ggml_cgraph *graph = scene_graph(&scene, cosine);
    scaled->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    run_on_engine(engine, graph);
    CHECK(!is_untouched(sine) && is_untouched(scaled) && *(float *)cosine->data == 1.0f);
    struct ggml_tensor *empty = ggml_mul_mat(scene.context, in, scene_tensor(&scene, F32, 8, 0, 1, 1));
    CHECK(run_on_engine(engine, scene_graph(&scene, empty)) == 0);
    scene_close(&scene, engine);
}

static void test_bad_indices(void) {
    struct scene scene = scene_open(3);
    struct ggml_context *context = scene.context;
    struct ggml_tensor *table = scene_tensor(&scene, F32, 32, 5, 1, 1),
                       *rows = scene_tensor(&scene, F32, 32, 3, 1, 1);
    struct ggml_tensor *indices = scene_indices(&scene, GGML_TYPE_I32, 5, 3, 1, 1);
    struct ggml_tensor *nodes[] = {
        ggml_get_rows(context, table, indices),
        ggml_set_rows(context, table, rows, indices),
        ggml_add_id(context, rows, table, indices),
        ggml_mul_mat_id(context, scene_tensor(&scene, GGML_TYPE_Q4_0, 32, 8, 5, 1), rows, indices),
    };
    static const int32_t values[] = {5, -1, INT32_MAX, INT32_MIN, 4};
    for (size_t i = 0; i < COUNT_OF(nodes); i++) {
        struct engine_plan *plan;
        CHECK_OK(engine_prepare(engine, scene_graph(&scene, nodes[i]), &plan, &error));
        for (size_t v = 0; v < COUNT_OF(values); v++) {
            ((int32_t *)indices->data)[2] = values[v];
            CHECK(engine_run(engine, plan, &error) == (values[v] == 4 ? STATUS_OK : STATUS_INVALID));
            CHECK(strstr(error.text, ggml_op_name(nodes[i]->op)));
        }
        engine_plan_free(plan);
    }
    scene_close(&scene, engine);
}

static struct ggml_tensor *sample_node(struct scene *scene, int which) {
    struct ggml_context *context = scene->context;
    struct ggml_tensor *a = scene_tensor(scene, F32, 64, 4, 2, 1), *b = scene_tensor(scene, F32, 64, 4, 2, 1);
    struct ggml_tensor *halves = scene_tensor(scene, GGML_TYPE_F16, 64, 64, 2, 1);
    struct ggml_tensor *blocks = scene_tensor(scene, GGML_TYPE_Q8_0, 64, 16, 2, 1);
    struct ggml_tensor *mask = scene_tensor(scene, GGML_TYPE_F16, 64, 4, 1, 1);
    struct ggml_tensor *ids = scene_indices(scene, GGML_TYPE_I32, 2, 4, 2, 1);
    struct ggml_tensor *positions = scene_indices(scene, GGML_TYPE_I32, 9, 2, 1, 1);
    struct ggml_tensor *sinks = scene_tensor(scene, F32, 2, 1, 1, 1);
    struct ggml_tensor *keys = scene_tensor(scene, F32, 4, 2, 2, 1);
    struct ggml_tensor *nodes[] = {
        ggml_mul_mat(context, blocks, a),
        ggml_mul_mat(context, halves, a),
        ggml_mul_mat_id(context, blocks, a, ids),
        ggml_flash_attn_ext(context, a, halves, ggml_cast(context, halves, GGML_TYPE_F16), mask, 1, 0, 0),
        ggml_soft_max_ext(context, a, mask, 1, 0),
        ggml_add(context, a, b),
        ggml_add_id(context, a, b, ids),
        ggml_scale(context, a, 2),
        ggml_rms_norm(context, a, 1),
        ggml_swiglu(context, a),
        ggml_swiglu_split(context, a, b),
        ggml_rope_ext(context, a, positions, scene_tensor(scene, F32, 32, 1, 1, 1), 64, 0, 0, 1e4f, 1, 0, 1,
                      0, 0),
        ggml_get_rows(context, blocks, ids),
        ggml_set_rows(context, halves, a, ids),
        ggml_cast(context, a, GGML_TYPE_Q8_0),
        scan_node(context, (struct ggml_tensor *[]){scene_tensor(scene, F32, 4, 64, 4, 2), a,
                                                    scene_tensor(scene, F32, 4, 2, 1, 1),
                                                    scene_tensor(scene, F32, 4, 4, 1, 1), keys, keys,
                                                    scene_indices(scene, GGML_TYPE_I32, 2, 1, 1, 1)}),
    };
    ggml_flash_attn_ext_add_sinks(nodes[3], sinks);
    ggml_soft_max_add_sinks(nodes[4], sinks);
    return which < (int)COUNT_OF(nodes) ? nodes[which] : NULL;
}

// Gives a tensor another extent or type, and fresh memory of exactly its new size.
static char *distort(struct scene *scene, struct ggml_tensor *tensor) {
    static const enum ggml_type types[] = {F32, GGML_TYPE_F16, GGML_TYPE_I32, GGML_TYPE_Q4_0, GGML_TYPE_I8};
    int dimension = (int)scene_pick(scene, 0, GGML_MAX_DIMS);
    if (dimension == GGML_MAX_DIMS) {
        tensor->type = types[scene_pick(scene, 0, COUNT_OF(types) - 1)];
    } else {
        int64_t extents[] = {tensor->ne[dimension] / 2, tensor->ne[dimension] + 1, 2 * tensor->ne[dimension],
                             1};
        tensor->ne[dimension] = extents[scene_pick(scene, 0, COUNT_OF(extents) - 1)];
    }
    tensor->nb[0] = ggml_type_size(tensor->type);
    tensor->nb[1] = tensor->nb[0] * (tensor->ne[0] / ggml_blck_size(tensor->type));
    for (int i = 2; i < GGML_MAX_DIMS; i++) tensor->nb[i] = tensor->nb[i - 1] * tensor->ne[i - 1];
    return tensor->data = alloc_zeroed(1, ggml_nbytes(tensor));
}

// The engine declines such a node or stays inside its tensors, which a sanitised build verifies.
static void test_disagreeing_shapes(void) {
    int declined_count = 0, accepted_count = 0;
    for (int which = 0, round = 0; round < 1500; round++, which++) {
        struct scene scene = scene_open(round);
        struct ggml_tensor *node = sample_node(&scene, which);
        if (!node) node = sample_node(&scene, which = 0);
        struct ggml_cgraph *graph = scene_graph(&scene, node);
        struct ggml_cgraph slice = graph_slice(graph, graph->node_count - 1, 1);
        int source = (int)scene_pick(&scene, 0, node->op == GGML_OP_SSM_SCAN ? 7 : 4);
        struct ggml_tensor *victim = node->src[source] ? node->src[source] : node, before = *victim;
        char *memory = distort(&scene, victim);
        struct engine_plan *plan = NULL;
        if (engine_prepare(engine, &slice, &plan, &error) == STATUS_OK && !engine_plan_fallback_count(plan)) {
            status result = engine_run(engine, plan, &error);
            CHECK(result == STATUS_OK || result == STATUS_INVALID);
            accepted_count++;
        } else {
            declined_count++;
        }
        engine_plan_free(plan);
        engine_forget(engine, memory, ggml_nbytes(victim));
        free(memory);
        *victim = before;
        scene_close(&scene, engine);
    }
    CHECK(declined_count > 300 && accepted_count > 300);
}

int main(void) {
    engine = start_engine(NULL, 2);
    test_options();
    test_fusion();
    test_states_in_the_cache(false);
    test_states_in_the_cache(true);
    test_mixing_with_ggml();
    test_skipped_nodes();
    test_bad_indices();
    test_disagreeing_shapes();
    engine_destroy(engine);
    return 0;
}
