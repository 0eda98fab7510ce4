#include "fuzz/scene.h"

#include "recurrent.h"
#include "wire/op_rules.h"

#include <ggml-alloc.h>

const struct buffer_table *scene_buffers(void) {
    static ggml_backend_buffer_t buffers[4];
    static struct buffer_table table = {buffers, COUNT_OF(buffers), NULL};
    if (table.empty) return &table;
    table.empty = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 0);
    buffers[1] = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), SCENE_BUFFER_BYTES);
    buffers[2] = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 100);
    return &table;
}

static struct ggml_tensor *floats(struct ggml_context *context, int64_t n0, int64_t n1, int64_t n2) {
    return ggml_new_tensor_3d(context, GGML_TYPE_F32, n0, n1, n2);
}

static struct ggml_tensor *indices(struct ggml_context *context, int64_t n0, int64_t n1) {
    return ggml_new_tensor_2d(context, GGML_TYPE_I32, n0, n1);
}

static struct ggml_tensor *halves(struct ggml_context *context, int64_t n0, int64_t n1) {
    return ggml_new_tensor_2d(context, GGML_TYPE_F16, n0, n1);
}

static struct ggml_tensor *delta_net(struct ggml_context *c) {
    struct ggml_tensor *sources[6];
    for (int i = 0; i < 5; i++) sources[i] = floats(c, i < 3 ? 8 : 1, 2, 3);
    sources[5] = delta_net_is_revised() ? floats(c, 8, 8, 2) : floats(c, 128, 1, 1);
    return delta_net_node(c, sources);
}

static struct ggml_tensor *last_node(int number, struct ggml_context *c) {
    struct ggml_tensor *x = floats(c, 32, 2, 1);
    switch (number) {
    case 0:
        return ggml_mul_mat(c, ggml_new_tensor_2d(c, GGML_TYPE_Q4_0, 32, 8), x);
    case 1:
        return ggml_mul_mat_id(c, ggml_new_tensor_3d(c, GGML_TYPE_Q8_0, 32, 8, 3), x, indices(c, 2, 1));
    case 2:
        return ggml_get_rows(c, ggml_new_tensor_2d(c, GGML_TYPE_Q4_K, 256, 4), indices(c, 2, 1));
    case 3:
        return ggml_set_rows(c, halves(c, 32, 8), x, ggml_new_tensor_1d(c, GGML_TYPE_I64, 2));
    case 4:
        return ggml_rope_ext(c, x, indices(c, 1, 1), floats(c, 16, 1, 1), 32, 0, 64, 1e4f, 1, 0, 1, 32, 1);
    case 5:
        x = ggml_soft_max_ext(c, x, halves(c, 32, 2), 1, 0);
        ggml_soft_max_add_sinks(x, floats(c, 1, 1, 1));
        return x;
    case 6:
        x = ggml_flash_attn_ext(c, x, halves(c, 32, 4), halves(c, 32, 4), halves(c, 4, 2), 1, 0, 0);
        ggml_flash_attn_ext_add_sinks(x, floats(c, 1, 1, 1));
        return x;
    case 7:
        return ggml_swiglu(c, ggml_swiglu_split(c, x, x));
    case 8:
        return ggml_mul(c, ggml_rms_norm(c, x, 1e-5f), ggml_view_1d(c, x, 32, 128));
    case 9:
        return ggml_cast(c, ggml_cont(c, ggml_transpose(c, ggml_silu(c, x))), GGML_TYPE_F16);
    case 10:
        return ggml_argsort(c, ggml_concat(c, x, x, 1), GGML_SORT_ORDER_DESC);
    case 11:
        return ggml_ssm_conv(c, floats(c, 6, 8, 2), floats(c, 4, 8, 1));
    case 12:
        return delta_net(c);
    case 13:
        return ggml_sum_rows(c, ggml_clamp(c, ggml_scale(c, ggml_l2_norm(c, x, 1e-5f), 2), 0, 1));
    case 14:
        return ggml_mul_mat(c, ggml_new_tensor_2d(c, GGML_TYPE_Q4_0, 32, 264),
                            ggml_sqr(c, ggml_relu(c, floats(c, 32, 1, 1))));
    case 15:
        return ggml_mul_mat(c, halves(c, 32, 5), floats(c, 32, 11, 1));
    case 16:
        return scan_node(c,
                         (struct ggml_tensor *[]){ggml_new_tensor_4d(c, GGML_TYPE_F32, 8, 3, 2, 3),
                                                  floats(c, 3, 2, 2), floats(c, 2, 2, 1), floats(c, 1, 2, 1),
                                                  floats(c, 8, 1, 2), floats(c, 8, 1, 2), indices(c, 1, 1)});
    default:
        return ggml_add_id(c, x, floats(c, 32, 3, 1), indices(c, 2, 1));
    }
}

struct ggml_cgraph *scene_graph(int number, struct ggml_context **context) {
    *context = ggml_init((struct ggml_init_params){.mem_size = MIB, .no_alloc = true});
    struct ggml_cgraph *graph = ggml_new_graph(*context);
    ggml_build_forward_expand(graph, last_node(number, *context));
    struct ggml_tallocr allocator = ggml_tallocr_new(scene_buffers()->buffers[1]);
    for (struct ggml_tensor *tensor = ggml_get_first_tensor(*context); tensor;
         tensor = ggml_get_next_tensor(*context, tensor)) {
        CHECK((tensor->view_src ? ggml_backend_view_init(tensor) : ggml_tallocr_alloc(&allocator, tensor)) ==
              GGML_STATUS_SUCCESS);
    }
    return graph;
}

// By its own arithmetic, in 128 bits, so as not to share a mistake with the code under test.
static void check_place(const struct ggml_tensor *tensor) {
    unsigned __int128 end = (uintptr_t)tensor->data - (uintptr_t)ggml_backend_buffer_get_base(tensor->buffer);
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        int64_t count = i ? tensor->ne[i] : tensor->ne[0] / ggml_blck_size(tensor->type);
        HOLDS(count > 0);
        end += (unsigned __int128)(count - 1) * tensor->nb[i];
    }
    HOLDS(end + ggml_type_size(tensor->type) <= tensor->buffer->size);
}

void scene_check(const struct inflated_graph *inflated, bool placed) {
    const struct ggml_tensor *first = inflated->tensors;
    for (const struct ggml_tensor *tensor = first; tensor < first + inflated->tensor_count; tensor++) {
        HOLDS(!op_holds_function(tensor->op));
        if (placed && !ggml_is_empty(tensor)) check_place(tensor);
        HOLDS(!tensor->view_src || (tensor->view_src >= first && tensor->view_src < tensor));
        for (int i = 0; i < GGML_MAX_SRC; i++) {
            HOLDS(!tensor->src[i] || (tensor->src[i] >= first && tensor->src[i] <= tensor));
        }
    }
}
