// Unpackers of the types with short blocks, and of the 4-bit types with a table of levels.
#pragma once

#include "cpu/kernels/tight_codes.h"

// After spread_single_bits().
INLINE struct place single_bit(int quad) {
    return (struct place){quad / 8, quad % 2 * 4 + quad % 8 / 2};
}

INLINE vec_f minus_second_half(const uint8_t *block) {
    return -half_at(block, 2);
}

INLINE vec_u q1_0_codes(const uint8_t *block, int quad) {
    struct place place = single_bit(quad);
    return bits(word_at(block, 2, place.word), place.bit, 1, 1);
}

INLINE vec_f q1_0_factor(const uint8_t *block, int span) {
    (void)span;
    return first_half(block);
}

INLINE void q1_0_recode(uint8_t *block) {
    for (int word = 0; word < 4; word++) spread_single_bits(block, 2 + 4 * word);
}

static const struct unpacker q1_0 = {
    .block = {18, 2, 4},
    .block_size = 128,
    .group_size = 32,
    .span = 32,
    .offset = 1,
    .codes = q1_0_codes,
    .span_factor = q1_0_factor,
    .recode = q1_0_recode,
    .restore = q1_0_recode,
};

INLINE vec_u q4_0_codes(const uint8_t *block, int quad) {
    return planes(block, 2, 16, 4, quad, 0);
}

static const struct unpacker q4_0 = {
    .block = {18, 2, 4},
    .block_size = 32,
    .group_size = 32,
    .span = 32,
    .offset = 8,
    .codes = q4_0_codes,
    .factor = first_half,
};

INLINE vec_u q4_1_codes(const uint8_t *block, int quad) {
    return planes(block, 4, 16, 4, quad, 0);
}

static const struct unpacker q4_1 = {
    .block = {20, 4, 4},
    .block_size = 32,
    .group_size = 32,
    .span = 32,
    .codes = q4_1_codes,
    .factor = first_half,
    .min_factor = minus_second_half,
};

static const struct split_codes q5_0_split = {2, 32, 5, 16, single_bit};

INLINE vec_u q5_0_codes(const uint8_t *block, int quad) {
    return tight_codes(block, q5_0_split, quad);
}

INLINE void q5_0_recode(uint8_t *block) {
    spread_single_bits(block, 2);
    tighten_codes(block, q5_0_split);
}

INLINE void q5_0_restore(uint8_t *block) {
    split_codes_again(block, q5_0_split);
    spread_single_bits(block, 2);
}

static const struct unpacker q5_0 = {
    .block = {22, 2, 5},
    .block_size = 32,
    .group_size = 32,
    .span = 32,
    .offset = 16,
    .codes = q5_0_codes,
    .factor = first_half,
    .recode = q5_0_recode,
    .restore = q5_0_restore,
};

static const struct split_codes q5_1_split = {4, 32, 5, 16, single_bit};

INLINE vec_u q5_1_codes(const uint8_t *block, int quad) {
    return tight_codes(block, q5_1_split, quad);
}

INLINE void q5_1_recode(uint8_t *block) {
    spread_single_bits(block, 4);
    tighten_codes(block, q5_1_split);
}

INLINE void q5_1_restore(uint8_t *block) {
    split_codes_again(block, q5_1_split);
    spread_single_bits(block, 4);
}

static const struct unpacker q5_1 = {
    .block = {24, 4, 5},
    .block_size = 32,
    .group_size = 32,
    .span = 16,
    .codes = q5_1_codes,
    .factor = first_half,
    .min_factor = minus_second_half,
    .recode = q5_1_recode,
    .restore = q5_1_restore,
};

INLINE vec_u q8_0_codes(const uint8_t *block, int quad) {
    return word_at(block, 2, quad);
}

static const struct unpacker q8_0 = {
    .block = {34, 2, 8},
    .block_size = 32,
    .group_size = 32,
    .span = 32,
    .is_signed = true,
    .codes = q8_0_codes,
    .factor = first_half,
};

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

INLINE vec_u iq4_nl_codes(const uint8_t *block, int quad) {
    return vec_look_up(iq4_levels, planes(block, 2, 16, 4, quad, 0));
}

static const struct unpacker iq4_nl = {
    .block = {18, 2, 4},
    .block_size = 32,
    .group_size = 32,
    .span = 32,
    .is_signed = true,
    .codes = iq4_nl_codes,
    .factor = first_half,
};

INLINE vec_u iq4_xs_codes(const uint8_t *block, int quad) {
    return vec_look_up(iq4_levels, planes(block, 8, 16, 4, quad, 0));
}

// The scales' low nibbles and their top two bits are each packed in order.
INLINE vec_u iq4_xs_scales(const uint8_t *block, int four) {
    vec_u high = vec_load_shorts(block + (size_t)2 * LANES) >> 8 * four & 0xff;
    high |= high << 12;
    return minus_32(nibbles_in_order(block, 4, four) | bits(high | high << 6, 0, 2, 4));
}

static const struct unpacker iq4_xs = {
    .block = {136, 4, 33},
    .block_size = 256,
    .group_size = 32,
    .span = 32,
    .is_signed = true,
    .codes = iq4_xs_codes,
    .factor = first_half,
    .scales = iq4_xs_scales,
};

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

static const struct unpacker mxfp4 = {
    .block = {17, 1, 4},
    .block_size = 32,
    .group_size = 32,
    .span = 32,
    .offset = 12,
    .codes = mxfp4_codes,
    .factor = mxfp4_factor,
};

INLINE vec_u nvfp4_codes(const uint8_t *block, int quad) {
    return vec_look_up(mxfp4_levels, planes(block, 4, 8, 4, quad, 0));
}

// Half of an unsigned E4M3 float. ggml reads 0x7f, its NaN, as zero.
INLINE vec_f nvfp4_factor(const uint8_t *block, int span) {
    vec_i byte = (vec_i)(word_at(block, 0, 0) >> 8 * span & 0xff), magnitude = byte & 0x7f;
    vec_f normal = (vec_f)((magnitude + (119 << 3)) << 20 & (byte != 0x7f));
    return vec_select(magnitude < 8, vec_to_float(magnitude) * 0x1p-10f, normal);
}

static const struct unpacker nvfp4 = {
    .block = {36, 0, 9},
    .block_size = 64,
    .group_size = 16,
    .span = 16,
    .offset = 12,
    .codes = nvfp4_codes,
    .span_factor = nvfp4_factor,
};
