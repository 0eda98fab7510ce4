// SSM_CONV.
#include "cpu/ops/op.h"

// A task's part of the signals stays in the L1 cache.
#define TASK_CHANNELS 64
#define TASK_STEPS 32

#define GRAIN_VALUES 8192

struct job {
    const struct workspace *workspace;
    const struct ggml_tensor *node;
    int64_t parts; // of a sequence's channels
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
    const struct job *job = context;
    const struct ggml_tensor *node = job->node, *signals = node->src[0], *filters = node->src[1];
    for (int64_t task = first; task < end; task++) {
        int64_t sequence = task / job->parts, channel = task % job->parts * TASK_CHANNELS;
        const uint8_t *rows = tensor_row(signals, (struct row_index){channel, sequence, 0});
        for (int64_t step = 0; step < node->ne[1]; step += TASK_STEPS) {
            job->workspace->kernels->recurrent->convolve(&(struct convolution){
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
    struct job job = {workspace, node, (node->ne[0] - 1) / TASK_CHANNELS + 1};
    pool_run(workspace->pool, job.parts * node->ne[2], GRAIN_VALUES / (TASK_CHANNELS * node->ne[1]) + 1,
             convolve_parts, &job);
    return STATUS_OK;
}

const struct op op_convolution = {.accepts = convolution_accepts, .run = convolution_run};
