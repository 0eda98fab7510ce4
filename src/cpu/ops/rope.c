// ROPE in its plain, NeoX and multi-section forms, with frequency factors and YaRN.
#include "cpu/ops/op.h"

#include <math.h>

#define MAX_ROTATED 4096

// A token has a position for each section: time, height, width and one more.
#define SECTION_COUNT 4
#define SECTIONS_PARAMETER 11

struct rope {
    int rotated; // the leading values of a row that turn
    bool is_neox;
    int section_count;
    uint8_t sections[MAX_ROTATED / 2]; // of each pair
    float theta_step;
    float frequency_scale;
    float extrapolation;
    float magnitude;
    float ramp[2];
    const float *frequency_factors;
};

// 0 for a form that is ggml's.
static int section_count(const struct ggml_tensor *node) {
    int32_t mode = node->op_params[2];
    if (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX) return 1;
    if (mode != GGML_ROPE_TYPE_MROPE && mode != GGML_ROPE_TYPE_IMROPE) return 0;
    const int32_t *sizes = node->op_params + SECTIONS_PARAMETER;
    for (int i = 0; i < SECTION_COUNT; i++) {
        if (sizes[i] < 0 || sizes[i] > MAX_ROTATED) return 0;
    }
    return sizes[0] + sizes[1] + sizes[2] > 0 ? SECTION_COUNT : 0;
}

// The sections follow each other, or the first three take turns. Either pattern repeats.
static uint8_t section_of(const struct ggml_tensor *node, int pair) {
    const int32_t *sizes = node->op_params + SECTIONS_PARAMETER;
    int place = pair % (sizes[0] + sizes[1] + sizes[2] + sizes[3]);
    if (node->op_params[2] == GGML_ROPE_TYPE_IMROPE) return place / 3 < sizes[place % 3] ? place % 3 : 3;
    uint8_t section = 0;
    while (place >= sizes[section]) place -= sizes[section++];
    return section;
}

static bool rope_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    (void)kernels;
    const struct ggml_tensor *in = node->src[0], *positions = node->src[1], *factors = node->src[2];
    int32_t rotated = node->op_params[1];
    return section_count(node) > 0 && tensor_has_float_rows(node) && tensor_has_float_rows(in) &&
           ggml_are_same_shape(node, in) && rotated > 0 && rotated % 2 == 0 &&
           rotated <= MIN(node->ne[0], MAX_ROTATED) && tensor_has_rows(positions) &&
           positions->type == GGML_TYPE_I32 && positions->ne[0] >= node->ne[2] * section_count(node) &&
           (!factors || (tensor_has_float_rows(factors) && factors->ne[0] >= rotated / 2));
}

// The angle is a running product, as in ggml: at long positions another rounding would be another angle.
static void fill_angles(const struct rope *rope, const int32_t *positions, int64_t token_count,
                        float *cosines, float *sines) {
    float thetas[SECTION_COUNT] = {0};
    for (int i = 0; i < rope->section_count; i++) thetas[i] = (float)positions[i * token_count];
    for (int pair = 0; pair < rope->rotated / 2; pair++) {
        float theta = thetas[rope->sections[pair]];
        float extrapolated = rope->frequency_factors ? theta / rope->frequency_factors[pair] : theta;
        float angle = rope->frequency_scale * extrapolated;
        if (rope->extrapolation != 0.0f) {
            float along = ((float)pair - rope->ramp[0]) / fmaxf(0.001f, rope->ramp[1] - rope->ramp[0]);
            float mix = (1.0f - fminf(1.0f, fmaxf(0.0f, along))) * rope->extrapolation;
            angle = angle * (1.0f - mix) + extrapolated * mix;
        }
        float cosine = cosf(angle) * rope->magnitude, sine = sinf(angle) * rope->magnitude;
        int first = rope->is_neox ? pair : 2 * pair, second = first + (rope->is_neox ? rope->rotated / 2 : 1);
        cosines[first] = cosines[second] = cosine;
        sines[first] = -sine;
        sines[second] = sine;
        for (int i = 0; i < SECTION_COUNT; i++) thetas[i] *= rope->theta_step;
    }
}

static void rope_row(const struct row_job *job, struct row_index row) {
    const struct rope *rope = job->context;
    const struct ggml_tensor *node = job->node;
    const struct row_kernels *kernels = job->kernels->rows;
    float *cosines = job->staging, *sines = cosines + rope->rotated;
    if (job->is_first || row.i1 == 0) {
        fill_angles(rope, (const int32_t *)node->src[1]->data + row.i2, node->ne[2], cosines, sines);
    }
    float *out = tensor_row(node, row);
    const float *in = tensor_row(node->src[0], row);
    (rope->is_neox ? kernels->rotate_halves : kernels->rotate_neighbours)(out, in, cosines, sines,
                                                                          rope->rotated);
    if (out != in && rope->rotated < node->ne[0]) {
        memmove(out + rope->rotated, in + rope->rotated, (node->ne[0] - rope->rotated) * sizeof *out);
    }
}

static status rope_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0];
    float base = node_float(node, 5);
    struct rope rope = {.rotated = node->op_params[1],
                        .is_neox = node->op_params[2] != GGML_ROPE_TYPE_NORMAL,
                        .section_count = section_count(node),
                        .theta_step = powf(base, -2.0f / (float)node->op_params[1]),
                        .frequency_scale = node_float(node, 6),
                        .extrapolation = node_float(node, 7),
                        .magnitude = node_float(node, 8),
                        .frequency_factors = node->src[2] ? node->src[2]->data : NULL};
    for (int pair = 0; rope.section_count > 1 && pair < rope.rotated / 2; pair++) {
        rope.sections[pair] = section_of(node, pair);
    }
    if (rope.extrapolation != 0.0f) {
        ggml_rope_yarn_corr_dims(rope.rotated, node->op_params[4], base, node_float(node, 9),
                                 node_float(node, 10), rope.ramp);
        rope.magnitude *= 1.0f + 0.1f * logf(1.0f / rope.frequency_scale);
    }
    for_each_row(workspace, step, node, 2, rope_row, &rope);
    return STATUS_OK;
}

const struct op op_rope = {.accepts = rope_accepts, .run = rope_run};
