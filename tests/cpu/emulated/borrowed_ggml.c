// As much of ggml as the kernels and their test call, for an AArch64 program that lend-ggml runs. The
// compiler converts single floats.
#include "relay.h"

#include <string.h>

static struct lent_type types[GGML_TYPE_COUNT];

// Callers use a type's traits before they ask for another's.
static enum ggml_type latest_type;

__attribute__((constructor)) static void receive_types(void) {
    CHECK_THAT(relay_receive(RELAY_DESCRIPTOR, types, sizeof types), "run this program through lend-ggml");
}

const char *ggml_type_name(enum ggml_type type) {
    return types[type].name;
}

int64_t ggml_blck_size(enum ggml_type type) {
    return types[type].block_size;
}

size_t ggml_type_size(enum ggml_type type) {
    return types[type].block_bytes;
}

size_t ggml_row_size(enum ggml_type type, int64_t ne) {
    return ne / types[type].block_size * types[type].block_bytes;
}

bool ggml_is_quantized(enum ggml_type type) {
    return types[type].is_quantized;
}

static void to_float(const void *blocks, float *values, int64_t count) {
    relay_send(RELAY_DESCRIPTOR, &(struct relay_request){latest_type, count}, sizeof(struct relay_request));
    relay_send(RELAY_DESCRIPTOR, blocks, ggml_row_size(latest_type, count));
    CHECK(relay_receive(RELAY_DESCRIPTOR, values, count * sizeof *values));
}

const struct ggml_type_traits *ggml_get_type_traits(enum ggml_type type) {
    static struct ggml_type_traits traits;
    latest_type = type;
    traits.to_float = types[type].holds_numbers ? to_float : NULL;
    return &traits;
}

union half {
    __fp16 value;
    ggml_fp16_t bits;
};

float ggml_fp16_to_fp32(ggml_fp16_t bits) {
    return (union half){.bits = bits}.value;
}

ggml_fp16_t ggml_fp32_to_fp16(float value) {
    return (union half){.value = value}.bits;
}

// Samples need not be rounded to the nearest.
ggml_bf16_t ggml_fp32_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (ggml_bf16_t){(uint16_t)(bits >> 16)};
}
