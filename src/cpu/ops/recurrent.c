// The updates of recurrent states: GATED_DELTA_NET and SSM_SCAN.
#include "cpu/ops/states.h"

#include <math.h>

// A task's part of a head's state stays in the L1 cache.
#define TASK_STATE_ROWS 32

#define GRAIN_VALUES 8192
#define MAX_KEY_WIDTH 1024

struct recurrence {
    const struct workspace *workspace;
    const struct ggml_tensor *node;
    int64_t parts; // of a head's state
    struct states states;
};

// A node that also keeps earlier states is ggml's.
static bool delta_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    for (int s = 0; s < DELTA_SOURCE_COUNT; s++) {
        if (!tensor_has_float_rows(node->src[s])) return false;
    }
    const int64_t *ne = node->src[DELTA_VALUES]->ne;
    if (ne[0] > MAX_KEY_WIDTH || !tensor_has_float_rows(node) || !ggml_is_contiguous(node)) return false;
    for (int s = DELTA_QUERIES; s <= DELTA_KEYS; s++) {
        const int64_t *other = node->src[s]->ne;
        if (other[0] != ne[0] || other[2] != ne[2] || ne[3] % other[3]) return false;
    }
    for (int s = DELTA_LOG_DECAYS; s <= DELTA_RATES; s++) {
        if (memcmp(node->src[s]->ne + 1, ne + 1, 3 * sizeof *ne) != 0) return false;
    }
    int64_t decay_count = node->src[DELTA_LOG_DECAYS]->ne[0], state_values = ne[0] * ne[0] * ne[1] * ne[3];
    return (decay_count == 1 || decay_count == ne[0]) && ggml_is_contiguous(node->src[DELTA_STATES]) &&
           ggml_nelements(node->src[DELTA_STATES]) == state_values &&
           ggml_nelements(node) == ggml_nelements(node->src[DELTA_VALUES]) + state_values;
}

static bool scan_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    for (int s = 0; s < SCAN_INDICES; s++) {
        if (!tensor_has_float_rows(node->src[s])) return false;
    }
    const struct ggml_tensor *cache = node->src[SCAN_CACHE], *keys = node->src[SCAN_KEYS],
                             *indices = node->src[SCAN_INDICES];
    const int64_t *ne = node->src[SCAN_VALUES]->ne, *log_decays = node->src[SCAN_LOG_DECAYS]->ne,
                  width = cache->ne[0];
    bool has_states = width <= MAX_KEY_WIDTH && cache->ne[1] == ne[0] && cache->ne[2] == ne[1] &&
                      ggml_is_contiguous(cache) && tensor_has_rows(indices) &&
                      indices->type == GGML_TYPE_I32 && indices->ne[0] == ne[3];
    bool has_keys = keys->ne[0] == width && ne[1] % keys->ne[1] == 0 && keys->ne[2] == ne[2] &&
                    keys->ne[3] == ne[3] && ggml_are_same_shape(keys, node->src[SCAN_QUERIES]);
    bool has_decays = memcmp(node->src[SCAN_STEPS]->ne, ne + 1, 3 * sizeof *ne) == 0 &&
                      log_decays[1] == ne[1] && (log_decays[0] == 1 || log_decays[0] == width);
    return has_states && has_keys && has_decays && tensor_has_float_rows(node) && ggml_is_contiguous(node) &&
           !tensors_overlap(node, indices) && ggml_nelements(node) == ne[0] * ne[1] * (ne[2] + width) * ne[3];
}

// From `count` logarithms, each times `factor`: one for each column, or one for all.
static void fill_decays(const float *logarithms, int64_t count, float factor, int64_t width,
                        const struct row_kernels *kernels, float *decays) {
    if (count == 1) {
        float decay = expf(*logarithms * factor);
        for (int64_t i = 0; i < width; i++) decays[i] = decay;
    } else {
        kernels->scale(decays, logarithms, factor, 0.0f, width);
        kernels->exponentiate(decays, 0.0f, width);
    }
}

// Value heads take the key heads in turn, and consecutive sequences share one.
static const float *shared_row(const struct ggml_tensor *node, int source, struct row_index row) {
    const struct ggml_tensor *tensor = node->src[source];
    row.i3 /= node->src[DELTA_VALUES]->ne[3] / tensor->ne[3];
    return tensor_row_repeated(tensor, row);
}

static void aim_delta(const struct ggml_tensor *node, struct row_index row, const struct row_kernels *kernels,
                      float *decays, struct state_step *step) {
    const struct ggml_tensor *logarithms = node->src[DELTA_LOG_DECAYS];
    fill_decays(tensor_row(logarithms, row), logarithms->ne[0], 1.0f, step->width, kernels, decays);
    step->query = shared_row(node, DELTA_QUERIES, row);
    step->key = shared_row(node, DELTA_KEYS, row);
    step->rate = *(const float *)tensor_row(node->src[DELTA_RATES], row);
}

// Consecutive heads share a key.
static void aim_scan(const struct ggml_tensor *node, struct row_index row, const struct row_kernels *kernels,
                     float *decays, struct state_step *step) {
    const struct ggml_tensor *logarithms = node->src[SCAN_LOG_DECAYS];
    float raw =
        ((const float *)tensor_row(node->src[SCAN_STEPS], (struct row_index){row.i2, row.i3, 0}))[row.i1];
    step->rate = fmaxf(raw, 0.0f) + log1pf(expf(-fabsf(raw))); // softplus
    fill_decays(tensor_row(logarithms, (struct row_index){.i1 = row.i1}), logarithms->ne[0], step->rate,
                step->width, kernels, decays);
    row.i1 /= node->src[SCAN_VALUES]->ne[1] / node->src[SCAN_KEYS]->ne[1];
    step->query = tensor_row(node->src[SCAN_QUERIES], row);
    step->key = tensor_row(node->src[SCAN_KEYS], row);
}

static int64_t key_width(const struct ggml_tensor *node) {
    return node->src[node->op == GGML_OP_SSM_SCAN ? SCAN_KEYS : DELTA_KEYS]->ne[0];
}

// The rows of a state never meet, so a task takes a few of them through all the tokens.
static void update_parts(void *context, int64_t first, int64_t end, int thread) {
    const struct recurrence *recurrence = context;
    const struct kernels *kernels = recurrence->workspace->kernels;
    const struct states states = recurrence->states;
    const struct ggml_tensor *node = recurrence->node, *values = update_values(node);
    const int64_t width = key_width(node), rows = values->ne[0], heads = values->ne[1],
                  tokens = values->ne[2];
    const bool is_delta = node->op == GGML_OP_GATED_DELTA_NET;
    float *decays = (float *)recurrence->workspace->threads[thread].staging, *outputs = node->data;
    for (int64_t task = first; task < end; task++) {
        int64_t state = task / recurrence->parts, first_row = task % recurrence->parts * TASK_STATE_ROWS;
        struct row_index row = {state % heads, 0, state / heads};
        int64_t source = states.places ? states.places[row.i3] * heads + row.i1 : state;
        struct state_step step = {.before = states.before + (source * rows + first_row) * width,
                                  .after = states.after + (state * rows + first_row) * width,
                                  .row_count = MIN(TASK_STATE_ROWS, rows - first_row),
                                  .width = width,
                                  .decays = decays,
                                  .output_scale = is_delta ? 1.0f / sqrtf((float)width) : 1.0f,
                                  .corrects = is_delta};
        for (; row.i2 < tokens; row.i2++) {
            (is_delta ? aim_delta : aim_scan)(node, row, kernels->rows, decays, &step);
            step.values = (const float *)tensor_row(values, row) + first_row;
            step.outputs = outputs + ((row.i3 * tokens + row.i2) * heads + row.i1) * rows + first_row;
            kernels->recurrent->update(&step);
            step.before = step.after;
        }
    }
}

static void update_states(const struct workspace *workspace, const struct ggml_tensor *node,
                          struct states states) {
    const int64_t *ne = update_values(node)->ne;
    struct recurrence recurrence = {workspace, node, (ne[0] - 1) / TASK_STATE_ROWS + 1, states};
    pool_run(workspace->pool, recurrence.parts * ne[1] * ne[3],
             GRAIN_VALUES / (MIN(TASK_STATE_ROWS, ne[0]) * key_width(node) * ne[2]) + 1, update_parts,
             &recurrence);
}

static status update_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    return states_update(workspace, step, update_states, error);
}

const struct op op_delta_net = {.accepts = delta_accepts, .run = update_run};
const struct op op_scan = {.accepts = scan_accepts, .run = update_run};
