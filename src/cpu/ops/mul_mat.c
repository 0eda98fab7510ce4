// MUL_MAT and MUL_MAT_ID, as batches of columns.
#include "cpu/ops/product.h"

#include <inttypes.h>

#define MAX_EXPERTS 4096

static bool mul_mat_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *in = node->src[1];
    return product_accepts(kernels, weights, in, node) && node->ne[1] == in->ne[1] &&
           node->ne[2] == in->ne[2] && node->ne[3] == in->ne[3] && in->ne[2] % weights->ne[2] == 0 &&
           in->ne[3] % weights->ne[3] == 0;
}

static status mul_mat_run(const struct workspace *workspace, const struct step *step, struct error *error) {
    (void)error;
    const struct ggml_tensor *node = step->nodes[0], *weights = node->src[0], *in = node->src[1];
    struct product *product = product_begin(workspace, step);
    int64_t share2 = in->ne[2] / weights->ne[2], share3 = in->ne[3] / weights->ne[3];
    for (struct row_index row = {0}; row.i3 < in->ne[3]; row.i3++) {
        for (row.i2 = 0; row.i2 < in->ne[2]; row.i2++) {
            const void *matrix = tensor_row(weights, (struct row_index){0, row.i2 / share2, row.i3 / share3});
            for (row.i1 = 0; row.i1 < in->ne[1]; row.i1++) {
                product_add(product, matrix, tensor_row(in, row), tensor_row(node, row));
            }
        }
    }
    product_flush(product);
    return STATUS_OK;
}

const struct op op_mul_mat = {.accepts = mul_mat_accepts, .run = mul_mat_run, .weights = WEIGHTS_WANT_PANELS};

static bool mul_mat_id_accepts(const struct kernels *kernels, const struct ggml_tensor *node) {
    const struct ggml_tensor *experts = node->src[0], *in = node->src[1], *ids = node->src[2];
    return product_accepts(kernels, experts, in, node) && experts->ne[2] <= MAX_EXPERTS &&
           tensor_is_sound(ids) && ids->type == GGML_TYPE_I32 && ids->ne[0] == node->ne[1] &&
           ids->ne[0] <= BATCH_MAX_COLUMNS && ids->ne[1] == node->ne[2] && in->ne[2] == node->ne[2] &&
           node->ne[3] == 1;
}

// For some tokens, a list of the choices that fell on each expert. A choice is token * slots + slot.
struct routing {
    int16_t first_choice[MAX_EXPERTS]; // -1 ends a list
    int16_t next_choice[BATCH_MAX_COLUMNS];
};

static status route(const struct ggml_tensor *node, int64_t first_token, int64_t token_count,
                    struct routing *routing, struct error *error) {
    const struct ggml_tensor *ids = node->src[2];
    int64_t expert_count = node->src[0]->ne[2], slots = ids->ne[0];
    memset(routing->first_choice, -1, expert_count * sizeof *routing->first_choice);
    for (int64_t choice = token_count * slots - 1; choice >= 0; choice--) {
        const char *row = tensor_row(ids, (struct row_index){.i1 = first_token + choice / slots});
        int32_t expert = *(const int32_t *)(row + choice % slots * ids->nb[0]);
        if (expert < 0 || expert >= expert_count) {
            return FAIL(error, STATUS_INVALID, "MUL_MAT_ID was given expert %" PRId32 " of %" PRId64, expert,
                        expert_count);
        }
        routing->next_choice[choice] = routing->first_choice[expert];
        routing->first_choice[expert] = (int16_t)choice;
    }
    return STATUS_OK;
}

static status mul_mat_id_run(const struct workspace *workspace, const struct step *step,
                             struct error *error) {
    const struct ggml_tensor *node = step->nodes[0], *experts = node->src[0], *in = node->src[1];
    struct product *product = product_begin(workspace, step);
    int64_t slots = node->ne[1], most_tokens = BATCH_MAX_COLUMNS / slots;
    // Where a token's experts share its input, that is quantised once.
    bool shares_inputs = in->ne[1] == 1;
    const void *inputs[PRODUCT_MAX_COLUMNS];
    if (shares_inputs)
        most_tokens = MIN(most_tokens, MIN(product_input_capacity(product), PRODUCT_MAX_COLUMNS));
    for (int64_t first = 0; first < node->ne[2]; first += most_tokens) {
        int64_t count = MIN(most_tokens, node->ne[2] - first);
        struct routing routing;
        TRY(route(node, first, count, &routing, error));
        for (int64_t token = 0; shares_inputs && token < count; token++) {
            inputs[token] =
                product_add_input(product, tensor_row(in, (struct row_index){.i2 = first + token}));
        }
        for (int64_t expert = 0; expert < experts->ne[2]; expert++) {
            const void *matrix = tensor_row(experts, (struct row_index){.i2 = expert});
            for (int choice = routing.first_choice[expert]; choice >= 0;
                 choice = routing.next_choice[choice]) {
                struct row_index row = {choice % slots, first + choice / slots, 0};
                if (shares_inputs) {
                    product_add_column(product, matrix, inputs[choice / slots], tensor_row(node, row));
                } else {
                    product_add(product, matrix, tensor_row_repeated(in, row), tensor_row(node, row));
                }
            }
        }
        product_flush(product);
    }
    return STATUS_OK;
}

const struct op op_mul_mat_id = {
    .accepts = mul_mat_id_accepts, .run = mul_mat_id_run, .weights = WEIGHTS_WANT_PANELS};
