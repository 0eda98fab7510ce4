#include "base/alloc.h"
#include "base/op_forms.h"
#include "check.h"
#include "wire/vocabulary.h"

#include <string.h>

#define ROPE_OFFSET_SLOT 15

static struct ggml_context *context;

static struct ggml_tensor *tensor(enum ggml_type type, int64_t n0, int64_t n1, int64_t n2) {
    return ggml_new_tensor_3d(context, type, n0, n1, n2);
}

static struct ggml_tensor *rope(void) {
    int sections[GGML_MROPE_SECTIONS] = {1, 1, 1, 1};
    return ggml_rope_multi(context, tensor(GGML_TYPE_F32, 8, 2, 3), tensor(GGML_TYPE_I32, 12, 1, 1),
                           tensor(GGML_TYPE_F32, 4, 1, 1), 8, sections, GGML_ROPE_TYPE_MROPE, 9, 1, 1, 1, 1,
                           1, 1);
}

// Each of these uses every parameter and source that its op has.
static void test_the_fullest_nodes_are_known(void) {
    struct ggml_tensor *values = tensor(GGML_TYPE_F32, 8, 2, 3);
    struct ggml_tensor *mask = tensor(GGML_TYPE_F16, 2, 2, 1);
    struct ggml_tensor *sinks = tensor(GGML_TYPE_F32, 3, 1, 1);
    struct ggml_tensor *attention = ggml_flash_attn_ext(context, values, values, values, mask, 1, 1, 1);
    ggml_flash_attn_ext_add_sinks(attention, sinks);
    struct ggml_tensor *weights = ggml_soft_max_ext(context, tensor(GGML_TYPE_F32, 2, 2, 3), mask, 1, 1);
    ggml_soft_max_add_sinks(weights, sinks);
    struct ggml_tensor *product = ggml_mul_mat(context, values, values);
    ggml_mul_mat_set_hint(product, GGML_HINT_SRC0_IS_HADAMARD);
    const struct ggml_tensor *nodes[] = {
        attention,
        weights,
        product,
        rope(),
        ggml_swiglu_oai(context, values, values, 1, 1),
        ggml_xielu(context, values, 1, 1, 1, 1),
        ggml_scale_bias(context, values, 1, 1),
        ggml_set_rows(context, values, values, tensor(GGML_TYPE_I64, 2, 1, 1)),
        ggml_pad_circular(context, values, 1, 1, 1, 1),
        ggml_view_1d(context, values, 1, 4),
        ggml_permute(context, values, 3, 0, 2, 1),
    };
    for (size_t i = 0; i < COUNT_OF(nodes); i++) {
        CHECK_THAT(op_has_known_form(nodes[i]) && op_suits_version(nodes[i], version_number("0.12.0")), "%s",
                   ggml_op_name(nodes[i]->op));
    }
}

static void test_a_later_form_goes_only_to_a_ggml_that_is_no_older(void) {
    struct writer names = {0};
    struct vocabulary worker;
    vocabulary_write(&names);
    vocabulary_read(&(struct reader){.at = names.data, .left = names.size}, &worker);
    writer_free(&names);
    CHECK(worker.is_same_build && worker.version_order == 0);

    struct ggml_tensor *with_parameter = rope();
    with_parameter->op_params[ROPE_OFFSET_SLOT] = 2;
    struct ggml_tensor *with_source = rope();
    with_source->src[3] = with_source->src[0];
    int32_t parameters[COUNT_OF(with_source->op_params)];
    worker.version = version_number("0.12.0");
    for (int order = -1; order <= 1; order++) {
        worker.version_order = order;
        worker.is_same_build = false;
        int expected = order > 0 ? GGML_OP_ROPE : WORD_UNKNOWN;
        CHECK(vocabulary_op(&worker, rope(), parameters) == GGML_OP_ROPE);
        CHECK(vocabulary_op(&worker, with_source, parameters) == expected);
        CHECK(vocabulary_op(&worker, with_parameter, parameters) == expected);
    }
    worker.version_order = 0;
    worker.is_same_build = true;
    CHECK(vocabulary_op(&worker, with_parameter, parameters) == GGML_OP_ROPE);
    CHECK(memcmp(parameters, with_parameter->op_params, sizeof parameters) == 0);
    CHECK(!op_has_known_form(with_parameter) && !op_has_known_form(with_source));

    struct ggml_tensor *gate = ggml_swiglu(context, tensor(GGML_TYPE_F32, 8, 1, 1));
    gate->op_params[0] = GGML_GLU_OP_COUNT;
    CHECK(vocabulary_op(&worker, gate, parameters) == WORD_UNKNOWN);
    CHECK(vocabulary_type(&worker, GGML_TYPE_COUNT) == WORD_UNKNOWN);
}

static void test_what_came_by_0_21_suits_no_earlier_version(void) {
    struct ggml_tensor *with_offset = rope();
    with_offset->op_params[ROPE_OFFSET_SLOT] = 2;
    struct ggml_tensor *blocks = tensor(GGML_TYPE_Q8_0, 32, 2, 1);
    struct ggml_tensor *halves = ggml_fill(context, tensor(GGML_TYPE_F32, 8, 1, 1), 1);
    halves->type = halves->src[0]->type = GGML_TYPE_F16;
    const struct ggml_tensor *nodes[] = {with_offset, ggml_concat(context, blocks, blocks, 0), halves};
    for (size_t i = 0; i < COUNT_OF(nodes); i++) {
        CHECK(!op_suits_version(nodes[i], version_number("0.20.2")));
        CHECK(op_suits_version(nodes[i], version_number("0.21.0")));
        CHECK(op_suits_version(nodes[i], version_number("1.0.0")));
    }
}

int main(void) {
    context = ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
    test_the_fullest_nodes_are_known();
    test_a_later_form_goes_only_to_a_ggml_that_is_no_older();
    test_what_came_by_0_21_suits_no_earlier_version();
    ggml_free(context);
    return 0;
}
