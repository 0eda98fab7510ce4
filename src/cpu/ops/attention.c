// FLASH_ATTN_EXT. A task takes a block of the queries that share a key head through a range of keys, one tile
// of keys at a time, with a running softmax. Grouped heads thus read the cache once.
#include "cpu/ops/op.h"

#include <math.h>

#define BLOCK_QUERIES 96
#define TILE_KEYS 128
#define MAX_HEAD_SIZE 1024

// With fewer blocks than this, the keys are split too. Splits follow from the shapes alone, so that results
// do not depend on the thread count.
#define ENOUGH_TASKS 32
#define MIN_SPLIT_KEYS 512

// For this many queries it pays to copy a tile of values together, as floats.
#define GATHER_FROM_QUERIES 12

#define GRAIN_MULTIPLICATIONS 32768
#define HALF_MINUS_INFINITY 0xfc00

struct attention {
    const struct workspace *workspace;
    const struct ggml_tensor *node, *q, *k, *v, *mask, *sinks;
    int64_t group_size;  // query heads to a key head
    int64_t query_count; // of one key head in one sequence: by token, then by head
    int64_t block_count; // likewise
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
};

// A task's scratch.
struct tile {
    _Alignas(64) float scores[BLOCK_QUERIES][TILE_KEYS];
    float *score_rows[BLOCK_QUERIES];
    const void *queries[BLOCK_QUERIES];
    const uint16_t *masks[BLOCK_QUERIES];
    float slopes[BLOCK_QUERIES];
    struct state *states[BLOCK_QUERIES];
    float *values[BLOCK_QUERIES];
    _Alignas(64) float query_copies[BLOCK_QUERIES * MAX_HEAD_SIZE];
    float gathered[TILE_KEYS * MAX_HEAD_SIZE];
    uint8_t own_states[BLOCK_QUERIES * (sizeof(struct state) + MAX_HEAD_SIZE * sizeof(float))];
};

_Static_assert(sizeof(struct tile) <= THREAD_STAGING_BYTES, "a tile lives in the staging");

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
static void trim_masked(const struct tile *tile, int query_count, int64_t *first, int64_t *end) {
    int64_t low = *end, high = *first;
    for (int query = 0; query < query_count; query++) {
        const uint16_t *mask = tile->masks[query];
        if (query > 0 && mask == tile->masks[query - 1]) continue;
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
                                               bool gathers, struct tile *tile, struct product_job *job) {
    const struct kernels *kernels = attention->workspace->kernels;
    job->weights = tensor_row(cache, first);
    job->row_stride = cache->nb[1];
    job->depth = cache->ne[0];
    if (!gathers && kernels->floats[cache->type].multiply) return &kernels->floats[cache->type];
    ggml_to_float_t to_float = type_to_float(kernels, cache->type);
    for (int64_t row = 0; row < job->row_count; row++) {
        to_float(job->weights + row * job->row_stride, tile->gathered + row * job->depth, job->depth);
    }
    job->weights = (const uint8_t *)tile->gathered;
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
static void weigh_keys(const struct attention *attention, struct tile *tile, int query_count,
                       int64_t first_key, int64_t key_count) {
    const struct row_kernels *kernels = attention->workspace->kernels->rows;
    struct score_bias bias = {.scale = node_float(attention->node, 0),
                              .soft_cap = node_float(attention->node, 2),
                              .mask_is_half = true};
    for (int query = 0; query < query_count; query++) {
        struct state *state = tile->states[query];
        float *scores = tile->scores[query];
        bias.slope = tile->slopes[query];
        bias.mask = attention->mask ? tile->masks[query] + first_key : NULL;
        raise_peak(attention, state, kernels->score(scores, scores, &bias, key_count));
        state->sum += kernels->exponentiate(scores, state->peak == -INFINITY ? 0.0f : state->peak, key_count);
    }
}

static void attend(const struct attention *attention, const struct block *block, int64_t split,
                   struct thread_scratch *scratch) {
    struct tile *tile = (void *)scratch->staging;
    int64_t sequence = block->sequence / (attention->q->ne[3] / attention->k->ne[3]);
    int64_t split_end = MIN((split + 1) * attention->split_keys, attention->k->ne[1]);
    for (int64_t start = split * attention->split_keys; start < split_end; start += TILE_KEYS) {
        int64_t first = start, end = MIN(start + TILE_KEYS, split_end);
        if (attention->mask) trim_masked(tile, block->count, &first, &end);
        if (first >= end) continue;
        struct row_index key = {first, block->key_head, sequence};
        struct product_job job = {.row_count = end - first,
                                  .column_count = block->count,
                                  .inputs = tile->queries,
                                  .outputs = tile->score_rows,
                                  .parts = ALL_PARTS,
                                  .scratch = scratch->product};
        select_rows(attention, attention->k, key, false, tile, &job)->multiply(&job);
        weigh_keys(attention, tile, block->count, first, end - first);
        job.inputs = (const void *const *)tile->score_rows;
        job.outputs = tile->values;
        bool gathers = block->count >= GATHER_FROM_QUERIES;
        select_rows(attention, attention->v, key, gathers, tile, &job)->accumulate(&job);
    }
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
static void begin_query(const struct attention *attention, struct tile *tile, int index,
                        struct row_index query, struct state *state) {
    int64_t head_size = attention->q->ne[0];
    tile->queries[index] = memcpy(tile->query_copies + index * head_size, tensor_row(attention->q, query),
                                  head_size * sizeof(float));
    tile->score_rows[index] = tile->scores[index];
    tile->masks[index] = attention->mask ? tensor_row_repeated(attention->mask, query) : NULL;
    tile->slopes[index] = alibi_slope(node_float(attention->node, 1), query.i2, attention->q->ne[2]);
    tile->states[index] = memset(state, 0, attention->state_bytes);
    tile->values[index] = state->values;
    state->peak = -INFINITY;
}

static void run_tasks(void *context, int64_t first, int64_t end, int thread) {
    const struct attention *attention = context;
    struct thread_scratch *scratch = &attention->workspace->threads[thread];
    struct tile *tile = (void *)scratch->staging;
    bool is_split = attention->split_count > 1;
    int64_t all_blocks = attention->block_count * attention->k->ne[2] * attention->q->ne[3];
    for (int64_t task = first; task < end; task++) {
        int64_t index = task % all_blocks, split = task / all_blocks;
        struct block block = block_at(attention, index);
        for (int i = 0; i < block.count; i++) {
            struct state *state = is_split ? split_state(attention, index, split, i)
                                           : (void *)(tile->own_states + i * attention->state_bytes);
            begin_query(attention, tile, i, query_at(attention, &block, i), state);
        }
        attend(attention, &block, split, scratch);
        for (int i = 0; !is_split && i < block.count; i++) {
            finish_query(attention, query_at(attention, &block, i), tile->states[i]);
        }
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

static status attention_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0], *q = node->src[0], *k = node->src[1], *v = node->src[2];
    struct attention attention = {workspace, node, q, k, v, node->src[3], .sinks = node->src[4]};
    attention.group_size = q->ne[2] / k->ne[2];
    attention.query_count = q->ne[1] * attention.group_size;
    attention.block_count = (attention.query_count + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
    attention.state_bytes = sizeof(struct state) + GGML_PAD(v->ne[0] * sizeof(float), 64);

    int64_t all_blocks = attention.block_count * k->ne[2] * q->ne[3];
    int64_t block_queries = MIN(attention.query_count, BLOCK_QUERIES);
    int64_t fitting = (int64_t)(SHARED_SCRATCH_BYTES / attention.state_bytes) / (all_blocks * block_queries);
    int64_t splits = MAX(MIN(MIN(ENOUGH_TASKS / all_blocks, k->ne[1] / MIN_SPLIT_KEYS), fitting), 1);
    attention.split_keys = GGML_PAD((k->ne[1] + splits - 1) / splits, TILE_KEYS);
    attention.split_count = (k->ne[1] + attention.split_keys - 1) / attention.split_keys;

    int64_t task_work = block_queries * attention.split_keys * (k->ne[0] + v->ne[0]);
    pool_run(workspace->pool, all_blocks * attention.split_count, GRAIN_MULTIPLICATIONS / task_work + 1,
             run_tasks, &attention);
    if (attention.split_count > 1) {
        int64_t merge_work = block_queries * attention.split_count * v->ne[0];
        pool_run(workspace->pool, all_blocks, GRAIN_MULTIPLICATIONS / merge_work + 1, merge_splits,
                 &attention);
    }
    return STATUS_OK;
}

const struct op op_attention = {.accepts = attention_accepts, .run = attention_run};
