#include "scene.h"

#include "base/alloc.h"

#include <math.h>
#include <string.h>

struct scene scene_open(uint64_t seed) {
    struct ggml_init_params parameters = {.mem_size = 256 * KIB, .no_alloc = true};
    return (struct scene){.context = ggml_init(parameters), .seed = seed};
}

void scene_close(struct scene *scene, struct engine *engine) {
    struct ggml_tensor *tensor = ggml_get_first_tensor(scene->context);
    for (; engine && tensor; tensor = ggml_get_next_tensor(scene->context, tensor)) {
        if (tensor->data && !tensor->view_src) engine_forget(engine, tensor->data, ggml_nbytes(tensor));
    }
    for (int i = 0; i < scene->allocation_count; i++) free(scene->allocations[i]);
    ggml_free(scene->context);
}

int64_t scene_pick(struct scene *scene, int64_t low, int64_t high) {
    return random_between(&scene->seed, low, high);
}

static void give_memory(struct scene *scene, struct ggml_tensor *tensor) {
    CHECK(scene->allocation_count < (int)COUNT_OF(scene->allocations));
    tensor->data = scene->allocations[scene->allocation_count++] = alloc_zeroed(1, ggml_nbytes(tensor));
}

struct ggml_tensor *scene_tensor(struct scene *scene, enum ggml_type type, int64_t ne0, int64_t ne1,
                                 int64_t ne2, int64_t ne3) {
    struct ggml_tensor *tensor = ggml_new_tensor_4d(scene->context, type, ne0, ne1, ne2, ne3);
    give_memory(scene, tensor);
    fill_values(&scene->seed, type, tensor->data, ggml_nelements(tensor));
    return tensor;
}

struct ggml_tensor *scene_view(struct scene *scene, enum ggml_type type, int64_t ne0, int64_t ne1,
                               int64_t ne2, int64_t ne3) {
    bool swaps = scene_pick(scene, 0, 1);
    int64_t gap = ggml_blck_size(type) * scene_pick(scene, 1, 2);
    struct ggml_tensor *whole =
        scene_tensor(scene, type, gap + ne0, swaps ? ne2 : ne1, swaps ? ne1 : ne2, ne3);
    struct ggml_tensor *view =
        ggml_view_4d(scene->context, whole, ne0, whole->ne[1], whole->ne[2], ne3, whole->nb[1], whole->nb[2],
                     whole->nb[3], ggml_row_size(type, gap));
    return swaps ? ggml_permute(scene->context, view, 0, 2, 1, 3) : view;
}

struct ggml_tensor *scene_indices(struct scene *scene, enum ggml_type type, int64_t limit, int64_t ne0,
                                  int64_t ne1, int64_t ne2) {
    struct ggml_tensor *indices = ggml_new_tensor_3d(scene->context, type, ne0, ne1, ne2);
    give_memory(scene, indices);
    for (int64_t i = 0; i < ggml_nelements(indices); i++) {
        int64_t index = scene_pick(scene, 0, limit - 1);
        if (type == GGML_TYPE_I64) ((int64_t *)indices->data)[i] = index;
        if (type == GGML_TYPE_I32) ((int32_t *)indices->data)[i] = (int32_t)index;
    }
    return indices;
}

void scene_give_memory(struct scene *scene, struct ggml_cgraph *graph) {
    for (int i = 0; i < graph->node_count; i++) {
        struct ggml_tensor *node = graph->nodes[i];
        if (node->data) continue;
        if (node->view_src) {
            node->data = (char *)node->view_src->data + node->view_offs;
        } else {
            give_memory(scene, node);
        }
    }
}

struct ggml_cgraph *scene_graph(struct scene *scene, struct ggml_tensor *result) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(scene->context, 64, false);
    ggml_build_forward_expand(graph, result);
    scene_give_memory(scene, graph);
    return graph;
}

static void load_ggml(void) {
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) ggml_backend_load_all();
}

struct engine *start_engine(const char *instruction_set, int thread_count) {
    struct error error;
    struct engine *engine;
    load_ggml();
    CHECK(setenv("CARAVAN_CPU_ISA", instruction_set ? instruction_set : "", 1) == 0);
    CHECK_OK(engine_create(&(struct engine_options){.thread_count = thread_count}, &engine, &error));
    return engine;
}

int run_on_engine(struct engine *engine, struct ggml_cgraph *graph) {
    struct error error;
    struct engine_plan *plan;
    CHECK_OK(engine_prepare(engine, graph, &plan, &error));
    CHECK_OK(engine_run(engine, plan, &error));
    int fallback_count = engine_plan_fallback_count(plan);
    engine_plan_free(plan);
    return fallback_count;
}

void run_on_ggml(struct ggml_cgraph *graph) {
    load_ggml();
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    ggml_backend_t backend = ggml_backend_dev_init(device, NULL);
    ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads"))(backend, 1);
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_free(backend);
}

static const struct ggml_tensor *whole(const struct ggml_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

double tensor_error(const struct ggml_tensor *actual, const struct ggml_tensor *expected) {
    if (!type_holds_numbers(actual->type)) return tensors_equal(actual, expected) ? 0 : INFINITY;
    int64_t count = ggml_nelements(whole(expected));
    float *values = alloc_zeroed(2 * count, sizeof *values);
    read_values(actual->type, whole(actual)->data, values, count);
    read_values(expected->type, whole(expected)->data, values + count, count);
    double error = relative_error(values, values + count, count);
    free(values);
    return error;
}

bool tensors_equal(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    return memcmp(whole(a)->data, whole(b)->data, ggml_nbytes(whole(a))) == 0;
}
