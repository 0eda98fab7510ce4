// How to read each quantised type from one block of a panel (see formats.h), a row to a lane. Offsets are
// those of ggml's block. Every type is described as
//
//     weight = factor * scale[group] * (code - offset) - min_factor * min[group]
#pragma once

#include "cpu/kernels/vector.h"

struct unpacker {
    int block_size; // weights that share a factor; inputs are quantised in blocks of the same size
    int group_size; // weights that share a scale and a min
    int span;       // weights in one narrow dot product: span * max |code - offset| may not exceed 512
    int offset;
    bool is_signed; // the codes are signed bytes, too large for narrow dot products

    vec_u (*codes)(const uint8_t *block, int quad); // of weights 4 * quad onwards, one to a byte
    vec_f (*factor)(const uint8_t *block);
    vec_u (*scales)(const uint8_t *block, int four); // of groups 4 * four onwards, signed; NULL for 1
    vec_f (*min_factor)(const uint8_t *block);       // NULL for 0, as it must be if there is an offset
    vec_u (*mins)(const uint8_t *block, int four);   // like the scales, but unsigned
};

// Word `index` of the array that starts `offset` bytes into the block.
INLINE vec_u word_at(const uint8_t *block, int offset, int index) {
    return vec_load_words(block + (size_t)(offset + 4 * index) * LANES);
}

INLINE vec_f half_at(const uint8_t *block, int offset) {
    return vec_load_halves(block + (size_t)offset * LANES);
}

// In each byte, the `width` bits at `from`, moved to `to`.
INLINE vec_u bits(vec_u word, int from, int width, int to) {
    return (from >= to ? word >> (from - to) : word << (to - from)) & ((1u << width) - 1) * 0x01010101u << to;
}

// An array in which each run of `run` bytes holds the lowest `width` bits of as many weights, then the next
// `width` bits of as many more, and so on.
INLINE vec_u planes(const uint8_t *block, int offset, int run, int width, int quad, int to) {
    int quads = run / 4, plane = quad / quads, per_byte = 8 / width;
    vec_u word = word_at(block, offset, plane / per_byte * quads + quad % quads);
    return bits(word, plane % per_byte * width, width, to);
}

INLINE vec_u fifth_bits(const uint8_t *block, int offset, int quad) {
    return bits(word_at(block, offset, 0), quad % 2 * 4 + quad / 2, 1, 4);
}

INLINE vec_u minus_32(vec_u bytes) {
    return (vec_u)((vec_bytes)bytes - 32);
}

INLINE vec_f first_half(const uint8_t *block) {
    return half_at(block, 0);
}

INLINE vec_f second_half(const uint8_t *block) {
    return half_at(block, 2);
}

INLINE vec_f minus_second_half(const uint8_t *block) {
    return -half_at(block, 2);
}

INLINE vec_u q4_0_codes(const uint8_t *block, int quad) {
    return planes(block, 2, 16, 4, quad, 0);
}

static const struct unpacker q4_0 = {32, 32, 32, .offset = 8, .codes = q4_0_codes, .factor = first_half};

INLINE vec_u q4_1_codes(const uint8_t *block, int quad) {
    return planes(block, 4, 16, 4, quad, 0);
}

static const struct unpacker q4_1 = {
    32, 32, 32, .codes = q4_1_codes, .factor = first_half, .min_factor = minus_second_half};

INLINE vec_u q5_0_codes(const uint8_t *block, int quad) {
    return planes(block, 6, 16, 4, quad, 0) | fifth_bits(block, 2, quad);
}

static const struct unpacker q5_0 = {32, 32, 32, .offset = 16, .codes = q5_0_codes, .factor = first_half};

INLINE vec_u q5_1_codes(const uint8_t *block, int quad) {
    return planes(block, 8, 16, 4, quad, 0) | fifth_bits(block, 4, quad);
}

static const struct unpacker q5_1 = {
    32, 32, 16, .codes = q5_1_codes, .factor = first_half, .min_factor = minus_second_half};

INLINE vec_u q8_0_codes(const uint8_t *block, int quad) {
    return word_at(block, 2, quad);
}

static const struct unpacker q8_0 = {
    32, 32, 32, .is_signed = true, .codes = q8_0_codes, .factor = first_half};

INLINE vec_u q2_k_codes(const uint8_t *block, int quad) {
    return planes(block, 16, 32, 2, quad, 0);
}

INLINE vec_f q2_k_factor(const uint8_t *block) {
    return half_at(block, 80);
}

INLINE vec_u q2_k_scales(const uint8_t *block, int four) {
    return bits(word_at(block, 0, four), 0, 4, 0);
}

INLINE vec_f q2_k_min_factor(const uint8_t *block) {
    return half_at(block, 82);
}

INLINE vec_u q2_k_mins(const uint8_t *block, int four) {
    return bits(word_at(block, 0, four), 4, 4, 0);
}

static const struct unpacker q2_k = {
    256, 16, 16, .codes = q2_k_codes, q2_k_factor, q2_k_scales, q2_k_min_factor, q2_k_mins};

INLINE vec_u q3_k_codes(const uint8_t *block, int quad) {
    return planes(block, 32, 32, 2, quad, 0) | planes(block, 0, 32, 1, quad, 2);
}

INLINE vec_f q3_k_factor(const uint8_t *block) {
    return half_at(block, 108);
}

INLINE vec_u q3_k_scales(const uint8_t *block, int four) {
    return minus_32(planes(block, 96, 8, 4, four, 0) | planes(block, 104, 4, 2, four, 4));
}

static const struct unpacker q3_k = {256, 16, 16, .offset = 4, .codes = q3_k_codes, q3_k_factor, q3_k_scales};

INLINE vec_u q4_k_codes(const uint8_t *block, int quad) {
    return planes(block, 16, 32, 4, quad, 0);
}

// Word `which` holds the first four 6-bit values and the top bits of the last four, whose low bits are a
// nibble of the third word.
INLINE vec_u six_bit_values(const uint8_t *block, int which, int four) {
    vec_u word = word_at(block, 4, which);
    return four == 0 ? bits(word, 0, 6, 0)
                     : bits(word_at(block, 4, 2), 4 * which, 4, 0) | bits(word, 6, 2, 4);
}

INLINE vec_u q4_k_scales(const uint8_t *block, int four) {
    return six_bit_values(block, 0, four);
}

INLINE vec_u q4_k_mins(const uint8_t *block, int four) {
    return six_bit_values(block, 1, four);
}

static const struct unpacker q4_k = {256,        32,          32,          .codes = q4_k_codes,
                                     first_half, q4_k_scales, second_half, q4_k_mins};

INLINE vec_u q5_k_codes(const uint8_t *block, int quad) {
    return planes(block, 48, 32, 4, quad, 0) | planes(block, 16, 32, 1, quad, 4);
}

static const struct unpacker q5_k = {256,        32,          16,          .codes = q5_k_codes,
                                     first_half, q4_k_scales, second_half, q4_k_mins};

INLINE vec_u q6_k_codes(const uint8_t *block, int quad) {
    return planes(block, 0, 64, 4, quad, 0) | planes(block, 128, 32, 2, quad, 4);
}

INLINE vec_f q6_k_factor(const uint8_t *block) {
    return half_at(block, 208);
}

INLINE vec_u q6_k_scales(const uint8_t *block, int four) {
    return word_at(block, 192, four);
}

static const struct unpacker q6_k = {256,         16,         16, .offset = 32, .codes = q6_k_codes,
                                     q6_k_factor, q6_k_scales};

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

INLINE vec_u iq4_nl_codes(const uint8_t *block, int quad) {
    return vec_look_up(iq4_levels, planes(block, 2, 16, 4, quad, 0));
}

static const struct unpacker iq4_nl = {
    32, 32, 32, .is_signed = true, .codes = iq4_nl_codes, .factor = first_half};

INLINE vec_u iq4_xs_codes(const uint8_t *block, int quad) {
    return vec_look_up(iq4_levels, planes(block, 8, 16, 4, quad, 0));
}

// The scales' low nibbles and their top two bits are each packed in order.
INLINE vec_u iq4_xs_scales(const uint8_t *block, int four) {
    vec_u low = vec_byte_pair(word_at(block, 4, 0), four);
    vec_u high = vec_load_shorts(block + (size_t)2 * LANES) >> 8 * four & 0xff;
    high |= high << 12;
    return minus_32(bits(low | low << 4, 0, 4, 0) | bits(high | high << 6, 0, 2, 4));
}

static const struct unpacker iq4_xs = {256,        32,           32, .is_signed = true, .codes = iq4_xs_codes,
                                       first_half, iq4_xs_scales};

// Twice the value of each E2M1 float, plus the offset.
static const int8_t mxfp4_levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE vec_u mxfp4_codes(const uint8_t *block, int quad) {
    return vec_look_up(mxfp4_levels, planes(block, 1, 16, 4, quad, 0));
}

// 2^(exponent - 128), which is subnormal for the two lowest exponents.
INLINE vec_f mxfp4_factor(const uint8_t *block) {
    vec_i exponent = vec_load_bytes(block) & 0xff;
    return vec_select(exponent < 2, (vec_f)((exponent + 1) << 21), (vec_f)((vec_u)(exponent - 1) << 23));
}

static const struct unpacker mxfp4 = {32, 32, 32, .offset = 12, .codes = mxfp4_codes, .factor = mxfp4_factor};
