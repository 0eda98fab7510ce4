#include "fuzz/execution.h"

#include "cpu/engine.h"
#include "cpu/ops/op.h"
#include "fuzz/scene.h"

#define MOST_NODES 16
#define MOST_VALUES 16384
#define MOST_STEPS (1 << 17)

static struct error error;

// Strides of zero let a small buffer hold a tensor of any size.
static bool suits(const struct inflated_graph *inflated) {
    const struct kernels *kernels = NULL;
    CHECK_OK(kernels_choose(&kernels, &error));
    int node_count = 0;
    for (const struct ggml_tensor *tensor = inflated->tensors;
         tensor < inflated->tensors + inflated->tensor_count; tensor++) {
        if (ggml_nelements(tensor) > MOST_VALUES) return false;
        if (!node_computes(tensor)) continue;
        if (!op_find(kernels, tensor) || ++node_count > MOST_NODES) return false;
        bool is_attention = tensor->op == GGML_OP_FLASH_ATTN_EXT;
        int64_t depth = is_attention ? tensor->src[1]->ne[1] : tensor->src[0]->ne[0];
        if (ggml_nelements(tensor) * depth > MOST_STEPS) return false;
    }
    return node_count;
}

static const uint8_t *contents(bool with_noise) {
    static uint64_t words[2][SCENE_BUFFER_BYTES / sizeof(uint64_t)];
    for (size_t i = 0; !words[1][COUNT_OF(words[1]) - 1]; i++) {
        words[0][i] = i % 2;
        words[1][i] = (i + 1) * 0x9e3779b97f4a7c15;
    }
    return (const uint8_t *)words[with_noise];
}

static void undo_results(const struct ggml_cgraph *graph, const uint8_t *before) {
    for (int i = 0; i < graph->node_count; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (!node_computes(node)) continue;
        size_t offset = (uintptr_t)node->data - (uintptr_t)ggml_backend_buffer_get_base(node->buffer);
        memcpy(node->data, before + offset, ggml_nbytes(node));
    }
}

void execute_on_engine(const struct inflated_graph *inflated, bool with_noise) {
    static struct engine *engine;
    if (!suits(inflated)) return;
    if (!engine) {
        ggml_backend_load_all();
        CHECK_OK(engine_create(&(struct engine_options){.thread_count = 1}, &engine, &error));
    }
    const uint8_t *before = contents(with_noise);
    ggml_backend_buffer_t *buffers = scene_buffers()->buffers + 1;
    for (int i = 0; i < SCENE_BUFFERS; i++)
        memcpy(ggml_backend_buffer_get_base(buffers[i]), before, buffers[i]->size);
    struct engine_plan *plan = NULL;
    CHECK_OK(engine_prepare(engine, inflated->graph, &plan, &error));
    status result = engine_run(engine, plan, &error);
    HOLDS(result == STATUS_OK || result == STATUS_INVALID);
    engine_plan_free(plan);
    for (int i = 0; i < SCENE_BUFFERS; i++) {
        engine_expose(engine, ggml_backend_buffer_get_base(buffers[i]), buffers[i]->size);
        engine_forget(engine, ggml_backend_buffer_get_base(buffers[i]), buffers[i]->size);
    }
    undo_results(inflated->graph, before);
    for (int i = 0; i < SCENE_BUFFERS; i++)
        HOLDS(memcmp(ggml_backend_buffer_get_base(buffers[i]), before, buffers[i]->size) == 0);
}
