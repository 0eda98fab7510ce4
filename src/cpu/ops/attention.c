// FLASH_ATTN_EXT. A task takes a block of the queries that share a key head through a range of keys, one tile
// of keys at a time, with a running softmax. Grouped heads thus read the cache once.
//
// With few queries, memory is the limit, and a cache that interleaves its heads is slow to read one head at a
// time. A task then takes a bundle of blocks, one for each key head, through short tiles, and prefetches
// the next tile front to back.
#include "cpu/ops/op.h"

#include <math.h>

#define BLOCK_QUERIES 96
#define BUNDLE_QUERIES 192
#define TILE_KEYS 128
#define SHORT_TILE_KEYS 32
#define MAX_HEAD_SIZE 1024

// With fewer blocks than this, or few queries in each, the keys are split too. Splits follow from the shapes
// alone, so that results do not depend on the thread count.
#define ENOUGH_TASKS 32
#define MIN_SPLIT_KEYS 256

// From this many queries to a key head, it pays to copy a tile of values together, as floats.
#define MANY_QUERIES 12

#define GRAIN_MULTIPLICATIONS 32768
#define HALF_MINUS_INFINITY 0xfc00

struct attention {
    const struct workspace *workspace;
    const struct ggml_tensor *node, *q, *k, *v, *mask, *sinks;
    int64_t group_size;  // query heads to a key head
    int64_t query_count; // of one key head in one sequence: by token, then by head
    int64_t block_count; // likewise
    int64_t all_blocks;
    int64_t bundle_size; // blocks in a task
    int64_t split_count;
    int64_t split_keys;
    size_t state_bytes;
};

// One query's softmax so far.
struct state {
    float peak;
    float sum;
    _Alignas(64) float values[];
};

struct block {
    int64_t sequence;
    int64_t key_head;
    int64_t first_query;
    int count;
    int first_slot; // of its queries in the task's arrays
};

// A task's scratch.
struct task {
    _Alignas(64) float scores[BLOCK_QUERIES][TILE_KEYS];
    float *score_rows[BLOCK_QUERIES];
    struct block blocks[BUNDLE_QUERIES];
    const void *queries[BUNDLE_QUERIES];
    const uint16_t *masks[BUNDLE_QUERIES];
    float slopes[BUNDLE_QUERIES];
    struct state *states[BUNDLE_QUERIES];
    float *values[BUNDLE_QUERIES];
    _Alignas(64) float query_copies[BUNDLE_QUERIES * MAX_HEAD_SIZE];
    float gathered[TILE_KEYS * MAX_HEAD_SIZE];
    uint8_t own_states[BUNDLE_QUERIES * (sizeof(struct state) + MAX_HEAD_SIZE * sizeof(float))];
};

_Static_assert(sizeof(struct task) <= THREAD_STAGING_BYTES, "a task lives in the staging");

static bool is_cache(const struct kernels *kernels, const struct ggml_tensor *cache,
                     const struct ggml_tensor *q) {
    return tensor_has_rows(cache) && type_to_float(kernels, cache->type) && cache->ne[0] <= MAX_HEAD_SIZE &&
           q->ne[2] % cache->ne[2] == 0 && q->ne[3] % cache->ne[3] == 0;
}

static bool attention_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const struct ggml_tensor *mask = node->src[3], *sinks = node->src[4];
    if (!tensor_has_float_rows(node) || !tensor_has_float_rows(q)) return false;
    if (!is_cache(kernels, k, q) || !is_cache(kernels, v, q)) return false;
    if (sinks && !(tensor_has_float_rows(sinks) && sinks->ne[0] >= q->ne[2])) return false;
    if (mask && !(tensor_has_rows(mask) && mask->type == GGML_TYPE_F16 && mask->ne[0] >= k->ne[1] &&
                  mask->ne[1] >= q->ne[1])) {
        return false;
    }
    return k->ne[0] == q->ne[0] && v->ne[1] == k->ne[1] && v->ne[2] == k->ne[2] && v->ne[3] == k->ne[3] &&
           node->ne[0] == v->ne[0] && node->ne[1] == q->ne[2] && node->ne[2] == q->ne[1] &&
           node->ne[3] == q->ne[3];
}

// Under a causal mask the last blocks are the longest, so they go first.
static struct block block_at(const struct attention *attention, int64_t index) {
    int64_t heads = attention->k->ne[2], blocks = attention->block_count;
    int64_t first_query = (blocks - 1 - index % blocks) * BLOCK_QUERIES;
    return (struct block){.sequence = index / blocks / heads,
                          .key_head = index / blocks % heads,
                          .first_query = first_query,
                          .count = (int)MIN(BLOCK_QUERIES, attention->query_count - first_query)};
}

// A query's token, head and sequence.
static struct row_index query_at(const struct attention *attention, const struct block *block, int index) {
    int64_t query = block->first_query + index, group_size = attention->group_size;
    return (struct row_index){query / group_size, block->key_head * group_size + query % group_size,
                              block->sequence};
}

static struct state *split_state(const struct attention *attention, int64_t block, int64_t split, int query) {
    int64_t slot =
        (block * attention->split_count + split) * MIN(attention->query_count, BLOCK_QUERIES) + query;
    return (void *)((uint8_t *)attention->workspace->shared + slot * attention->state_bytes);
}

// Narrows [*first, *end) to the keys that some query of the block may see.
static void trim_masked(const uint16_t *const *masks, int query_count, int64_t *first, int64_t *end) {
    int64_t low = *end, high = *first;
    for (int query = 0; query < query_count; query++) {
        const uint16_t *mask = masks[query];
        if (query > 0 && mask == masks[query - 1]) continue;
        int64_t at = *first;
        for (uint64_t four; at + 4 <= low; at += 4) {
            memcpy(&four, mask + at, sizeof four);
            if (four != HALF_MINUS_INFINITY * 0x0001000100010001u) break;
        }
        while (at < low && mask[at] == HALF_MINUS_INFINITY) at++;
        low = at;
        if (low == *end) continue;
        for (at = *end; at > high && mask[at - 1] == HALF_MINUS_INFINITY;) at--;
        high = at;
    }
    *first = low;
    *end = high;
}

// Points the job at rows of a cache, and returns the kernels that read them.
static const struct float_kernels *select_rows(const struct attention *attention,
                                               const struct ggml_tensor *cache, struct row_index first,
                                               bool gathers, struct task *task, struct product_job *job) {
    const struct kernels *kernels = attention->workspace->kernels;
    job->weights = tensor_row(cache, first);
    job->row_stride = cache->nb[1];
    job->depth = cache->ne[0];
    if (!gathers && kernels->floats[cache->type].multiply) return &kernels->floats[cache->type];
    ggml_to_float_t to_float = type_to_float(kernels, cache->type);
    for (int64_t row = 0; row < job->row_count; row++) {
        to_float(job->weights + row * job->row_stride, task->gathered + row * job->depth, job->depth);
    }
    job->weights = (const uint8_t *)task->gathered;
    job->row_stride = job->depth * sizeof(float);
    return &kernels->floats[GGML_TYPE_F32];
}

static void raise_peak(const struct attention *attention, struct state *state, float peak) {
    if (!(peak > state->peak)) return;
    if (state->peak != -INFINITY) {
        float factor = expf(state->peak - peak);
        state->sum *= factor;
        attention->workspace->kernels->rows->scale(state->values, state->values, factor, 0.0f,
                                                   attention->v->ne[0]);
    }
    state->peak = peak;
}

// Turns a tile's dot products into weights.
static void weigh_keys(const struct attention *attention, struct task *task, const struct block *block,
                       int64_t first_key, int64_t key_count) {
    const struct row_kernels *kernels = attention->workspace->kernels->rows;
    struct score_bias bias = {.scale = node_float(attention->node, 0),
                              .soft_cap = node_float(attention->node, 2),
                              .mask_is_half = true};
    // Two passes, so that the processor can overlap one query's long chain of steps with the next one's.
    for (int query = 0, slot = block->first_slot; query < block->count; query++, slot++) {
        float *scores = task->scores[query];
        bias.slope = task->slopes[slot];
        bias.mask = attention->mask ? task->masks[slot] + first_key : NULL;
        raise_peak(attention, task->states[slot], kernels->score(scores, scores, &bias, key_count));
    }
    for (int query = 0; query < block->count; query++) {
        struct state *state = task->states[block->first_slot + query];
        float peak = state->peak == -INFINITY ? 0.0f : state->peak;
        state->sum += kernels->exponentiate(task->scores[query], peak, key_count);
    }
}

static int64_t tile_keys(const struct attention *attention) {
    return attention->query_count < MANY_QUERIES ? SHORT_TILE_KEYS : TILE_KEYS;
}

// A block's share of the tile after the one at `start`, if the task reads all of that.
static uintptr_t next_tile(const struct attention *attention, const struct ggml_tensor *cache,
                           struct row_index key, int64_t start) {
    if (attention->bundle_size == 1) return 0;
    int64_t keys = tile_keys(attention);
    return (uintptr_t)cache->data + key.i3 * cache->nb[3] + (start + keys) * cache->nb[1] +
           key.i2 * keys * cache->nb[2];
}

static void attend(const struct attention *attention, const struct block *block, int64_t start, int64_t end,
                   struct thread_scratch *scratch) {
    struct task *task = (void *)scratch->staging;
    int64_t first = start;
    if (attention->mask) trim_masked(task->masks + block->first_slot, block->count, &first, &end);
    if (first >= end) return;
    struct row_index key = {first, block->key_head,
                            block->sequence / (attention->q->ne[3] / attention->k->ne[3])};
    struct product_job job = {.row_count = end - first,
                              .column_count = block->count,
                              .inputs = task->queries + block->first_slot,
                              .outputs = task->score_rows,
                              .parts = ALL_PARTS,
                              .ahead = next_tile(attention, attention->k, key, start),
                              .scratch = scratch->product};
    select_rows(attention, attention->k, key, false, task, &job)->multiply(&job);
    weigh_keys(attention, task, block, first, end - first);
    job.inputs = (const void *const *)task->score_rows;
    job.outputs = task->values + block->first_slot;
    job.ahead = next_tile(attention, attention->v, key, start);
    select_rows(attention, attention->v, key, block->count >= MANY_QUERIES, task, &job)->accumulate(&job);
}

static void finish_query(const struct attention *attention, struct row_index query, struct state *state) {
    if (attention->sinks) {
        float sink = ((const float *)attention->sinks->data)[query.i2];
        raise_peak(attention, state, sink);
        if (sink != -INFINITY) state->sum += expf(sink - state->peak);
    }
    float *out = tensor_row(attention->node, (struct row_index){query.i2, query.i1, query.i3});
    float factor = state->sum == 0.0f ? 0.0f : 1.0f / state->sum;
    attention->workspace->kernels->rows->scale(out, state->values, factor, 0.0f, attention->v->ne[0]);
}

// The queries are copied together because their rows, a power of two apart, would evict each other.
static void begin_block(const struct attention *attention, struct task *task, const struct block *block,
                        int64_t index, int64_t split) {
    int64_t head_size = attention->q->ne[0];
    for (int i = 0, slot = block->first_slot; i < block->count; i++, slot++) {
        struct row_index query = query_at(attention, block, i);
        struct state *state = attention->split_count > 1
                                  ? split_state(attention, index, split, i)
                                  : (void *)(task->own_states + slot * attention->state_bytes);
        task->score_rows[i] = task->scores[i];
        task->queries[slot] = memcpy(task->query_copies + slot * head_size, tensor_row(attention->q, query),
                                     head_size * sizeof(float));
        task->masks[slot] = attention->mask ? tensor_row_repeated(attention->mask, query) : NULL;
        task->slopes[slot] = alibi_slope(node_float(attention->node, 1), query.i2, attention->q->ne[2]);
        task->states[slot] = memset(state, 0, attention->state_bytes);
        task->values[slot] = state->values;
        state->peak = -INFINITY;
    }
}

static void run_task(const struct attention *attention, int64_t first_block, int64_t split,
                     struct thread_scratch *scratch) {
    struct task *task = (void *)scratch->staging;
    struct block *blocks_end = task->blocks + attention->bundle_size;
    for (int i = 0; i < attention->bundle_size; i++) {
        task->blocks[i] = block_at(attention, first_block + i);
        task->blocks[i].first_slot = i * task->blocks[i].count;
        begin_block(attention, task, &task->blocks[i], first_block + i, split);
    }
    int64_t end = MIN((split + 1) * attention->split_keys, attention->k->ne[1]), keys = tile_keys(attention);
    for (int64_t start = split * attention->split_keys; start < end; start += keys) {
        for (const struct block *block = task->blocks; block < blocks_end; block++) {
            attend(attention, block, start, MIN(start + keys, end), scratch);
        }
    }
    for (const struct block *block = task->blocks; attention->split_count == 1 && block < blocks_end;
         block++) {
        for (int i = 0; i < block->count; i++) {
            finish_query(attention, query_at(attention, block, i), task->states[block->first_slot + i]);
        }
    }
}

static void run_tasks(void *context, int64_t first, int64_t end, int thread) {
    const struct attention *attention = context;
    for (int64_t task = first; task < end; task++) {
        run_task(attention, task / attention->split_count * attention->bundle_size,
                 task % attention->split_count, &attention->workspace->threads[thread]);
    }
}

static void merge_splits(void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const struct attention *attention = context;
    for (int64_t index = first; index < end; index++) {
        struct block block = block_at(attention, index);
        for (int i = 0; i < block.count; i++) {
            struct state *total = split_state(attention, index, 0, i);
            for (int64_t split = 1; split < attention->split_count; split++) {
                const struct state *part = split_state(attention, index, split, i);
                if (part->sum == 0.0f) continue;
                raise_peak(attention, total, part->peak);
                float factor = expf(part->peak - total->peak);
                total->sum += part->sum * factor;
                attention->workspace->kernels->rows->add_scaled(total->values, part->values, factor,
                                                                attention->v->ne[0]);
            }
            finish_query(attention, query_at(attention, &block, i), total);
        }
    }
}

static void divide_work(struct attention *attention) {
    const struct ggml_tensor *q = attention->q, *k = attention->k, *v = attention->v;
    attention->group_size = q->ne[2] / k->ne[2];
    attention->query_count = q->ne[1] * attention->group_size;
    attention->block_count = (attention->query_count + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
    attention->all_blocks = attention->block_count * k->ne[2] * q->ne[3];
    attention->state_bytes = sizeof(struct state) + GGML_PAD(v->ne[0] * sizeof(float), 64);

    bool may_bundle = attention->query_count < MANY_QUERIES && q->ne[1] * q->ne[2] <= BUNDLE_QUERIES &&
                      k->nb[2] < k->nb[1] && v->nb[2] < v->nb[1];
    int64_t wanted = ENOUGH_TASKS / (may_bundle ? q->ne[3] : attention->all_blocks);
    int64_t states = attention->all_blocks * MIN(attention->query_count, BLOCK_QUERIES);
    int64_t fitting = (int64_t)(SHARED_SCRATCH_BYTES / attention->state_bytes) / states;
    int64_t splits = MAX(MIN(MIN(wanted, k->ne[1] / MIN_SPLIT_KEYS), fitting), 1);
    attention->split_keys = GGML_PAD((k->ne[1] + splits - 1) / splits, tile_keys(attention));
    attention->split_count = (k->ne[1] + attention->split_keys - 1) / attention->split_keys;

    // Bundling changes no result, so it can give way when it would leave threads idle.
    bool bundles =
        may_bundle && attention->split_count * q->ne[3] >= 2 * attention->workspace->thread_count - 1;
    attention->bundle_size = bundles ? k->ne[2] : 1;
}

static status attention_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0], *k = node->src[1], *v = node->src[2];
    struct attention attention = {workspace, node, node->src[0], k, v, node->src[3], .sinks = node->src[4]};
    divide_work(&attention);
    int64_t block_queries = MIN(attention.query_count, BLOCK_QUERIES);
    int64_t task_work = attention.bundle_size * block_queries * attention.split_keys * (k->ne[0] + v->ne[0]);
    pool_run(workspace->pool, attention.all_blocks / attention.bundle_size * attention.split_count,
             GRAIN_MULTIPLICATIONS / task_work + 1, run_tasks, &attention);
    if (attention.split_count > 1) {
        int64_t grain = GRAIN_MULTIPLICATIONS / (block_queries * attention.split_count * v->ne[0]) + 1;
        pool_run(workspace->pool, attention.all_blocks, grain, merge_splits, &attention);
    }
    return STATUS_OK;
}

const struct op op_attention = {.accepts = attention_accepts, .run = attention_run};
