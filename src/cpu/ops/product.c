#include "cpu/ops/product.h"

#define INPUTS_BYTES (5 * MIB)

// The least work worth handing to a thread: weights to stream from memory, or values to quantise.
#define GRAIN_WEIGHT_BYTES (32 * KIB)
#define GRAIN_INPUT_VALUES 16384

// A matrix is cut into parts of about this many panels' rows. Rows that are not laid out pass through the
// staging, enough panels at a time for every stream.
#define PART_PANELS 2
#define STAGED_PANELS 4

// The matrices of a key cache take turns in memory, row by row. For a few columns each, all of them are
// passed over together, this many rows at a time.
#define WOVEN_ROWS 32
#define WOVEN_MAX_COLUMNS 8

// Turning slabs back into panels costs as much as a listed input with this share of its values live.
#define UNPACKING_DENSITY 0.8f

struct group {
    const uint8_t *matrix;
    int first_column;
    int column_count;
};

struct product {
    const struct workspace *workspace;
    const struct ggml_tensor *weights;
    bool is_laid;
    int64_t slab_rows;
    const struct sparse_kernels *sparse; // NULL unless the inputs are listed
    const struct quant_kernels *quant;   // NULL for float arithmetic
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

int64_t product_columns_per_matrix(const struct ggml_tensor *node) {
    return MAX(ggml_nrows(node) / (node->src[0]->ne[2] * node->src[0]->ne[3]), 1);
}

static const struct sparse_kernels *choose_sparse(const struct kernels *kernels, const struct step *step) {
    const struct ggml_tensor *node = step->nodes[0], *weights = node->src[0];
    const struct sparse_kernels *sparse = &kernels->sparse[weights->type];
    if (!step->slab_rows || sparse->listed_bytes(weights->ne[0]) > INPUTS_BYTES) return NULL;
    float columns = (float)product_columns_per_matrix(node);
    return step->density < sparse->even_density + UNPACKING_DENSITY / columns ? sparse : NULL;
}

struct product *product_begin(const struct workspace *workspace, const struct step *step) {
    const struct ggml_tensor *weights = step->nodes[0]->src[0];
    const struct quant_kernels *quant = &workspace->kernels->quant[weights->type];
    struct product *product = workspace->shared;
    product->workspace = workspace;
    product->weights = weights;
    product->is_laid = step->is_laid;
    product->slab_rows = step->slab_rows;
    product->sparse = choose_sparse(workspace->kernels, step);
    product->quant = quant->multiply ? quant : NULL;
    product->input_type = step->nodes[0]->src[1]->type;
    size_t bytes = product->input_type == GGML_TYPE_F32 ? 0 : weights->ne[0] * sizeof(float);
    if (product->quant)
        bytes = (product->sparse ? product->sparse->listed_bytes : quant->input_bytes)(weights->ne[0]);
    product->input_bytes = GGML_PAD(bytes, 64);
    // A power of two divides the usual batch sizes evenly.
    product->input_capacity = BATCH_MAX_COLUMNS;
    while (product->input_capacity * product->input_bytes > INPUTS_BYTES) product->input_capacity /= 2;
    product->part_count = (weights->ne[1] - 1) / (PART_PANELS * workspace->kernels->lanes) + 1;
    if (product->sparse) product->part_count = weights->ne[1] / product->slab_rows;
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
            if (product->sparse) product->sparse->list(input, depth);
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

// Without lists, slabs are turned back into panels, a band at a time, on the way to the dense kernels.
static void multiply_slabs(const struct product *product, const struct product_job *job, uint8_t *staging) {
    const struct kernels *kernels = product->workspace->kernels;
    struct product_job piece = *job;
    piece.row_count = product->sparse ? product->slab_rows : (int64_t)BAND_PANELS * kernels->lanes;
    piece.parts = ALL_PARTS;
    struct parts pieces =
        parts_of(job->parts, (job->row_count - job->row_count % product->slab_rows) / piece.row_count);
    for (int64_t index = pieces.first; index < pieces.end; index++) {
        piece.first_row = index * piece.row_count;
        int64_t in_slab = piece.first_row % product->slab_rows;
        piece.weights = job->weights + (piece.first_row - in_slab) * job->row_stride;
        if (product->sparse) {
            product->sparse->multiply(&piece);
            continue;
        }
        struct slab slab = {(uint8_t *)piece.weights, product->slab_rows, job->row_stride};
        kernels->sparse[product->weights->type].unpack(slab, in_slab / piece.row_count, staging);
        piece.weights = staging;
        product->quant->multiply(&piece);
    }
}

static struct product_job job_of(const struct product *product, const struct group *group, struct parts parts,
                                 struct thread_scratch *scratch) {
    const struct ggml_tensor *weights = product->weights;
    return (struct product_job){.weights = group->matrix,
                                .row_stride = weights->nb[1],
                                .row_count = weights->ne[1],
                                .depth = weights->ne[0],
                                .column_count = group->column_count,
                                .inputs = product->inputs + group->first_column,
                                .outputs = product->outputs + group->first_column,
                                .parts = parts,
                                .scratch = scratch->product};
}

static void multiply_group(const struct product *product, const struct group *group, struct parts parts,
                           struct thread_scratch *scratch) {
    const struct kernels *kernels = product->workspace->kernels;
    const struct ggml_tensor *weights = product->weights;
    struct product_job job = job_of(product, group, parts, scratch);
    if (!product->quant) {
        kernels->floats[weights->type].multiply(&job);
        return;
    }
    int64_t slabs_end = product->slab_rows ? job.row_count - job.row_count % product->slab_rows : 0;
    int64_t panels_end = product->is_laid ? job.row_count - job.row_count % kernels->lanes : 0;
    struct product_job panels = job;
    panels.weights += slabs_end * job.row_stride;
    panels.first_row = slabs_end;
    panels.row_count = panels_end - slabs_end;
    if (slabs_end > 0) multiply_slabs(product, &job, scratch->staging);
    if (panels.row_count > 0) product->quant->multiply(&panels);
    if (panels_end < job.row_count) multiply_staged(product, &job, panels_end, scratch->staging);
}

static void multiply_parts(void *context, int64_t first, int64_t end, int thread) {
    const struct product *product = context;
    int64_t count = product->part_count;
    for (int64_t group = first / count; group * count < end; group++) {
        struct parts parts = {MAX(first - group * count, 0), MIN(end - group * count, count), count};
        multiply_group(product, &product->groups[group], parts, &product->workspace->threads[thread]);
    }
}

// Each matrix fetches its share of the rows that come next.
static void multiply_woven(void *context, int64_t first, int64_t end, int thread) {
    const struct product *product = context;
    const struct ggml_tensor *weights = product->weights;
    for (int64_t tile = first; tile < end; tile++) {
        for (const struct group *group = product->groups; group < product->groups + product->group_count;
             group++) {
            struct product_job job = job_of(product, group, ALL_PARTS, &product->workspace->threads[thread]);
            size_t place = (group->matrix - (const uint8_t *)weights->data) % job.row_stride;
            job.first_row = tile * WOVEN_ROWS;
            job.row_count = MIN(WOVEN_ROWS, job.row_count - job.first_row);
            job.weights += job.first_row * job.row_stride;
            job.ahead = (uintptr_t)job.weights - place + WOVEN_ROWS * (job.row_stride + place);
            product->workspace->kernels->floats[weights->type].multiply(&job);
        }
    }
}

static bool is_woven(const struct ggml_tensor *weights) {
    return weights->ne[2] > 1 && weights->nb[2] == ggml_row_size(weights->type, weights->ne[0]) &&
           weights->nb[1] == weights->ne[2] * weights->nb[2];
}

void product_flush(struct product *product) {
    if (product->group_count == 0) return;
    struct pool *pool = product->workspace->pool;
    int64_t depth = product->weights->ne[0];
    if (product->input_bytes) {
        pool_run(pool, product->input_count, GRAIN_INPUT_VALUES / depth + 1, prepare_inputs, product);
    }
    int64_t columns = product->column_count / product->group_count;
    size_t part_bytes =
        (product->weights->ne[1] / product->part_count) * ggml_row_size(product->weights->type, depth);
    int64_t grain = (int64_t)(GRAIN_WEIGHT_BYTES / (part_bytes * (columns + 1) / 2)) + 1;
    if (!product->quant && columns <= WOVEN_MAX_COLUMNS && is_woven(product->weights)) {
        pool_run(pool, (product->weights->ne[1] - 1) / WOVEN_ROWS + 1, 1, multiply_woven, product);
    } else {
        pool_run(pool, product->group_count * product->part_count, grain, multiply_parts, product);
    }
    product->input_count = product->column_count = product->group_count = 0;
}
