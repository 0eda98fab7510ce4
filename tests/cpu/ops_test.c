// Each op through the engine against ggml's CPU backend, on seeded random shapes, with every instruction set.
// The engine must run the op itself, and give the same bits on one thread as on three.
#include "base/alloc.h"
#include "cpu/kernels.h"
#include "recurrent.h"
#include "scene.h"

#include <math.h>
#include <string.h>

#define F32 GGML_TYPE_F32
#define F16 GGML_TYPE_F16
#define PICK(low, high) scene_pick(scene, low, high)

// Tolerances, by what ggml rounds that the engine does not, or rounds in its own way.
#define EXACT 0.0
#define FLOAT_ROUNDING 2e-5
#define HALF_ROUNDING 2e-2
#define BYTE_ROUNDING 4e-2

// Sizes are drawn in statements of their own, since C leaves the order of arguments open.
struct shape {
    int64_t ne0, ne1, ne2, ne3;
};

static struct shape pick_shape(struct scene *scene, int64_t unit) {
    struct shape shape;
    shape.ne0 = unit * PICK(1, (PICK(0, 3) ? 70 : 700) / unit + 1);
    shape.ne1 = PICK(1, 30);
    shape.ne2 = PICK(1, 4);
    shape.ne3 = PICK(1, 2);
    return shape;
}

static struct ggml_tensor *whole(struct scene *scene, enum ggml_type type, struct shape shape) {
    return scene_tensor(scene, type, shape.ne0, shape.ne1, shape.ne2, shape.ne3);
}

static struct ggml_tensor *whole_or_view(struct scene *scene, enum ggml_type type, struct shape shape) {
    return (PICK(0, 2) ? scene_tensor : scene_view)(scene, type, shape.ne0, shape.ne1, shape.ne2, shape.ne3);
}

static struct ggml_tensor *amplified(struct ggml_tensor *tensor, float factor) {
    for (int64_t i = 0; i < ggml_nelements(tensor); i++) ((float *)tensor->data)[i] *= factor;
    return tensor;
}

// Every type of ggml 0.12 in turn, so that a few rounds cover them all. Q1_0 is its last.
static enum ggml_type type_for_round(int round) {
    for (int type = 0;; type = (type + 1) % (GGML_TYPE_Q1_0 + 1)) {
        if (type_holds_numbers(type) && round-- == 0) return type;
    }
}

static double product_tolerance(enum ggml_type type) {
    return type == F32 ? FLOAT_ROUNDING : type == F16 ? HALF_ROUNDING : BYTE_ROUNDING;
}

static struct ggml_tensor *mul_mat(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = type_for_round(round);
    struct shape weights = {.ne0 = ggml_blck_size(type) * PICK(1, 1300 / ggml_blck_size(type))};
    weights.ne1 = PICK(1, 90);
    weights.ne2 = PICK(0, 2) ? 1 : 2;
    weights.ne3 = PICK(0, 4) ? 1 : 2;
    struct shape in = weights;
    in.ne1 = PICK(0, 2) ? PICK(1, 18) : 1;
    in.ne2 *= PICK(0, 3) ? 1 : 3;
    in.ne3 *= PICK(0, 5) ? 1 : 2;
    struct ggml_tensor *a = whole_or_view(scene, type, weights);
    *tolerance = product_tolerance(type);
    return ggml_mul_mat(scene->context, a, whole_or_view(scene, type == F16 && PICK(0, 1) ? F16 : F32, in));
}

// Keys by queries, as without flash attention: the heads' rows take turns in memory.
static struct ggml_tensor *key_mul_mat(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = (enum ggml_type[]){F16, F32, GGML_TYPE_BF16, GGML_TYPE_Q8_0}[round % 4];
    struct shape keys = {.ne0 = ggml_blck_size(type) * PICK(1, 130 / ggml_blck_size(type))};
    keys.ne1 = PICK(2, 4);
    keys.ne2 = PICK(1, 150);
    keys.ne3 = PICK(1, 2);
    struct shape queries = keys;
    queries.ne1 = PICK(1, 3);
    queries.ne2 = keys.ne1 * PICK(1, 4);
    struct ggml_tensor *cache = ggml_permute(scene->context, whole(scene, type, keys), 0, 2, 1, 3);
    *tolerance = product_tolerance(type);
    return ggml_mul_mat(scene->context, cache, whole(scene, F32, queries));
}

// More columns than a kernel takes, more than a batch takes, and more input than a batch takes.
static struct ggml_tensor *long_mul_mat(struct scene *scene, int round, double *tolerance) {
    static const struct {
        enum ggml_type type;
        int64_t depth, rows, columns;
    } cases[] = {{GGML_TYPE_Q4_K, 256, 40, 700}, {F16, 9, 17, 9000}, {GGML_TYPE_Q4_0, 8192, 9, 530}};
    struct ggml_tensor *a =
        scene_tensor(scene, cases[round].type, cases[round].depth, cases[round].rows, 1, 1);
    *tolerance = product_tolerance(a->type);
    return ggml_mul_mat(scene->context, a, scene_tensor(scene, F32, a->ne[0], cases[round].columns, 1, 1));
}

static struct ggml_tensor *mul_mat_id(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = type_for_round(round);
    int64_t depth = ggml_blck_size(type) * PICK(1, 512 / ggml_blck_size(type)), rows = PICK(1, 40);
    int64_t expert_count = PICK(1, 6), slots = PICK(1, expert_count);
    int64_t tokens = type == GGML_TYPE_Q4_0 ? 600 : PICK(0, 1) ? PICK(1, 25) : 1;
    struct ggml_tensor *experts = scene_tensor(scene, type, depth, rows, expert_count, 1);
    struct ggml_tensor *in = scene_tensor(scene, F32, depth, PICK(0, 1) ? slots : 1, tokens, 1);
    // As from a router: the first few of a token's ranking, all different.
    struct ggml_tensor *ranking = scene_indices(scene, GGML_TYPE_I32, expert_count, expert_count, tokens, 1);
    int32_t *ids = ranking->data;
    for (int64_t i = 0; i < expert_count * tokens; i++) {
        if (i % expert_count) ids[i] = (ids[i - 1] + 1) % expert_count;
    }
    *tolerance = product_tolerance(type);
    return ggml_mul_mat_id(scene->context, experts, in,
                           ggml_view_2d(scene->context, ranking, slots, tokens, ranking->nb[1], 0));
}

// Each row sees a window of the keys, with holes in it. `most_hidden` 1 lets a row see nothing.
static struct ggml_tensor *pick_mask(struct scene *scene, enum ggml_type type, struct shape shape,
                                     int most_hidden) {
    struct ggml_tensor *mask = whole(scene, type, shape);
    for (int64_t row = 0; row < ggml_nrows(mask); row++) {
        int64_t first = PICK(0, shape.ne0 - 1), end = PICK(first + 1 - most_hidden, shape.ne0);
        for (int64_t key = 0; key < shape.ne0; key++) {
            if (key >= first && key < end && (key == first || PICK(0, 7))) continue;
            if (type == F32) ((float *)mask->data)[row * shape.ne0 + key] = -INFINITY;
            if (type == F16)
                ((ggml_fp16_t *)mask->data)[row * shape.ne0 + key] = ggml_fp32_to_fp16(-INFINITY);
        }
    }
    return mask;
}

static struct ggml_tensor *attention(struct scene *scene, int round, double *tolerance) {
    static const enum ggml_type types[] = {F16, F32,           GGML_TYPE_Q8_0, GGML_TYPE_BF16, GGML_TYPE_Q4_0,
                                           F32, GGML_TYPE_Q5_1};
    enum ggml_type type = types[round % COUNT_OF(types)];
    int64_t unit = ggml_blck_size(type);
    bool is_deep = round % 3 == 0;
    struct shape keys = {.ne0 = unit * PICK(1, 96 / unit)};
    keys.ne1 = is_deep ? PICK(1024, 1700) : PICK(1, 300);
    keys.ne2 = PICK(1, 2);
    keys.ne3 = PICK(1, 2);
    struct shape queries = keys, values = keys;
    queries.ne1 = is_deep ? PICK(1, 3) : PICK(1, 40);
    queries.ne2 *= PICK(1, 5);
    values.ne0 = unit * PICK(1, 96 / unit);
    struct ggml_tensor *q = whole_or_view(scene, F32, queries), *k = whole_or_view(scene, type, keys);
    struct ggml_tensor *v = whole_or_view(scene, type, values), *mask = NULL;
    if (PICK(0, 4)) mask = pick_mask(scene, F16, (struct shape){keys.ne1, queries.ne1, 1, keys.ne3}, 1);
    float max_bias = mask && !PICK(0, 3) ? 8.0f : 0.0f, soft_cap = PICK(0, 2) ? 0.0f : 3.0f;
    struct ggml_tensor *node = ggml_flash_attn_ext(scene->context, q, k, v, mask, 0.7f, max_bias, soft_cap);
    if (!PICK(0, 2))
        ggml_flash_attn_ext_add_sinks(node, amplified(scene_tensor(scene, F32, q->ne[2], 1, 1, 1), 6));
    // ggml rounds the queries to the keys' type, and sums F16 values in F16.
    *tolerance = type == F32 ? 5 * FLOAT_ROUNDING : 3 * BYTE_ROUNDING;
    return node;
}

static struct ggml_tensor *soft_max(struct scene *scene, int round, double *tolerance) {
    struct shape shape = pick_shape(scene, 1);
    struct ggml_tensor *in = amplified(whole(scene, F32, shape), 20), *mask = NULL;
    shape.ne2 = 1;
    if (round % 3) mask = pick_mask(scene, round % 3 == 1 ? F16 : F32, shape, 0);
    float max_bias = mask && PICK(0, 1) ? 8.0f : 0.0f;
    struct ggml_tensor *node = ggml_soft_max_ext(scene->context, in, mask, 0.3f, max_bias);
    if (PICK(0, 1)) ggml_soft_max_add_sinks(node, amplified(scene_tensor(scene, F32, in->ne[2], 1, 1, 1), 9));
    *tolerance = FLOAT_ROUNDING;
    return node;
}

static struct ggml_tensor *arithmetic(struct scene *scene, int round, double *tolerance) {
    struct ggml_tensor *(*const ops[])(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *) = {
        ggml_add, ggml_sub, ggml_mul, ggml_div, ggml_add_inplace};
    struct shape shape = pick_shape(scene, 2), part = shape;
    part.ne0 = PICK(0, 1) ? shape.ne0 : PICK(0, 1) ? 1 : shape.ne0 / 2;
    if (PICK(0, 1)) part.ne1 = 1;
    if (PICK(0, 1)) part.ne2 = 1;
    struct ggml_tensor *a = whole_or_view(scene, F32, shape);
    *tolerance = EXACT;
    return ops[round % COUNT_OF(ops)](scene->context, a, whole_or_view(scene, F32, part));
}

static struct ggml_tensor *scale(struct scene *scene, int round, double *tolerance) {
    *tolerance = FLOAT_ROUNDING;
    return ggml_scale_bias(scene->context, whole(scene, F32, pick_shape(scene, 1)), 1.7f, (float)(round % 2));
}

static struct ggml_tensor *norm(struct scene *scene, int round, double *tolerance) {
    struct ggml_tensor *in = whole_or_view(scene, F32, pick_shape(scene, 1));
    struct ggml_tensor *node = (round % 2 ? ggml_norm : ggml_rms_norm)(scene->context, in, 1e-3f);
    *tolerance = FLOAT_ROUNDING;
    if (round % 3 == 0) return node;
    return ggml_mul(scene->context, node,
                    scene_tensor(scene, F32, in->ne[0], 1, PICK(0, 1) ? 1 : in->ne[2], 1));
}

static struct ggml_tensor *unary(struct scene *scene, int round, double *tolerance) {
    static const enum ggml_unary_op ops[] = {
        GGML_UNARY_OP_GELU,    GGML_UNARY_OP_GELU_QUICK, GGML_UNARY_OP_SILU,    GGML_UNARY_OP_RELU,
        GGML_UNARY_OP_SIGMOID, GGML_UNARY_OP_TANH,       GGML_UNARY_OP_SOFTPLUS};
    int which = round % COUNT_OF(ops);
    struct ggml_tensor *in = whole(scene, F32, pick_shape(scene, 1));
    *tolerance = which < 2 ? HALF_ROUNDING : FLOAT_ROUNDING;
    return ggml_unary(scene->context, amplified(in, PICK(0, 1) ? 4.0f : 200.0f), ops[which]);
}

static struct ggml_tensor *glu(struct scene *scene, int round, double *tolerance) {
    static const enum ggml_glu_op ops[] = {GGML_GLU_OP_GEGLU, GGML_GLU_OP_GEGLU_QUICK, GGML_GLU_OP_SWIGLU,
                                           GGML_GLU_OP_REGLU, GGML_GLU_OP_SWIGLU_OAI};
    int which = round % COUNT_OF(ops);
    struct shape shape = pick_shape(scene, 2);
    struct ggml_tensor *in = amplified(whole(scene, F32, shape), 9),
                       *gates = amplified(whole(scene, F32, shape), 9);
    *tolerance = which < 2 ? HALF_ROUNDING : FLOAT_ROUNDING;
    if (ops[which] == GGML_GLU_OP_SWIGLU_OAI) return ggml_swiglu_oai(scene->context, in, gates, 1.702f, 7.0f);
    if (PICK(0, 1)) return ggml_glu_split(scene->context, in, gates, ops[which]);
    return ggml_glu(scene->context, in, ops[which], PICK(0, 1));
}

static struct ggml_tensor *rope(struct scene *scene, int round, double *tolerance) {
    struct ggml_tensor *in = whole_or_view(scene, F32, pick_shape(scene, 2)), *factors = NULL;
    struct ggml_tensor *positions = scene_indices(scene, GGML_TYPE_I32, 100, in->ne[2], 1, 1);
    int rotated = (int)(PICK(0, 1) ? in->ne[0] : 2 * PICK(1, in->ne[0] / 2));
    if (PICK(0, 1)) factors = scene_tensor(scene, F32, rotated / 2, 1, 1, 1);
    for (int i = 0; factors && i < rotated / 2; i++) ((float *)factors->data)[i] += 2.0f;
    bool is_yarn = PICK(0, 1);
    *tolerance = 5 * FLOAT_ROUNDING;
    return (PICK(0, 1) ? ggml_rope_ext : ggml_rope_ext_inplace)(
        scene->context, in, positions, factors, rotated,
        round % 2 ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL, 4096, 10000.0f, is_yarn ? 0.25f : 1.0f,
        is_yarn ? 0.8f : 0.0f, 1.1f, 32.0f, 1.0f);
}

static struct ggml_tensor *sectioned_rope(struct scene *scene, int round, double *tolerance) {
    struct shape shape = pick_shape(scene, 16);
    struct ggml_tensor *in = whole_or_view(scene, F32, shape);
    struct ggml_tensor *positions = scene_indices(scene, GGML_TYPE_I32, 100, 4 * shape.ne2, 1, 1);
    int sections[4], rotated = (int)(2 * PICK(1, shape.ne0 / 2));
    for (int i = 0; i < 4; i++) sections[i] = (int)PICK(i == round % 3, 4);
    *tolerance = 5 * FLOAT_ROUNDING;
    return ggml_rope_multi(scene->context, in, positions, NULL, rotated, sections,
                           round % 2 ? GGML_ROPE_TYPE_IMROPE : GGML_ROPE_TYPE_MROPE, 4096, 10000.0f, 1.0f,
                           0.0f, 1.0f, 32.0f, 1.0f);
}

static struct ggml_tensor *row_function(struct scene *scene, int round, double *tolerance) {
    struct ggml_tensor *in = whole(scene, F32, pick_shape(scene, 1));
    *tolerance = FLOAT_ROUNDING;
    switch (round % 4) {
    case 0:
        return ggml_sqr(scene->context, in);
    case 1:
        return ggml_clamp(scene->context, in, -0.3f, 0.6f);
    case 2:
        return ggml_l2_norm(scene->context, in, PICK(0, 1) ? 1e-6f : 4.0f);
    default:
        return ggml_sum_rows(scene->context, in);
    }
}

// ggml leaves the order of equal values open, and that of TOP_K's, so this looks at the values chosen.
static struct ggml_tensor *sort(struct scene *scene, int round, double *tolerance) {
    struct shape shape = pick_shape(scene, 1);
    shape.ne2 = shape.ne3 = 1;
    struct ggml_tensor *in = whole(scene, F32, shape);
    float *values = in->data;
    for (int64_t i = 0; round % 2 && i < ggml_nelements(in); i++) values[i] = roundf(9 * values[i]);
    struct ggml_tensor *indices = round % 3 == 2 ? ggml_top_k(scene->context, in, (int)PICK(1, shape.ne0))
                                                 : ggml_argsort(scene->context, in, round % 3);
    struct ggml_tensor *chosen =
        ggml_get_rows(scene->context, ggml_reshape_3d(scene->context, in, 1, shape.ne0, shape.ne1), indices);
    *tolerance = round % 3 == 2 ? FLOAT_ROUNDING : EXACT;
    if (round % 3 < 2) return chosen;
    return ggml_sum_rows(scene->context, ggml_reshape_2d(scene->context, chosen, indices->ne[0], shape.ne1));
}

static struct ggml_tensor *concat(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = round % 3 ? F32 : F16;
    struct shape shape = pick_shape(scene, 1);
    struct ggml_tensor *a = whole_or_view(scene, type, shape);
    int64_t *const sizes[] = {&shape.ne0, &shape.ne1, &shape.ne2, &shape.ne3};
    *sizes[round % 4] = PICK(1, 12);
    struct shape turned = {shape.ne1, shape.ne0, shape.ne2, shape.ne3};
    struct ggml_tensor *b =
        PICK(0, 1) ? whole(scene, type, shape) : ggml_transpose(scene->context, whole(scene, type, turned));
    *tolerance = EXACT;
    return ggml_concat(scene->context, a, b, round % 4);
}

static struct ggml_tensor *convolution(struct scene *scene, int round, double *tolerance) {
    int64_t taps = 4 - round % 3, channels = PICK(1, 300), steps = PICK(0, 2) ? PICK(1, 70) : 1;
    struct ggml_tensor *signals = scene_tensor(scene, F32, taps - 1 + steps, channels, PICK(1, 3), 1);
    *tolerance = FLOAT_ROUNDING;
    return ggml_ssm_conv(scene->context, signals, scene_tensor(scene, F32, taps, channels, 1, 1));
}

static struct ggml_tensor *delta_net(struct scene *scene, int round, double *tolerance) {
    struct shape keys = {.ne0 = PICK(2, 75)};
    keys.ne1 = PICK(1, 3);
    keys.ne2 = PICK(0, 2) ? PICK(1, 9) : 1;
    keys.ne3 = PICK(1, 2);
    struct shape values = keys;
    values.ne1 *= PICK(1, 2);
    values.ne3 *= PICK(1, 2);
    struct shape gates = values;
    gates.ne0 = 1;
    struct ggml_tensor *q = whole_or_view(scene, F32, keys), *k = amplified(whole(scene, F32, keys), 0.2f);
    struct ggml_tensor *v = whole_or_view(scene, F32, values), *rates = whole(scene, F32, gates);
    struct ggml_tensor *log_decays = whole(scene, F32, round % 2 ? values : gates);
    struct ggml_tensor *states =
        delta_net_is_revised() ? scene_tensor(scene, F32, keys.ne0, keys.ne0, values.ne1, values.ne3)
                               : scene_tensor(scene, F32, keys.ne0 * keys.ne0 * values.ne1, 1, values.ne3, 1);
    *tolerance = 5 * FLOAT_ROUNDING;
    return delta_net_node(scene->context, (struct ggml_tensor *[]){q, k, v, log_decays, rates, states});
}

// As in Mamba 2, with one decay for a head, or in Mamba 1, with heads of one row.
static struct ggml_tensor *scan(struct scene *scene, int round, double *tolerance) {
    struct shape keys = {.ne0 = PICK(1, 140)};
    keys.ne1 = PICK(1, 3);
    keys.ne2 = PICK(0, 2) ? PICK(1, 9) : 1;
    keys.ne3 = PICK(1, 3);
    struct shape values = keys;
    values.ne0 = round % 4 == 1 ? 1 : PICK(1, 70);
    values.ne1 *= PICK(1, 4);
    struct ggml_tensor *sources[7];
    sources[0] = scene_tensor(scene, F32, keys.ne0, values.ne0, values.ne1, 4);
    sources[1] = whole(scene, F32, values);
    sources[2] =
        amplified(scene_tensor(scene, F32, values.ne1, values.ne2, values.ne3, 1), round % 3 ? 1 : 30);
    sources[3] = amplified(scene_tensor(scene, F32, round % 2 ? keys.ne0 : 1, values.ne1, 1, 1), 0.01f);
    sources[4] = whole(scene, F32, keys);
    sources[5] = whole(scene, F32, keys);
    sources[6] = scene_indices(scene, GGML_TYPE_I32, 4, keys.ne3, 1, 1);
    *tolerance = 5 * FLOAT_ROUNDING;
    return scan_node(scene->context, sources);
}

static struct ggml_tensor *get_rows(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = type_for_round(round);
    struct ggml_tensor *table = whole_or_view(scene, type, pick_shape(scene, ggml_blck_size(type)));
    *tolerance = EXACT;
    return ggml_get_rows(
        scene->context, table,
        scene_indices(scene, GGML_TYPE_I32, table->ne[1], PICK(1, 40), table->ne[2], table->ne[3]));
}

static const enum ggml_type cache_types[] = {F16, F32, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0};

static struct ggml_tensor *set_rows(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = cache_types[round % COUNT_OF(cache_types)];
    struct shape shape = pick_shape(scene, ggml_blck_size(type));
    struct ggml_tensor *cache = whole(scene, type, shape);
    shape.ne1 = PICK(1, 90);
    struct ggml_tensor *rows = whole_or_view(scene, F32, shape);
    enum ggml_type index_type = PICK(0, 1) ? GGML_TYPE_I64 : GGML_TYPE_I32;
    *tolerance = type == GGML_TYPE_Q8_0 ? BYTE_ROUNDING : EXACT;
    return ggml_set_rows(
        scene->context, cache, rows,
        scene_indices(scene, index_type, cache->ne[1], shape.ne1, PICK(0, 1) ? 1 : shape.ne2, 1));
}

// As for a transposed cache.
static struct ggml_tensor *set_values(struct scene *scene, int round, double *tolerance) {
    int64_t count = PICK(1, 700);
    struct ggml_tensor *cache = scene_tensor(scene, round % 4 ? F16 : F32, 1, 900, 1, 1);
    struct ggml_tensor *values = scene_tensor(scene, F32, 1, count, 1, 1);
    *tolerance = EXACT;
    return ggml_set_rows(scene->context, cache, values,
                         scene_indices(scene, GGML_TYPE_I64, 900, count, 1, 1));
}

static struct ggml_tensor *add_id(struct scene *scene, int round, double *tolerance) {
    struct shape shape = pick_shape(scene, 1);
    shape.ne3 = 1;
    struct ggml_tensor *in = whole(scene, F32, shape),
                       *biases = scene_tensor(scene, F32, shape.ne0, round + 1, 1, 1);
    *tolerance = EXACT;
    return ggml_add_id(scene->context, in, biases,
                       scene_indices(scene, GGML_TYPE_I32, round + 1, shape.ne1, shape.ne2, 1));
}

static struct ggml_tensor *copy(struct scene *scene, int round, double *tolerance) {
    enum ggml_type type = cache_types[round % COUNT_OF(cache_types)];
    struct shape shape = pick_shape(scene, ggml_blck_size(type));
    *tolerance = type == GGML_TYPE_Q8_0 ? BYTE_ROUNDING : EXACT;
    if (ggml_is_quantized(type)) {
        struct ggml_tensor *floats = whole(scene, F32, shape), *blocks = whole(scene, type, shape);
        return PICK(0, 1) ? ggml_cpy(scene->context, floats, blocks) : ggml_cast(scene->context, blocks, F32);
    }
    struct ggml_tensor *in = whole_or_view(scene, round % 2 ? F32 : type, shape);
    switch (PICK(0, 3)) {
    case 0:
        return ggml_cast(scene->context, in, in->type == F32 ? type : F32);
    case 1:
        return ggml_cont(scene->context, ggml_permute(scene->context, in, 2, 0, 1, 3));
    case 2:
        return ggml_cont_2d(scene->context, in, shape.ne0 * shape.ne1, shape.ne2 * shape.ne3);
    default:
        return ggml_cpy(scene->context, in, whole_or_view(scene, type, shape));
    }
}

static const struct op_case {
    const char *name;
    struct ggml_tensor *(*build)(struct scene *scene, int round, double *tolerance);
    int rounds;
} op_cases[] = {
    {"mul_mat", mul_mat, 260},
    {"key_mul_mat", key_mul_mat, 40},
    {"long_mul_mat", long_mul_mat, 3},
    {"mul_mat_id", mul_mat_id, 78},
    {"attention", attention, 63},
    {"soft_max", soft_max, 30},
    {"arithmetic", arithmetic, 60},
    {"scale", scale, 10},
    {"norm", norm, 30},
    {"unary", unary, 30},
    {"glu", glu, 30},
    {"rope", rope, 40},
    {"scan", scan, 40},
    {"get_rows", get_rows, 52},
    {"set_rows", set_rows, 40},
    {"set_values", set_values, 12},
    {"add_id", add_id, 10},
    {"copy", copy, 80},
    {"sectioned_rope", sectioned_rope, 24},
    {"row_function", row_function, 32},
    {"sort", sort, 30},
    {"concat", concat, 48},
    {"convolution", convolution, 24},
    {"delta_net", delta_net, 24},
};

#define MAX_SETS 8

struct engines {
    const char *name;
    struct engine *by_threads[2];
};

// `judge` is NULL for ggml.
static void check_round(const struct op_case *op, int round, const struct engines *sets,
                        struct engine *judge) {
    uint64_t seed = (uint64_t)(op - op_cases) << 32 | round;
    double tolerance;
    struct scene reference = scene_open(seed);
    struct ggml_tensor *expected = op->build(&reference, round, &tolerance);
    if (judge) {
        run_on_engine(judge, scene_graph(&reference, expected));
    } else {
        run_on_ggml(scene_graph(&reference, expected));
    }
    for (const struct engines *set = sets; set->name; set++) {
        struct scene scenes[2];
        struct ggml_tensor *results[2];
        for (int i = 0; i < 2; i++) {
            scenes[i] = scene_open(seed);
            results[i] = op->build(&scenes[i], round, &tolerance);
            CHECK_THAT(run_on_engine(set->by_threads[i], scene_graph(&scenes[i], results[i])) == 0,
                       "%s, round %d, %s: went to ggml", op->name, round, set->name);
        }
        double error = tensor_error(results[0], expected);
        CHECK_THAT(error <= tolerance, "%s of %s, round %d, %s: off by %g", op->name,
                   ggml_type_name(expected->src[0]->type), round, set->name, error);
        CHECK_THAT(tensors_equal(results[0], results[1]), "%s, round %d, %s: depends on the threads",
                   op->name, round, set->name);
        for (int i = 0; i < 2; i++) scene_close(&scenes[i], set->by_threads[i]);
    }
    scene_close(&reference, judge);
}

int main(int argc, char **argv) {
    struct engines sets[MAX_SETS + 1] = {0};
    int first = first_set_to_check(argc, argv);
    struct engine *judge = first ? start_engine(kernels_available(first - 1)->name, 1) : NULL;
    for (int i = 0; i < MAX_SETS && kernels_available(first + i); i++) {
        const char *name = kernels_available(first + i)->name;
        sets[i] = (struct engines){name, {start_engine(name, 1), start_engine(name, 3)}};
    }
    for (size_t i = 0; i < COUNT_OF(op_cases); i++) {
        for (int round = 0; round < op_cases[i].rounds; round++)
            check_round(&op_cases[i], round, sets, judge);
    }
    for (const struct engines *set = sets; set->name; set++) {
        printf("%s agrees with %s\n", set->name, judge ? "the next best set" : "ggml");
        for (int i = 0; i < 2; i++) engine_destroy(set->by_threads[i]);
    }
    engine_destroy(judge);
    return 0;
}
