// Caravan's CPU engine: runs ggml graphs whose tensors lie in host memory on its own kernels, and hands the
// ops it does not cover to ggml's CPU backend.
//
// Threading: one thread calls an engine, and takes part in the work. Engines share nothing.
// Weights: the engine may re-lay weights in place. The caller keeps that invisible by announcing every access
// of its own with engine_expose() or engine_forget().
#pragma once

#include "base/ggml_abi.h"
#include "base/status.h"

struct engine;
struct engine_plan;

struct engine_options {
    int thread_count; // the caller's thread included
};

// The threads worth using here: physical cores, within the affinity mask and the cgroup's CPU limit.
int engine_default_thread_count(void);

// The instruction set that engines use in this process, such as "avx2" or "portable".
const char *engine_instruction_set(void);

// ggml's backends must be loaded already.
MUST_CHECK status engine_create(const struct engine_options *options, struct engine **engine,
                                struct error *error);

// Accepts NULL. Free its plans first.
void engine_destroy(struct engine *engine);

// `graph` must outlive the plan and stay unchanged. The caller has checked that every tensor lies inside its
// buffer; index values are checked here, at each run.
MUST_CHECK status engine_prepare(struct engine *engine, struct ggml_cgraph *graph, struct engine_plan **plan,
                                 struct error *error);

// Returns when the results are in memory. A plan stays valid whatever happened to weight layouts since.
MUST_CHECK status engine_run(struct engine *engine, struct engine_plan *plan, struct error *error);

// Accepts NULL.
void engine_plan_free(struct engine_plan *plan);

// How many of the plan's nodes go to ggml's CPU backend.
int engine_plan_fallback_count(const struct engine_plan *plan);

// Call before reading or writing these bytes: weights that overlap them return to the standard layout.
// Cheap when none does.
void engine_expose(struct engine *engine, const void *data, size_t size_bytes);

// Copies bytes out in the standard layout, and leaves the layouts as they are.
void engine_read(struct engine *engine, const void *data, size_t size_bytes, void *copy);

// Lays a tensor out now, as the first graph to multiply by it would. A wrong guess costs only time.
void engine_expect_weights(struct engine *engine, const struct ggml_tensor *weights);

// Call before releasing a whole buffer, after freeing the plans that use it.
void engine_forget(struct engine *engine, const void *data, size_t size_bytes);
