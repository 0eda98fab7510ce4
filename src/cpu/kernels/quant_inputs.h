// The inputs of integer products. Each block of an input is its 8-bit codes, then the 32-bit words that the
// weight type needs (a start for each span, or the sums of each two groups), then the float scales.
#pragma once

#include "cpu/kernels/unpacker.h"

INLINE int group_count(const struct unpacker *type) {
    return type->block_size / type->group_size;
}

INLINE int min_pair_count(const struct unpacker *type) {
    return type->min_factor ? (group_count(type) + 1) / 2 : 0;
}

// How many input values share a scale.
INLINE int input_run(const struct unpacker *type) {
    return type->span_factor ? 32 : type->block_size;
}

INLINE size_t input_word_at(const struct unpacker *type, int index) {
    return type->block_size + (size_t)4 * index;
}

// The scale of the value at `index` in the block.
INLINE size_t input_scale_at(const struct unpacker *type, int index) {
    int words = code_offset(type) ? span_count(type) : min_pair_count(type);
    return input_word_at(type, words + index / input_run(type));
}

INLINE size_t input_block_bytes(const struct unpacker *type) {
    return input_scale_at(type, type->block_size);
}

INLINE void quantize_block(const struct unpacker *type, const float *values, uint8_t *block) {
    for (int at = 0; at < type->block_size; at += input_run(type)) {
        float scale = round_to_codes(values + at, input_run(type), block + at);
        memcpy(block + input_scale_at(type, at), &scale, sizeof scale);
    }
    for (int span = 0; code_offset(type) && span < span_count(type); span++) {
        uint32_t start =
            dot_start(block + (size_t)span * span_size(type), span_size(type), code_offset(type));
        memcpy(block + input_word_at(type, span), &start, sizeof start);
    }
    for (int group = 0; group < 2 * min_pair_count(type); group++) {
        int16_t sum = 0;
        for (int i = 0; group < group_count(type) && i < type->group_size; i++) {
            sum = (int16_t)(sum + (int8_t)block[group * type->group_size + i]);
        }
        memcpy(block + input_word_at(type, 0) + group * sizeof sum, &sum, sizeof sum);
    }
}

INLINE void quantize(const struct unpacker *type, const float *values, uint8_t *input, int64_t depth) {
    for (int64_t at = 0; at < depth; at += type->block_size, input += input_block_bytes(type)) {
        quantize_block(type, values + at, input);
    }
}
