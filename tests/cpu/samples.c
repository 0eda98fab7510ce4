#include "samples.h"

#include "base/alloc.h"
#include "cpu/kernels.h"

#include <math.h>
#include <string.h>

#define STOCK_BLOCKS 127
#define CANDIDATE_BLOCKS 1024

bool type_holds_numbers(enum ggml_type type) {
    return type == GGML_TYPE_F32 || ggml_get_type_traits(type)->to_float;
}

void read_values(enum ggml_type type, const void *data, float *values, int64_t count) {
    if (type == GGML_TYPE_F32) {
        memcpy(values, data, count * sizeof *values);
    } else {
        ggml_get_type_traits(type)->to_float(data, values, count);
    }
}

static bool is_unit_sized(const float *values, int64_t count) {
    float peak = 0;
    for (int i = 0; i < count; i++) {
        if (!(fabsf(values[i]) < 2.0f)) return false;
        peak = fmaxf(peak, fabsf(values[i]));
    }
    return peak > 0.25f;
}

// Most random blocks have absurd scales, so the good ones are found once and reused.
static const uint8_t *block_stock(enum ggml_type type) {
    static uint8_t *stocks[GGML_TYPE_COUNT];
    if (stocks[type]) return stocks[type];
    size_t size = ggml_type_size(type);
    int64_t count = ggml_blck_size(type);
    uint64_t seed = type;
    stocks[type] = alloc_zeroed(STOCK_BLOCKS, size);
    uint8_t *candidates = alloc_zeroed(CANDIDATE_BLOCKS, size);
    float *values = alloc_zeroed(CANDIDATE_BLOCKS * count, sizeof *values);
    for (int found = 0; found < STOCK_BLOCKS;) {
        for (size_t i = 0; i < CANDIDATE_BLOCKS * size; i++) candidates[i] = (uint8_t)random_next(&seed);
        read_values(type, candidates, values, CANDIDATE_BLOCKS * count);
        for (int i = 0; i < CANDIDATE_BLOCKS && found < STOCK_BLOCKS; i++) {
            if (!is_unit_sized(values + i * count, count)) continue;
            memcpy(stocks[type] + found++ * size, candidates + i * size, size);
        }
    }
    free(candidates);
    free(values);
    return stocks[type];
}

void fill_values(uint64_t *seed, enum ggml_type type, void *data, int64_t count) {
    if (ggml_is_quantized(type)) {
        const uint8_t *stock = block_stock(type);
        size_t size = ggml_type_size(type);
        for (int64_t i = 0; i < count / ggml_blck_size(type); i++) {
            memcpy((uint8_t *)data + i * size, stock + random_next(seed) % STOCK_BLOCKS * size, size);
        }
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        float value = random_float(seed);
        if (type == GGML_TYPE_F32) ((float *)data)[i] = value;
        if (type == GGML_TYPE_F16) ((ggml_fp16_t *)data)[i] = ggml_fp32_to_fp16(value);
        if (type == GGML_TYPE_BF16) ((ggml_bf16_t *)data)[i] = ggml_fp32_to_bf16(value);
    }
}

void *new_values(uint64_t *seed, enum ggml_type type, int64_t count) {
    void *data = alloc_zeroed(1, ggml_row_size(type, count));
    fill_values(seed, type, data, count);
    return data;
}

double relative_error(const float *actual, const float *expected, int64_t count) {
    double worst = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        if (isfinite(actual[i]) && isfinite(expected[i])) {
            worst = fmax(worst, fabs((double)actual[i] - expected[i]));
            squares += (double)expected[i] * expected[i];
        } else if (actual[i] != expected[i] && !(isnan(actual[i]) && isnan(expected[i]))) {
            return INFINITY;
        }
    }
    // A few small results, such as one sum that cancels, say nothing about the scale of the terms.
    return worst / sqrt((squares + 1.0) / (double)(count + 1));
}

int first_set_to_check(int argc, char **argv) {
    if (argc == 1) return 0;
    CHECK_THAT(argc == 3 && strcmp(argv[1], "--emulated") == 0,
               "usage: %s [--emulated SET]; kernels_test also takes --time", argv[0]);
    int best = 0;
    while (kernels_available(best + 1)) best++;
    CHECK_THAT(strcmp(kernels_available(best)->name, argv[2]) == 0, "the best set here is %s",
               kernels_available(best)->name);
    return best;
}
