#include "cpu/engine.h"

#include "cpu/fallback.h"
#include "cpu/layouts.h"
#include "cpu/ops/op.h"
#include "cpu/ops/states.h"
#include "cpu/sparsity.h"

#include <stdlib.h>
#include <sys/mman.h>

struct engine {
    struct workspace workspace;
    struct layouts layouts;
    struct fallback fallback;
    bool skips_zeros;
};

struct engine_plan {
    struct ggml_cgraph *graph;
    uint64_t generation; // of the layouts, when the steps last agreed with them
    int step_count;
    struct step steps[];
};

const char *engine_instruction_set(void) {
    const struct kernels *kernels;
    struct error error;
    return kernels_choose(&kernels, &error) == STATUS_OK ? kernels->name : "unavailable";
}

static size_t scratch_bytes(const struct workspace *workspace) {
    return SHARED_SCRATCH_BYTES + workspace->thread_count * sizeof(struct thread_scratch);
}

static status engine_start(struct engine *engine, struct error *error) {
    struct workspace *workspace = &engine->workspace;
    TRY(kernels_choose(&workspace->kernels, error));
    TRY(sparsity_setting(&engine->skips_zeros, error));
    TRY(fallback_open(&engine->fallback, error));
    size_t size = scratch_bytes(workspace);
    uint8_t *scratch = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (scratch == MAP_FAILED) {
        return FAIL(error, STATUS_NO_MEMORY, "no memory for the scratch of %d threads",
                    workspace->thread_count);
    }
#ifdef MADV_NOHUGEPAGE
    // A thread mostly touches a small part of its scratch, which a huge page would make resident whole.
    madvise(scratch + SHARED_SCRATCH_BYTES, size - SHARED_SCRATCH_BYTES, MADV_NOHUGEPAGE);
#endif
    workspace->shared = scratch;
    workspace->threads = (void *)(scratch + SHARED_SCRATCH_BYTES);
    return pool_create(workspace->thread_count, &workspace->pool, error);
}

status engine_create(const struct engine_options *options, struct engine **created, struct error *error) {
    if (options->thread_count < 1 || options->thread_count > GGML_MAX_N_THREADS) {
        return FAIL(error, STATUS_INVALID, "cannot compute on %d threads; use 1 to %d", options->thread_count,
                    GGML_MAX_N_THREADS);
    }
    struct engine *engine = alloc_zeroed(1, sizeof *engine);
    engine->workspace.thread_count = options->thread_count;
    engine->layouts.workspace = &engine->workspace;
    status result = engine_start(engine, error);
    if (result != STATUS_OK) {
        engine_destroy(engine);
        return result;
    }
    *created = engine;
    return STATUS_OK;
}

void engine_destroy(struct engine *engine) {
    if (!engine) return;
    pool_destroy(engine->workspace.pool);
    if (engine->workspace.shared) munmap(engine->workspace.shared, scratch_bytes(&engine->workspace));
    layouts_release(&engine->layouts);
    fallback_close(&engine->fallback);
    free(engine);
}

// Neighbouring nodes that go to ggml share a step, as do the nodes of a fusion.
static status choose_steps(struct engine *engine, struct engine_plan *plan, struct error *error) {
    const struct ggml_cgraph *graph = plan->graph;
    struct step *last = NULL;
    for (int index = 0; index < graph->node_count; index++) {
        struct ggml_tensor *node = graph->nodes[index];
        if (!node_computes(node)) continue;
        const struct op *op = op_find(engine->workspace.kernels, node);
        if (!op) TRY(fallback_check(&engine->fallback, node, error));
        bool is_next = last && last->first + last->count == index;
        if (last && !last->op && !op) {
            last->count = index + 1 - last->first;
        } else if (is_next && last->op && op && last->op->absorbs && last->op->absorbs(graph, last, node)) {
            last->count++;
        } else {
            last = &plan->steps[plan->step_count++];
            *last = (struct step){.op = op, .nodes = graph->nodes + index, .first = index, .count = 1};
        }
    }
    return STATUS_OK;
}

static void expose_tensor(struct engine *engine, const struct ggml_tensor *tensor) {
    if (tensor && tensor->data) layouts_expose(&engine->layouts, tensor->data, ggml_nbytes(tensor));
}

static bool reads_panels(const struct engine *engine, const struct step *step) {
    return step->op && step->op->weights != WEIGHTS_STANDARD &&
           layouts_holds(&engine->layouts, step->nodes[0]->src[0]);
}

// Restores the weights that the plan touches in any way but as panels, lays out those still proposed, and
// tells each step what it will find.
static void agree_on_layouts(struct engine *engine, struct engine_plan *plan) {
    for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        for (int i = 0; i < step->count; i++) {
            const struct ggml_tensor *node = step->nodes[i];
            if (!node_computes(node)) continue;
            expose_tensor(engine, node);
            for (int s = i == 0 && reads_panels(engine, step); s < GGML_MAX_SRC; s++) {
                expose_tensor(engine, node->src[s]);
            }
        }
    }
    layouts_commit(&engine->layouts);
    for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        step->is_laid = reads_panels(engine, step);
    }
    plan->generation = engine->layouts.generation;
}

status engine_prepare(struct engine *engine, struct ggml_cgraph *graph, struct engine_plan **prepared,
                      struct error *error) {
    struct engine_plan *plan = alloc_zeroed(1, sizeof *plan + graph->node_count * sizeof *plan->steps);
    plan->graph = graph;
    status result = choose_steps(engine, plan, error);
    if (result != STATUS_OK) {
        free(plan);
        return result;
    }
    plan = alloc_resized(plan, sizeof *plan + plan->step_count * sizeof *plan->steps);
    for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        states_merge_copies(graph, plan->steps, step, plan->steps + plan->step_count);
        if (step->op && step->op->weights == WEIGHTS_WANT_PANELS) {
            layouts_propose(&engine->layouts, step->nodes[0]->src[0]);
            step->expects_zeros = engine->skips_zeros && sparsity_is_expected(step->nodes[0]->src[1]);
        }
    }
    agree_on_layouts(engine, plan);
    *prepared = plan;
    return STATUS_OK;
}

static void adapt_to_inputs(struct engine *engine, struct step *step) {
    const struct ggml_tensor *node = step->nodes[0];
    step->slab_rows = 0;
    if (!step->is_laid) return;
    step->density = step->expects_zeros ? sparsity_sample_density(node->src[1]) : 1.0f;
    step->slab_rows = layouts_adapt(&engine->layouts, node->src[0], step->op->weights == WEIGHTS_WANT_PANELS,
                                    sparsity_of_batch(engine->workspace.kernels, node, step->density));
}

status engine_run(struct engine *engine, struct engine_plan *plan, struct error *error) {
    if (plan->generation != engine->layouts.generation) agree_on_layouts(engine, plan);
    for (struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (step->is_merged) continue;
        if (step->op) {
            adapt_to_inputs(engine, step);
            TRY(step->op->run(&engine->workspace, step, error));
        } else {
            struct ggml_cgraph nodes = graph_slice(plan->graph, step->first, step->count);
            TRY(fallback_run(&engine->fallback, &engine->workspace, &nodes, error));
        }
    }
    return STATUS_OK;
}

void engine_plan_free(struct engine_plan *plan) {
    free(plan);
}

int engine_plan_fallback_count(const struct engine_plan *plan) {
    int count = 0;
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        for (int i = 0; !step->op && i < step->count; i++) count += node_computes(step->nodes[i]);
    }
    return count;
}

void engine_expose(struct engine *engine, const void *data, size_t size_bytes) {
    layouts_expose(&engine->layouts, data, size_bytes);
}

void engine_read(struct engine *engine, const void *data, size_t size_bytes, void *copy) {
    layouts_read(&engine->layouts, data, size_bytes, copy);
}

void engine_expect_weights(struct engine *engine, const struct ggml_tensor *weights) {
    layouts_propose(&engine->layouts, weights);
    layouts_commit(&engine->layouts);
}

void engine_forget(struct engine *engine, const void *data, size_t size_bytes) {
    layouts_forget(&engine->layouts, data, size_bytes);
}
