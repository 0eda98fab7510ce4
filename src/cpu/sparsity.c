#include "cpu/sparsity.h"

#include "cpu/ops/product.h"

#include <stdlib.h>

#define MOST_OPS_AFTER_RELU 5
#define SMALL_BATCH_COLUMNS 48
#define MOST_DENSITY 0.5f // so that one odd batch cannot change a layout
#define SAMPLE_ROWS 8
#define SAMPLE_VALUES 2048

status sparsity_setting(bool *is_on, struct error *error) {
    const char *text = getenv("CARAVAN_CPU_SPARSITY");
    *is_on = !text || !*text || strcmp(text, "on") == 0;
    if (*is_on || strcmp(text, "off") == 0) return STATUS_OK;
    return FAIL(error, STATUS_INVALID, "CARAVAN_CPU_SPARSITY=%s is not a setting; use on or off", text);
}

// A wrong answer costs only time, so this need not know every op, nor look at a SCALE's bias.
// NOLINTNEXTLINE(misc-no-recursion)
static bool follows_relu(const struct ggml_tensor *tensor, int most_ops) {
    if (!tensor || most_ops < 0) return false;
    int32_t variant = tensor->op_params[0];
    switch (tensor->op) {
    case GGML_OP_GLU:
        return variant == GGML_GLU_OP_REGLU;
    case GGML_OP_UNARY:
        if (variant != GGML_UNARY_OP_GELU && variant != GGML_UNARY_OP_SILU)
            return variant == GGML_UNARY_OP_RELU;
        return follows_relu(tensor->src[0], most_ops - 1);
    case GGML_OP_MUL:
        return follows_relu(tensor->src[0], most_ops - 1) || follows_relu(tensor->src[1], most_ops - 1);
    case GGML_OP_SQR:
    case GGML_OP_SCALE:
    case GGML_OP_CONT:
    case GGML_OP_RESHAPE:
    case GGML_OP_VIEW:
        return follows_relu(tensor->src[0], most_ops - 1);
    default:
        return false;
    }
}

bool sparsity_is_expected(const struct ggml_tensor *tensor) {
    return follows_relu(tensor, MOST_OPS_AFTER_RELU);
}

// Panels serve a small batch for little more than one input, while on slabs each input pays in full. A large
// batch gains from slabs only below the even density.
float sparsity_of_batch(const struct kernels *kernels, const struct ggml_tensor *product, float density) {
    int64_t columns = product_columns_per_matrix(product);
    if (columns <= SMALL_BATCH_COLUMNS) return MIN(density * (float)columns, MOST_DENSITY);
    return density < kernels->sparse[product->src[0]->type].even_density ? density : MOST_DENSITY;
}

float sparsity_sample_density(const struct ggml_tensor *tensor) {
    const int64_t *ne = tensor->ne, rows = MIN(ggml_nrows(tensor), SAMPLE_ROWS);
    int live = 0, count = 0;
    for (int64_t r = 0; r < rows; r++) {
        int64_t row = (r + 1) * ggml_nrows(tensor) / rows - 1;
        const float *values =
            tensor_row(tensor, (struct row_index){row % ne[1], row / ne[1] % ne[2], row / ne[1] / ne[2]});
        const int64_t end = (r + 1) * MIN(ne[0], SAMPLE_VALUES) / rows;
        for (; count < end; count++) live += values[count] != 0.0f;
    }
    return (float)live / (float)count;
}
