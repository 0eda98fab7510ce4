#include "cpu/ops/product.h"

#define INPUTS_BYTES (5 * MIB)

// The least work worth handing to a thread: weights to stream from memory, or values to quantise.
#define GRAIN_WEIGHT_BYTES (32 * KIB)
#define GRAIN_INPUT_VALUES 16384

// A matrix is cut into parts of about this many panels' rows. Rows that are not laid out pass through the
// staging, enough panels at a time for every stream.
#define PART_PANELS 2
#define STAGED_PANELS 4

struct group {
    const uint8_t *matrix;
    int first_column;
    int column_count;
};

struct product {
    const struct workspace *workspace;
    const struct ggml_tensor *weights;
    bool is_laid;
    const struct quant_kernels *quant; // NULL for float arithmetic
    enum ggml_type input_type;
    size_t input_bytes; // 0 if the kernels read the rows where they are
    int input_capacity;
    int64_t part_count; // of a matrix

    int input_count;
    int column_count;
    int group_count;
    const void *input_rows[BATCH_MAX_COLUMNS];
    const void *inputs[BATCH_MAX_COLUMNS];
    float *outputs[BATCH_MAX_COLUMNS];
    struct group groups[BATCH_MAX_COLUMNS];
    _Alignas(64) uint8_t prepared[INPUTS_BYTES];
};

_Static_assert(sizeof(struct product) <= SHARED_SCRATCH_BYTES, "a batch lives in the shared scratch");

bool product_accepts(const struct kernels *kernels, const struct ggml_tensor *weights,
                     const struct ggml_tensor *inputs, const struct ggml_tensor *outputs) {
    if (!tensor_has_rows(weights) || !tensor_has_rows(inputs) || !tensor_has_float_rows(outputs))
        return false;
    if (weights->ne[0] != inputs->ne[0] || weights->ne[1] != outputs->ne[0]) return false;
    if (kernels->quant[weights->type].multiply) {
        size_t panel_bytes = ggml_row_size(weights->type, weights->ne[0]) * kernels->lanes;
        return inputs->type == GGML_TYPE_F32 && STAGED_PANELS * panel_bytes <= THREAD_STAGING_BYTES &&
               kernels->quant[weights->type].input_bytes(weights->ne[0]) <= INPUTS_BYTES;
    }
    bool converts = inputs->type == weights->type && weights->ne[0] * sizeof(float) <= INPUTS_BYTES;
    return kernels->floats[weights->type].multiply && (inputs->type == GGML_TYPE_F32 || converts);
}

struct product *product_begin(const struct workspace *workspace, const struct step *step) {
    const struct ggml_tensor *weights = step->nodes[0]->src[0];
    const struct quant_kernels *quant = &workspace->kernels->quant[weights->type];
    struct product *product = workspace->shared;
    product->workspace = workspace;
    product->weights = weights;
    product->is_laid = step->is_laid;
    product->quant = quant->multiply ? quant : NULL;
    product->input_type = step->nodes[0]->src[1]->type;
    size_t bytes = product->input_type == GGML_TYPE_F32 ? 0 : weights->ne[0] * sizeof(float);
    product->input_bytes = GGML_PAD(product->quant ? quant->input_bytes(weights->ne[0]) : bytes, 64);
    // A power of two divides the usual batch sizes evenly.
    product->input_capacity = BATCH_MAX_COLUMNS;
    while (product->input_capacity * product->input_bytes > INPUTS_BYTES) product->input_capacity /= 2;
    product->part_count = (weights->ne[1] - 1) / (PART_PANELS * workspace->kernels->lanes) + 1;
    product->input_count = product->column_count = product->group_count = 0;
    return product;
}

int product_input_capacity(const struct product *product) {
    return product->input_capacity;
}

const void *product_add_input(struct product *product, const void *row) {
    int index = product->input_count++;
    product->input_rows[index] = row;
    return product->input_bytes ? product->prepared + index * product->input_bytes : row;
}

void product_add_column(struct product *product, const void *matrix, const void *input, float *output) {
    struct group *group = &product->groups[MAX(product->group_count - 1, 0)];
    if (product->group_count == 0 || group->matrix != matrix || group->column_count == PRODUCT_MAX_COLUMNS) {
        group = &product->groups[product->group_count++];
        *group = (struct group){.matrix = matrix, .first_column = product->column_count};
    }
    group->column_count++;
    product->inputs[product->column_count] = input;
    product->outputs[product->column_count++] = output;
}

void product_add(struct product *product, const void *matrix, const void *row, float *output) {
    product_add_column(product, matrix, product_add_input(product, row), output);
    if (product->input_count == product->input_capacity) product_flush(product);
}

static void prepare_inputs(void *context, int64_t first, int64_t end, int thread) {
    (void)thread;
    struct product *product = context;
    int64_t depth = product->weights->ne[0];
    for (int64_t index = first; index < end; index++) {
        const void *row = product->input_rows[index];
        void *input = product->prepared + index * product->input_bytes;
        if (product->quant) {
            product->quant->quantize(row, input, depth);
        } else {
            product->workspace->kernels->floats[product->input_type].to_float(row, input, depth);
        }
    }
}

// For the quantised rows from `first_row` on, which are in the standard layout.
static void multiply_staged(const struct product *product, const struct product_job *job, int64_t first_row,
                            uint8_t *staging) {
    int lanes = product->workspace->kernels->lanes, set_rows = STAGED_PANELS * lanes;
    struct parts sets = parts_of(job->parts, (job->row_count - first_row + set_rows - 1) / set_rows);
    struct product_job staged = *job;
    staged.weights = staging;
    staged.row_stride = ggml_row_size(product->weights->type, job->depth);
    staged.parts = ALL_PARTS;
    for (int64_t set = sets.first; set < sets.end; set++) {
        staged.first_row = first_row + set * set_rows;
        staged.row_count = MIN(set_rows, job->row_count - staged.first_row);
        for (int64_t row = 0; row < staged.row_count; row += lanes) {
            product->quant->interleave(job->weights + (staged.first_row + row) * job->row_stride,
                                       job->row_stride, (int)MIN(lanes, staged.row_count - row),
                                       staged.row_stride, staging + row * staged.row_stride);
        }
        product->quant->multiply(&staged);
    }
}

static void multiply_group(const struct product *product, const struct group *group, struct parts parts,
                           struct thread_scratch *scratch) {
    const struct kernels *kernels = product->workspace->kernels;
    const struct ggml_tensor *weights = product->weights;
    struct product_job job = {.weights = group->matrix,
                              .row_stride = weights->nb[1],
                              .row_count = weights->ne[1],
                              .depth = weights->ne[0],
                              .column_count = group->column_count,
                              .inputs = product->inputs + group->first_column,
                              .outputs = product->outputs + group->first_column,
                              .parts = parts,
                              .scratch = scratch->product};
    if (!product->quant) {
        kernels->floats[weights->type].multiply(&job);
        return;
    }
    struct product_job laid = job;
    laid.row_count = product->is_laid ? job.row_count - job.row_count % kernels->lanes : 0;
    if (laid.row_count > 0) product->quant->multiply(&laid);
    if (laid.row_count < job.row_count) multiply_staged(product, &job, laid.row_count, scratch->staging);
}

static void multiply_parts(void *context, int64_t first, int64_t end, int thread) {
    const struct product *product = context;
    int64_t count = product->part_count;
    for (int64_t group = first / count; group * count < end; group++) {
        struct parts parts = {MAX(first - group * count, 0), MIN(end - group * count, count), count};
        multiply_group(product, &product->groups[group], parts, &product->workspace->threads[thread]);
    }
}

void product_flush(struct product *product) {
    if (product->group_count == 0) return;
    struct pool *pool = product->workspace->pool;
    int64_t depth = product->weights->ne[0];
    if (product->input_bytes) {
        pool_run(pool, product->input_count, GRAIN_INPUT_VALUES / depth + 1, prepare_inputs, product);
    }
    int64_t columns = product->column_count / product->group_count;
    size_t part_bytes = (size_t)PART_PANELS * product->workspace->kernels->lanes *
                        ggml_row_size(product->weights->type, depth);
    int64_t grain = (int64_t)(GRAIN_WEIGHT_BYTES / (part_bytes * (columns + 1) / 2)) + 1;
    pool_run(pool, product->group_count * product->part_count, grain, multiply_parts, product);
    product->input_count = product->column_count = product->group_count = 0;
}
