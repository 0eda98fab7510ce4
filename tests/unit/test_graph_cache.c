// Whatever the order in which graphs run, change and lose their buffers, a worker runs the graph that was
// asked for.
#include "base/ggml_abi.h"
#include "check.h"
#include "unit/workers.h"

#include <ggml-alloc.h>

#define BUFFERS 4
#define GRAPHS 40
#define STEPS 3000
// A few graphs of this length fill the cache.
#define LONG_CHAIN 4000

struct cell {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    struct ggml_tensor *value;
    float expected;
};

// Copies one cell to another, and adds `addend` to that `length` times.
struct job {
    struct ggml_context *context;
    struct ggml_cgraph *graph;
    struct cell *from, *to;
    int length, addend;
};

static uint64_t seed = 5;
static ggml_backend_t backend;
static struct cell cells[BUFFERS];
static struct job jobs[GRAPHS];

static void job_forget(struct job *job) {
    ggml_free(job->context);
    *job = (struct job){0};
}

static void cell_close(struct cell *cell) {
    for (struct job *job = jobs; job < jobs + GRAPHS; job++) {
        if (job->from == cell || job->to == cell) job_forget(job);
    }
    ggml_backend_buffer_free(cell->buffer);
    ggml_free(cell->context);
}

// It takes the handle of the one just closed, so an old graph would fit it.
static void cell_open(struct cell *cell) {
    cell->context =
        ggml_init((struct ggml_init_params){.mem_size = ggml_tensor_overhead(), .no_alloc = true});
    cell->value = ggml_new_tensor_1d(cell->context, GGML_TYPE_F32, 1);
    cell->buffer = ggml_backend_alloc_ctx_tensors(cell->context, backend);
    CHECK(cell->buffer);
    cell->expected = 0;
}

// From few enough choices that equal graphs and near ones are common.
static void job_make(struct job *job) {
    static uint64_t last_uid;
    job_forget(job);
    size_t from = random_next(&seed) % BUFFERS;
    job->from = &cells[from];
    job->to = &cells[(from + (size_t)random_between(&seed, 1, BUFFERS - 1)) % BUFFERS];
    job->length = (int)(random_between(&seed, 0, 9) ? random_between(&seed, 1, 3) : LONG_CHAIN);
    job->addend = (int)random_between(&seed, -2, 2);
    size_t room = (size_t)job->length + 8;
    job->context = ggml_init((struct ggml_init_params){.mem_size = room * ggml_tensor_overhead() +
                                                                   ggml_graph_overhead_custom(room, false),
                                                       .no_alloc = true});
    job->graph = ggml_new_graph_custom(job->context, room, false);
    struct ggml_tensor *node = ggml_cpy(job->context, job->from->value, job->to->value);
    for (int i = 0; i <= job->length; i++) {
        if (i) node = ggml_scale_bias_inplace(job->context, node, 1, (float)job->addend);
        CHECK(ggml_backend_view_init(node) == GGML_STATUS_SUCCESS);
        ggml_build_forward_expand(job->graph, node);
    }
    job->graph->uid = random_between(&seed, 0, 1) ? ++last_uid : 0;
}

int main(void) {
    struct address worker = worker_start("CPU", "--no-cache");
    plugin_load(&worker, 1);
    backend = ggml_backend_init_by_name("RPC0", NULL);
    CHECK(backend);
    for (struct cell *cell = cells; cell < cells + BUFFERS; cell++) cell_open(cell);
    for (int step = 0; step < STEPS; step++) {
        if (!random_between(&seed, 0, 199)) {
            struct cell *cell = &cells[random_next(&seed) % BUFFERS];
            cell_close(cell);
            cell_open(cell);
        }
        struct job *job = &jobs[random_next(&seed) % GRAPHS];
        if (!job->graph || !random_between(&seed, 0, 3)) job_make(job);
        CHECK(ggml_backend_graph_compute(backend, job->graph) == GGML_STATUS_SUCCESS);
        job->to->expected = job->from->expected + (float)(job->length * job->addend);
        // Several graphs are in flight between two reads.
        for (struct cell *cell = cells; step % 4 == 0 && cell < cells + BUFFERS; cell++) {
            float value = 0;
            ggml_backend_tensor_get(cell->value, &value, 0, sizeof value);
            CHECK_THAT(value == cell->expected, "step %d gave %g, not %g", step, value, cell->expected);
        }
    }
    for (struct cell *cell = cells; cell < cells + BUFFERS; cell++) cell_close(cell);
    ggml_backend_free(backend);
    return 0;
}
