// SSM_CONV and GATED_DELTA_NET.
#include "cpu/ops/states.h"

#include <math.h>

// A task's part of the signals, and of a head's state, stays in the L1 cache.
#define TASK_CHANNELS 64
#define TASK_STEPS 32
#define TASK_STATE_ROWS 32

#define GRAIN_VALUES 8192

struct recurrence {
    const struct workspace *workspace;
    const struct ggml_tensor *node;
    int64_t parts; // of a sequence's channels, or of a head's state
    struct states states;
};

static bool convolution_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    const struct ggml_tensor *signals = node->src[0], *filters = node->src[1];
    return tensor_has_float_rows(node) && tensor_has_float_rows(signals) && tensor_has_float_rows(filters) &&
           filters->ne[0] <= CONVOLUTION_MAX_TAPS && signals->ne[0] == filters->ne[0] - 1 + node->ne[1] &&
           signals->ne[1] == node->ne[0] && filters->ne[1] == node->ne[0] && signals->ne[2] == node->ne[2] &&
           node->ne[3] == 1;
}

static void convolve_parts(void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    const struct recurrence *recurrence = context;
    const struct ggml_tensor *node = recurrence->node, *signals = node->src[0], *filters = node->src[1];
    for (int64_t task = first; task < end; task++) {
        int64_t sequence = task / recurrence->parts, channel = task % recurrence->parts * TASK_CHANNELS;
        const uint8_t *rows = tensor_row(signals, (struct row_index){channel, sequence, 0});
        for (int64_t step = 0; step < node->ne[1]; step += TASK_STEPS) {
            recurrence->workspace->kernels->recurrent->convolve(&(struct convolution){
                .signals = rows + step * sizeof(float),
                .signal_stride = signals->nb[1],
                .filters = tensor_row(filters, (struct row_index){.i1 = channel}),
                .filter_stride = filters->nb[1],
                .outputs = (float *)tensor_row(node, (struct row_index){step, sequence, 0}) + channel,
                .output_stride = node->nb[1] / sizeof(float),
                .channel_count = MIN(TASK_CHANNELS, node->ne[0] - channel),
                .step_count = MIN(TASK_STEPS, node->ne[1] - step),
                .tap_count = filters->ne[0]});
        }
    }
}

static status convolution_run(const struct workspace *workspace, const struct step *step,
                              struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0];
    struct recurrence recurrence = {workspace, node, .parts = (node->ne[0] - 1) / TASK_CHANNELS + 1};
    pool_run(workspace->pool, recurrence.parts * node->ne[2],
             GRAIN_VALUES / (TASK_CHANNELS * node->ne[1]) + 1, convolve_parts, &recurrence);
    return STATUS_OK;
}

const struct op op_convolution = {.accepts = convolution_accepts, .run = convolution_run};

enum { QUERIES, KEYS, VALUES, LOG_DECAYS, RATES, STATES = STATES_SOURCE, DELTA_SOURCE_COUNT };

// Values are [width, heads, tokens, sequences]. The node holds the outputs in that shape, then the last
// states. A node that also keeps earlier states is ggml's.
static bool delta_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    for (int s = 0; s < DELTA_SOURCE_COUNT; s++) {
        if (!tensor_has_float_rows(node->src[s])) return false;
    }
    const int64_t *ne = node->src[VALUES]->ne;
    if (ne[0] > (int64_t)KIB || !tensor_has_float_rows(node) || !ggml_is_contiguous(node)) return false;
    for (int s = QUERIES; s <= KEYS; s++) {
        const int64_t *other = node->src[s]->ne;
        if (other[0] != ne[0] || other[2] != ne[2] || ne[3] % other[3]) return false;
    }
    for (int s = LOG_DECAYS; s <= RATES; s++) {
        if (memcmp(node->src[s]->ne + 1, ne + 1, 3 * sizeof *ne) != 0) return false;
    }
    int64_t decay_count = node->src[LOG_DECAYS]->ne[0], state_values = ne[0] * ne[0] * ne[1] * ne[3];
    return (decay_count == 1 || decay_count == ne[0]) && ggml_is_contiguous(node->src[STATES]) &&
           ggml_nelements(node->src[STATES]) == state_values &&
           ggml_nelements(node) == ggml_nelements(node->src[VALUES]) + state_values;
}

// Value heads take the key heads in turn, and consecutive sequences share one.
static const float *shared_row(const struct ggml_tensor *node, int source, struct row_index row) {
    const struct ggml_tensor *tensor = node->src[source];
    row.i3 /= node->src[VALUES]->ne[3] / tensor->ne[3];
    return tensor_row_repeated(tensor, row);
}

static void fill_decays(const struct ggml_tensor *logarithms, struct row_index row, int64_t width,
                        const struct row_kernels *kernels, float *decays) {
    const float *from = tensor_row(logarithms, row);
    if (logarithms->ne[0] == 1) {
        float decay = expf(*from);
        for (int64_t i = 0; i < width; i++) decays[i] = decay;
    } else {
        kernels->exponentiate(memcpy(decays, from, width * sizeof *from), 0.0f, width);
    }
}

// The rows of a state never meet, so a task takes a few of them through all the tokens.
static void run_delta_parts(void *context, int64_t first, int64_t end, int thread) {
    const struct recurrence *recurrence = context;
    const struct kernels *kernels = recurrence->workspace->kernels;
    const struct ggml_tensor *node = recurrence->node, *values = node->src[VALUES];
    const int64_t width = values->ne[0], heads = values->ne[1], tokens = values->ne[2];
    float *decays = (float *)recurrence->workspace->threads[thread].staging, *outputs = node->data;
    for (int64_t task = first; task < end; task++) {
        int64_t state = task / recurrence->parts, first_row = task % recurrence->parts * TASK_STATE_ROWS;
        int64_t offset = (state * width + first_row) * width;
        struct delta_step step = {.before = recurrence->states.before + offset,
                                  .after = recurrence->states.after + offset,
                                  .row_count = MIN(TASK_STATE_ROWS, width - first_row),
                                  .width = width,
                                  .decays = decays,
                                  .output_scale = 1.0f / sqrtf((float)width)};
        for (struct row_index row = {state % heads, 0, state / heads}; row.i2 < tokens; row.i2++) {
            fill_decays(node->src[LOG_DECAYS], row, width, kernels->rows, decays);
            step.query = shared_row(node, QUERIES, row);
            step.key = shared_row(node, KEYS, row);
            step.values = (const float *)tensor_row(values, row) + first_row;
            step.rate = *(const float *)tensor_row(node->src[RATES], row);
            step.outputs = outputs + ((row.i3 * tokens + row.i2) * heads + row.i1) * width + first_row;
            kernels->recurrent->apply_delta(&step);
            step.before = step.after;
        }
    }
}

static status delta_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    const int64_t *ne = step->nodes[0]->src[VALUES]->ne;
    struct recurrence recurrence = {workspace, step->nodes[0], .parts = (ne[0] - 1) / TASK_STATE_ROWS + 1};
    TRY(states_find(workspace, step, &recurrence.states, error));
    pool_run(workspace->pool, recurrence.parts * ne[1] * ne[3],
             GRAIN_VALUES / (TASK_STATE_ROWS * ne[0] * ne[2]) + 1, run_delta_parts, &recurrence);
    return STATUS_OK;
}

const struct op op_delta_net = {.accepts = delta_accepts, .run = delta_run};
