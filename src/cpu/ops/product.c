#include "cpu/ops/product.h"

#define INPUTS_BYTES (5 * MIB)

// The least work worth handing to a thread: weights to stream from memory, or values to quantise.
#define GRAIN_WEIGHT_BYTES (32 * KIB)
#define GRAIN_INPUT_VALUES 16384

// Kernels work on two panels at a time. Streaming wants four.
#define TILE_PANELS 2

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
    int64_t tile_rows;
    int64_t tile_count; // in a matrix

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
    bool is_float_pair = inputs->type == weights->type && !ggml_is_quantized(inputs->type);
    if (!type_to_float(kernels, weights->type) || !(inputs->type == GGML_TYPE_F32 || is_float_pair))
        return false;
    // The staging must hold a tile, as floats if need be, and the batch an input.
    size_t row_bytes = weights->ne[0] * sizeof(float);
    if (kernels->quant[weights->type].multiply) {
        row_bytes = ggml_row_size(weights->type, weights->ne[0]);
    } else if (kernels->floats[weights->type].multiply) {
        return inputs->type == GGML_TYPE_F32 || row_bytes <= INPUTS_BYTES;
    }
    return row_bytes * TILE_PANELS * kernels->lanes <= THREAD_STAGING_BYTES;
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
    product->tile_rows = (int64_t)TILE_PANELS * workspace->kernels->lanes;
    product->tile_count = (weights->ne[1] + product->tile_rows - 1) / product->tile_rows;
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

// For rows that no kernel reads as they are: a tile at a time goes through the staging, as panels if the type
// has integer kernels and as floats if not.
static void multiply_staged(const struct product *product, struct product_job job, uint8_t *staging) {
    const struct kernels *kernels = product->workspace->kernels;
    enum ggml_type type = product->weights->type;
    struct product_job tile = job;
    tile.weights = staging;
    tile.row_stride = product->quant ? ggml_row_size(type, job.depth) : job.depth * sizeof(float);
    for (int64_t first = 0; first < job.row_count; first += product->tile_rows) {
        tile.first_row = job.first_row + first;
        tile.row_count = MIN(product->tile_rows, job.row_count - first);
        for (int64_t row = 0; row < tile.row_count; row += product->quant ? kernels->lanes : 1) {
            const uint8_t *from = job.weights + (first + row) * job.row_stride;
            void *to = staging + row * tile.row_stride;
            if (product->quant) {
                int count = (int)MIN(kernels->lanes, tile.row_count - row);
                product->quant->interleave(from, job.row_stride, count, tile.row_stride, to);
            } else {
                type_to_float(kernels, type)(from, to, job.depth);
            }
        }
        (product->quant ? product->quant->multiply : kernels->floats[GGML_TYPE_F32].multiply)(&tile);
    }
}

static void multiply_rows(const struct product *product, const struct group *group, int64_t first,
                          int64_t end, struct thread_scratch *scratch) {
    const struct kernels *kernels = product->workspace->kernels;
    const struct ggml_tensor *weights = product->weights;
    void (*multiply)(const struct product_job *) = kernels->floats[weights->type].multiply;
    int64_t direct_count = multiply ? end - first : 0;
    if (product->quant) {
        multiply = product->quant->multiply;
        direct_count = product->is_laid ? (end - first) / kernels->lanes * kernels->lanes : 0;
    }
    struct product_job job = {.weights = group->matrix + first * weights->nb[1],
                              .row_stride = weights->nb[1],
                              .row_count = direct_count,
                              .depth = weights->ne[0],
                              .column_count = group->column_count,
                              .inputs = product->inputs + group->first_column,
                              .outputs = product->outputs + group->first_column,
                              .first_row = first,
                              .scratch = scratch->product};
    if (direct_count > 0) multiply(&job);
    if (first + direct_count == end) return;
    job.weights += direct_count * job.row_stride;
    job.first_row += direct_count;
    job.row_count = end - job.first_row;
    multiply_staged(product, job, scratch->staging);
}

static void multiply_tiles(void *context, int64_t first, int64_t end, int thread) {
    const struct product *product = context;
    while (first < end) {
        int64_t tile = first % product->tile_count, count = MIN(end - first, product->tile_count - tile);
        int64_t end_row = MIN((tile + count) * product->tile_rows, product->weights->ne[1]);
        multiply_rows(product, &product->groups[first / product->tile_count], tile * product->tile_rows,
                      end_row, &product->workspace->threads[thread]);
        first += count;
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
    size_t tile_bytes = product->tile_rows * ggml_row_size(product->weights->type, depth);
    int64_t grain = (int64_t)(GRAIN_WEIGHT_BYTES / (tile_bytes * (columns + 1) / 2)) + 1;
    if (columns == 1) grain = GGML_PAD(grain, 2);
    pool_run(pool, product->group_count * product->tile_count, grain, multiply_tiles, product);
    product->input_count = product->column_count = product->group_count = 0;
}
