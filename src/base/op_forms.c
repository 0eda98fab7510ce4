#include "base/op_forms.h"

#include "base/alloc.h"

#include <stdlib.h>
#include <string.h>

struct form {
    uint8_t sources;
    uint8_t parameters;
};

// As in ggml 0.12. Products and attention also count the hints that came later, which a backend may ignore:
// the least precision of each source, and a bound on the keys that a mask leaves. Ops for training are left
// out.
static const struct form forms[GGML_OP_COUNT] = {
    [GGML_OP_ACC] = {2, 5},
    [GGML_OP_ADD] = {2, 0},
    [GGML_OP_ADD1] = {2, 0},
    [GGML_OP_ADD_ID] = {3, 0},
    [GGML_OP_ADD_REL_POS] = {3, 1},
    [GGML_OP_ARANGE] = {0, 3},
    [GGML_OP_ARGMAX] = {1, 0},
    [GGML_OP_ARGSORT] = {1, 1},
    [GGML_OP_CLAMP] = {1, 2},
    [GGML_OP_CONCAT] = {2, 1},
    [GGML_OP_CONT] = {1, 0},
    [GGML_OP_CONV_2D] = {2, 6},
    [GGML_OP_CONV_2D_DW] = {2, 6},
    [GGML_OP_CONV_3D] = {2, 12},
    [GGML_OP_CONV_TRANSPOSE_1D] = {2, 3},
    [GGML_OP_CONV_TRANSPOSE_2D] = {2, 1},
    [GGML_OP_COS] = {1, 0},
    [GGML_OP_COUNT_EQUAL] = {2, 0},
    [GGML_OP_CPY] = {2, 0},
    [GGML_OP_CUMSUM] = {1, 0},
    [GGML_OP_DIAG] = {1, 0},
    [GGML_OP_DIAG_MASK_INF] = {1, 1},
    [GGML_OP_DIAG_MASK_ZERO] = {1, 1},
    [GGML_OP_DIV] = {2, 0},
    [GGML_OP_DUP] = {1, 0},
    [GGML_OP_FILL] = {1, 1},
    [GGML_OP_FLASH_ATTN_EXT] = {5, 5},
    [GGML_OP_GATED_DELTA_NET] = {6, 0},
    [GGML_OP_GATED_LINEAR_ATTN] = {5, 1},
    [GGML_OP_GET_REL_POS] = {1, 0},
    [GGML_OP_GET_ROWS] = {2, 0},
    [GGML_OP_GLU] = {2, 4},
    [GGML_OP_GROUP_NORM] = {1, 2},
    [GGML_OP_IM2COL] = {2, 7},
    [GGML_OP_IM2COL_3D] = {2, 10},
    [GGML_OP_L2_NORM] = {1, 1},
    [GGML_OP_LEAKY_RELU] = {1, 1},
    [GGML_OP_LOG] = {1, 0},
    [GGML_OP_MEAN] = {1, 0},
    [GGML_OP_MUL] = {2, 0},
    [GGML_OP_MUL_MAT] = {2, 4},
    [GGML_OP_MUL_MAT_ID] = {3, 4},
    [GGML_OP_NORM] = {1, 1},
    [GGML_OP_OUT_PROD] = {2, 0},
    [GGML_OP_PAD] = {1, 9},
    [GGML_OP_PAD_REFLECT_1D] = {1, 2},
    [GGML_OP_PERMUTE] = {1, 4},
    [GGML_OP_POOL_1D] = {1, 4},
    [GGML_OP_POOL_2D] = {1, 7},
    [GGML_OP_REPEAT] = {1, 0},
    [GGML_OP_RESHAPE] = {1, 0},
    [GGML_OP_RMS_NORM] = {1, 1},
    [GGML_OP_ROLL] = {1, 4},
    [GGML_OP_ROPE] = {3, 15},
    [GGML_OP_ROPE_BACK] = {3, 15},
    [GGML_OP_RWKV_WKV6] = {6, 0},
    [GGML_OP_RWKV_WKV7] = {7, 0},
    [GGML_OP_SCALE] = {1, 2},
    [GGML_OP_SET] = {2, 5},
    [GGML_OP_SET_ROWS] = {3, 0},
    [GGML_OP_SIN] = {1, 0},
    [GGML_OP_SOFT_MAX] = {3, 2},
    [GGML_OP_SOLVE_TRI] = {2, 0},
    [GGML_OP_SQR] = {1, 0},
    [GGML_OP_SQRT] = {1, 0},
    [GGML_OP_SSM_CONV] = {2, 0},
    [GGML_OP_SSM_SCAN] = {7, 0},
    [GGML_OP_SUB] = {2, 0},
    [GGML_OP_SUM] = {1, 0},
    [GGML_OP_SUM_ROWS] = {1, 0},
    [GGML_OP_TIMESTEP_EMBEDDING] = {1, 2},
    [GGML_OP_TOP_K] = {1, 0},
    [GGML_OP_TRANSPOSE] = {1, 0},
    [GGML_OP_TRI] = {1, 1},
    [GGML_OP_UNARY] = {1, 5},
    [GGML_OP_UPSCALE] = {1, 1},
    [GGML_OP_VIEW] = {1, 2},
    [GGML_OP_WIN_PART] = {1, 3},
    [GGML_OP_WIN_UNPART] = {1, 1},
};

// The ops that came after ggml 0.12, as they were when they came. Older headers have no number for them.
static const struct {
    const char *name;
    struct form form;
} later_forms[] = {
    {"COL2IM_1D", {1, 3}},   {"DSV4_HC_COMB", {3, 2}},      {"DSV4_HC_POST", {4, 0}},
    {"DSV4_HC_PRE", {2, 0}}, {"LIGHTNING_INDEXER", {4, 0}},
};

typedef struct ggml_tensor *tensor_pointer;

#define WITH_STATE_COUNT "/2"

// The two recurrent ops were changed to take a count of states to keep, which their constructors' types show.
#define REVISION_OF(constructor, ...)                                                                        \
    _Generic(&(constructor),                                                                                 \
        tensor_pointer (*)(struct ggml_context *, __VA_ARGS__): "",                                          \
        tensor_pointer (*)(struct ggml_context *, __VA_ARGS__, int64_t): WITH_STATE_COUNT,                   \
        default: "/later")
#define SIX_TENSORS                                                                                          \
    tensor_pointer, tensor_pointer, tensor_pointer, tensor_pointer, tensor_pointer, tensor_pointer

const char *op_revision(enum ggml_op op) {
    if (op == GGML_OP_GATED_DELTA_NET) return REVISION_OF(ggml_gated_delta_net, SIX_TENSORS);
    if (op == GGML_OP_SSM_SCAN) return REVISION_OF(ggml_ssm_scan, SIX_TENSORS, tensor_pointer);
    return "";
}

static bool fits(const struct ggml_tensor *node, struct form form) {
    for (size_t i = form.sources; i < GGML_MAX_SRC; i++) {
        if (node->src[i]) return false;
    }
    for (size_t i = form.parameters; i < COUNT_OF(node->op_params); i++) {
        if (node->op_params[i]) return false;
    }
    return true;
}

static bool takes_state_count(enum ggml_op op) {
    return strcmp(op_revision(op), WITH_STATE_COUNT) == 0;
}

static struct form form_of(enum ggml_op op) {
    for (size_t i = 0; i < COUNT_OF(later_forms) && !forms[op].sources; i++) {
        if (strcmp(later_forms[i].name, ggml_op_name(op)) == 0) return later_forms[i].form;
    }
    return (struct form){forms[op].sources, forms[op].parameters + takes_state_count(op)};
}

// Keeping one state reads and writes the same bytes as before there was a count.
bool op_has_known_form(const struct ggml_tensor *node) {
    return (unsigned)node->op < GGML_OP_COUNT && fits(node, form_of(node->op)) &&
           (!*op_revision(node->op) || (takes_state_count(node->op) && node->op_params[0] == 1));
}

// The CPU backend of ggml 0.12 claims these ops for other operands too, and then aborts or computes nonsense.
static bool has_early_operands(const struct ggml_tensor *node) {
    const struct ggml_tensor *first = node->src[0];
    switch (node->op) {
    case GGML_OP_CONV_2D_DW:
    case GGML_OP_FILL:
    case GGML_OP_SET_ROWS:
        return first->type == GGML_TYPE_F32;
    case GGML_OP_CONCAT:
        return !ggml_is_quantized(node->type);
    case GGML_OP_L2_NORM:
    case GGML_OP_NORM:
        return first->nb[0] == sizeof(float);
    case GGML_OP_IM2COL:
    case GGML_OP_IM2COL_3D:
        return node->type != GGML_TYPE_F16 || first->type == GGML_TYPE_F16;
    default:
        return true;
    }
}

bool op_suits_version(const struct ggml_tensor *node, uint64_t version) {
    if ((unsigned)node->op >= GGML_OP_COUNT) return false;
    struct form form = form_of(node->op);
    if (version < version_number("0.21.0")) return fits(node, form) && has_early_operands(node);
    form.parameters += node->op == GGML_OP_ROPE || node->op == GGML_OP_ROPE_BACK; // the offset
    return fits(node, form);
}

uint64_t version_number(const char *text) {
    uint64_t number = 0;
    char *rest = (char *)text;
    for (int part = 0; part < 3; part++) number = number << 16 | strtoul(rest + (*rest == '.'), &rest, 10);
    return number;
}
