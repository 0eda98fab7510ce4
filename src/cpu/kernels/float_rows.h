// Reading and writing rows in the standard layout as floats: the float types, and the quantised ones that
// attention caches use.
#pragma once

#include "cpu/kernels/vector.h"

// X(ggml type, name, conversion from floats)
#define FOR_EACH_FLOAT_TYPE(X)                                                                               \
    X(F32, f32, f32_from_float)                                                                              \
    X(F16, f16, f16_from_float)                                                                              \
    X(BF16, bf16, NULL)                                                                                      \
    X(Q8_0, q8_0, q8_0_from_float)                                                                           \
    X(Q4_0, q4_0, NULL)

// Where the value at `index`, or the block that holds it, lies in its row.
INLINE size_t row_offset(enum ggml_type type, size_t index) {
    switch (type) {
    case GGML_TYPE_F32:
        return index * 4;
    case GGML_TYPE_Q8_0:
        return index / 32 * 34;
    case GGML_TYPE_Q4_0:
        return index / 32 * 18;
    default:
        return index * 2;
    }
}

INLINE vec_f splat_half(const uint8_t *from) {
    uint16_t half, halves[LANES];
    memcpy(&half, from, sizeof half);
    UNROLL for (int lane = 0; lane < LANES; lane++) halves[lane] = half;
    return vec_load_halves(halves);
}

// The values from `index`, a multiple of LANES. Only rows of floats can end in fewer than LANES.
INLINE vec_f row_load(enum ggml_type type, const uint8_t *row, size_t index, int64_t some) {
    const uint8_t *from = row + row_offset(type, index);
    switch (type) {
    case GGML_TYPE_F32:
        return vec_load_some((const void *)from, some);
    case GGML_TYPE_F16:
        return vec_load_some_halves(from, some);
    case GGML_TYPE_Q8_0:
        return vec_to_float(vec_load_bytes(from + 2 + index % 32)) * splat_half(from);
    case GGML_TYPE_Q4_0:
        return vec_to_float((vec_load_bytes(from + 2 + index % 16) >> (index % 32 / 16 * 4) & 15) - 8) *
               splat_half(from);
    default: {
        if (some >= LANES) return (vec_f)(vec_load_shorts(from) << 16);
        uint16_t shorts[LANES] = {0};
        memcpy(shorts, from, some * sizeof *shorts);
        return (vec_f)(vec_load_shorts(shorts) << 16);
    }
    }
}

INLINE void row_to_float(enum ggml_type type, const uint8_t *row, float *values, int64_t count) {
    int64_t done = 0;
    for (; done + 32 <= count; done += 32, row += row_offset(type, 32)) {
        vec_f block[32 / LANES];
        UNROLL for (size_t i = 0; i < 32 / LANES; i++) block[i] = row_load(type, row, i * LANES, LANES);
        UNROLL for (size_t i = 0; i < 32 / LANES; i++) vec_store(values + done + i * LANES, block[i]);
    }
    FOR_EACH_VECTOR(count - done, vec_store_some(values + done + at, row_load(type, row, at, some), some));
}

static inline void f32_from_float(const float *values, void *row, int64_t count) {
    memmove(row, values, count * sizeof *values);
}

INLINE void store_some_halves(uint16_t *to, vec_f values, int64_t some) {
    uint16_t halves[LANES];
    vec_store_halves(halves, values);
    memcpy(to, halves, some * sizeof *halves);
}

static inline void f16_from_float(const float *values, void *row, int64_t count) {
    FOR_EACH_VECTOR(count, store_some_halves((uint16_t *)row + at, vec_load_some(values + at, some), some));
}

static inline void q8_0_from_float(const float *values, void *row, int64_t count) {
    for (int64_t at = 0; at < count; at += 32) {
        uint8_t *block = (uint8_t *)row + row_offset(GGML_TYPE_Q8_0, at);
        store_some_halves((void *)block, vec_splat(round_to_codes(values + at, 32, block + 2)), 1);
    }
}
