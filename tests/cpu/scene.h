// Tensors and graphs for the engine's tests. Each tensor has an allocation of exactly its size.
#pragma once

#include "cpu/engine.h"
#include "samples.h"

struct scene {
    struct ggml_context *context;
    uint64_t seed;
    void *allocations[64];
    int allocation_count;
};

struct scene scene_open(uint64_t seed);

// `engine` may be NULL; otherwise it forgets the scene's memory.
void scene_close(struct scene *scene, struct engine *engine);

// Both ends included.
int64_t scene_pick(struct scene *scene, int64_t low, int64_t high);

// Filled with seeded values.
struct ggml_tensor *scene_tensor(struct scene *scene, enum ggml_type type, int64_t ne0, int64_t ne1,
                                 int64_t ne2, int64_t ne3);

// The same as a view, with gaps between the rows and dimensions 1 and 2 sometimes swapped in memory.
struct ggml_tensor *scene_view(struct scene *scene, enum ggml_type type, int64_t ne0, int64_t ne1,
                               int64_t ne2, int64_t ne3);

// I32 or I64 values below `limit`.
struct ggml_tensor *scene_indices(struct scene *scene, enum ggml_type type, int64_t limit, int64_t ne0,
                                  int64_t ne1, int64_t ne2);

// To the nodes that have none yet.
void scene_give_memory(struct scene *scene, struct ggml_cgraph *graph);

// The graph that computes `result`, with its memory.
struct ggml_cgraph *scene_graph(struct scene *scene, struct ggml_tensor *result);

// `instruction_set` may be NULL for the best.
struct engine *start_engine(const char *instruction_set, int thread_count);

// Returns how many nodes went to ggml.
int run_on_engine(struct engine *engine, struct ggml_cgraph *graph);

void run_on_ggml(struct ggml_cgraph *graph);

// As relative_error(), over all the memory that the tensors, or the tensors they view, cover.
double tensor_error(const struct ggml_tensor *actual, const struct ggml_tensor *expected);

bool tensors_equal(const struct ggml_tensor *a, const struct ggml_tensor *b);
