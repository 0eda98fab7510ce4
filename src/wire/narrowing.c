#include "wire/narrowing.h"

#include "base/alloc.h"

#include <ggml.h>
#include <math.h>
#include <string.h>

#define MAX_BLOCK 256

// The one 8-bit code that scaling never produces stands for minus infinity, which masks hold.
#define Q8_MINUS_INFINITY (-128)

const char *const wire_type_names[WIRE_TYPE_COUNT] = {"exact", "f16", "q8"};

static const struct {
    size_t block, value_bytes;
} forms[WIRE_TYPE_COUNT] = {[WIRE_F16] = {MAX_BLOCK, 2}, [WIRE_Q8] = {32, 1}};

size_t narrowed_size(enum wire_type type, size_t size) {
    if (type == WIRE_EXACT) return size;
    size_t count = size / sizeof(float);
    return (count + forms[type].block - 1) / forms[type].block * sizeof(float) +
           count * forms[type].value_bytes;
}

static float largest_finite(const float *values, size_t count) {
    float largest = 0;
    for (size_t i = 0; i < count; i++) {
        float magnitude = fabsf(values[i]);
        if (magnitude > largest && magnitude < INFINITY) largest = magnitude;
    }
    return largest;
}

// Each returns the block's scale.
static float narrow_f16(float *values, size_t count, uint8_t *codes) {
    int exponent = 0;
    frexpf(largest_finite(values, count), &exponent);
    float scale = ldexpf(1, MAX(exponent - 15, -100));
    float inverse = 1 / scale;
    for (size_t i = 0; i < count; i++) values[i] *= inverse;
    ggml_fp16_t halves[MAX_BLOCK];
    ggml_fp32_to_fp16_row(values, halves, (int64_t)count);
    memcpy(codes, halves, count * sizeof *halves);
    return scale;
}

static float narrow_q8(const float *values, size_t count, uint8_t *codes) {
    float scale = MAX(largest_finite(values, count) / 127, 0x1p-100f);
    float inverse = 1 / scale;
    for (size_t i = 0; i < count; i++) {
        float scaled = values[i] * inverse;
        int code = isfinite(scaled) ? (int)(scaled + copysignf(0.5f, scaled)) : Q8_MINUS_INFINITY;
        codes[i] = (uint8_t)code;
        if (isnan(scaled) || scaled == INFINITY) scale = NAN; // a fault must stay visible
    }
    return scale;
}

void narrow(enum wire_type type, const void *original, size_t size, uint8_t *narrowed) {
    if (type == WIRE_EXACT) {
        memcpy(narrowed, original, size);
        return;
    }
    for (size_t at = 0; at < size; at += forms[type].block * sizeof(float)) {
        float values[MAX_BLOCK];
        size_t count = MIN(forms[type].block, (size - at) / sizeof(float));
        memcpy(values, (const uint8_t *)original + at, count * sizeof(float));
        uint8_t *codes = narrowed + sizeof(float);
        float scale = type == WIRE_F16 ? narrow_f16(values, count, codes) : narrow_q8(values, count, codes);
        memcpy(narrowed, &scale, sizeof scale);
        narrowed = codes + count * forms[type].value_bytes;
    }
}

void widen(enum wire_type type, const uint8_t *narrowed, size_t size, void *original) {
    if (type == WIRE_EXACT) {
        memcpy(original, narrowed, size);
        return;
    }
    for (size_t at = 0; at < size; at += forms[type].block * sizeof(float)) {
        float values[MAX_BLOCK];
        size_t count = MIN(forms[type].block, (size - at) / sizeof(float));
        float scale = 0;
        memcpy(&scale, narrowed, sizeof scale);
        const uint8_t *codes = narrowed + sizeof scale;
        if (type == WIRE_F16) {
            ggml_fp16_t halves[MAX_BLOCK];
            memcpy(halves, codes, count * sizeof *halves);
            ggml_fp16_to_fp32_row(halves, values, (int64_t)count);
        } else {
            for (size_t i = 0; i < count; i++) {
                values[i] = (int8_t)codes[i] == Q8_MINUS_INFINITY ? -INFINITY : (float)(int8_t)codes[i];
            }
        }
        for (size_t i = 0; i < count; i++) values[i] *= scale;
        memcpy((uint8_t *)original + at, values, count * sizeof(float));
        narrowed = codes + count * forms[type].value_bytes;
    }
}
