// Unpackers of the types that index a code book (see grids.h). Each finds eight weights at a time, as nibbles
// of a level and a sign, and a table turns those into codes.
#pragma once

#include "cpu/grids.h"
#include "cpu/kernels/unpacker.h"

// Bits [first, first + width) of the array at `offset`, which must lie in one word.
INLINE vec_u field(const uint8_t *block, int offset, int first, int width) {
    return word_at(block, offset, first / 32) >> first % 32 & ((1u << width) - 1);
}

// Adds bit N of `signs` to the nibble of weight N. The addition carries each bit to the top of its nibble.
INLINE vec_u with_signs(vec_u levels, vec_u signs) {
    return levels | (((signs * 0x01010101u & 0x88442211u) + 0x00446677u) & 0x88888888u);
}

// The seven sign bits at `first` in a word, and an eighth that makes the negative weights even in number.
INLINE vec_u even_signs(vec_u word, int first) {
    vec_u twos = word ^ word >> 1, parities = twos ^ twos >> 2 ^ twos >> 4 ^ word >> 6;
    return (word >> first & 0x7f) | (parities >> first & 1) << 7;
}

INLINE vec_u grid_codes(const int8_t table[16], vec_u nibbles, int quad) {
    return vec_look_up(table, bits(nibbles, quad % 2 * 4, 4, 0));
}

INLINE vec_u odd_scales(vec_u bytes) {
    return bytes + bytes + 0x01010101u;
}

// The top nibbles of four words, `step` words apart.
INLINE vec_u top_nibbles(const uint8_t *block, int offset, int step) {
    vec_u bytes = {0};
    UNROLL for (int i = 0; i < 4; i++) bytes |= word_at(block, offset, i * step) >> 28 << 8 * i;
    return bytes;
}

INLINE vec_f eighth_of_first_half(const uint8_t *block) {
    return first_half(block) * 0.125f;
}

// 8, 25 and 43 with either sign, plus the offset.
static const int8_t iq2_levels[16] = {51, 68, 86, [8] = 35, 18, 0};

#define IQ2_SHAPE                                                                                            \
    .block_size = 256, .span = 8, .offset = 43, .is_costly = true, .factor = eighth_of_first_half

INLINE vec_u iq2_xxs_codes(const uint8_t *block, int quad) {
    int group = quad / 8, eight = quad / 2 % 4;
    vec_u levels = vec_gather(grids.iq2_xxs, field(block, 2, 64 * group + 8 * eight, 8));
    return grid_codes(iq2_levels, with_signs(levels, even_signs(word_at(block, 6, 2 * group), 7 * eight)),
                      quad);
}

INLINE vec_u iq2_xxs_scales(const uint8_t *block, int four) {
    return odd_scales(top_nibbles(block, 6 + 32 * four, 2));
}

static const struct unpacker iq2_xxs = {
    .block = {66, 2, 16}, IQ2_SHAPE, .group_size = 32, .codes = iq2_xxs_codes, .scales = iq2_xxs_scales};

INLINE vec_u iq2_xs_codes(const uint8_t *block, int quad) {
    vec_u levels = vec_gather(grids.iq2_xs, field(block, 2, quad / 2 * 16, 9));
    vec_u signs = even_signs(word_at(block, 2, quad / 4), quad / 2 % 2 * 16 + 9);
    return grid_codes(iq2_levels, with_signs(levels, signs), quad);
}

INLINE vec_u iq2_xs_scales(const uint8_t *block, int four) {
    return odd_scales(nibbles_in_order(block, 66, four));
}

static const struct unpacker iq2_xs = {
    .block = {74, 2, 18}, IQ2_SHAPE, .group_size = 16, .codes = iq2_xs_codes, .scales = iq2_xs_scales};

INLINE vec_u iq2_s_codes(const uint8_t *block, int quad) {
    int eight = quad / 2;
    vec_u levels =
        vec_gather(grids.iq2_s, field(block, 2, 8 * eight, 8) | field(block, 66, 2 * eight, 2) << 8);
    return grid_codes(iq2_levels, with_signs(levels, field(block, 34, 8 * eight, 8)), quad);
}

INLINE vec_u iq2_s_scales(const uint8_t *block, int four) {
    return odd_scales(nibbles_in_order(block, 74, four));
}

static const struct unpacker iq2_s = {
    .block = {82, 2, 20}, IQ2_SHAPE, .group_size = 16, .codes = iq2_s_codes, .scales = iq2_s_scales};

// 4, 12, .. 52 and 62 with either sign, plus the offset.
static const int8_t iq3_xxs_levels[16] = {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0};

INLINE vec_u iq3_xxs_codes(const uint8_t *block, int quad) {
    vec_u levels = vec_gather(grids.iq3_xxs, field(block, 2, 8 * quad, 8));
    vec_u signs = with_signs((vec_u){0}, even_signs(word_at(block, 66, quad / 8), 7 * (quad / 2 % 4)));
    return vec_look_up(iq3_xxs_levels, levels | bits(signs, quad % 2 * 4, 4, 0));
}

INLINE vec_f iq3_xxs_factor(const uint8_t *block) {
    return first_half(block) * 0.25f;
}

INLINE vec_u iq3_xxs_scales(const uint8_t *block, int four) {
    return odd_scales(top_nibbles(block, 66 + 16 * four, 1));
}

static const struct unpacker iq3_xxs = {
    .block = {98, 2, 24},
    .block_size = 256,
    .group_size = 32,
    .span = 8,
    .offset = 62,
    .is_costly = true,
    .codes = iq3_xxs_codes,
    .factor = iq3_xxs_factor,
    .scales = iq3_xxs_scales,
};

// The odd numbers up to 15 with either sign, plus the offset.
static const int8_t iq3_s_levels[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

INLINE vec_u iq3_s_codes(const uint8_t *block, int quad) {
    vec_u levels = vec_gather(grids.iq3_s, field(block, 2, 8 * quad, 8) | field(block, 66, quad, 1) << 8);
    vec_u signs = with_signs((vec_u){0}, field(block, 74, quad / 2 * 8, 8));
    return vec_look_up(iq3_s_levels, levels | bits(signs, quad % 2 * 4, 4, 0));
}

INLINE vec_u iq3_s_scales(const uint8_t *block, int four) {
    return odd_scales(nibbles_in_order(block, 106, four));
}

static const struct unpacker iq3_s = {
    .block = {110, 2, 27},
    .block_size = 256,
    .group_size = 32,
    .span = 32,
    .offset = 15,
    .is_costly = true,
    .codes = iq3_s_codes,
    .factor = first_half,
    .scales = iq3_s_scales,
};

// -8, 0 and 8, each one more or, under the sign, one less; plus the offset.
static const int8_t iq1_levels[16] = {2, 10, 18, [8] = 0, 8, 16};

#define IQ1_SHAPE .block_size = 256, .offset = 9, .is_costly = true

// `sign_bit` is the position in `word` of the sign that the eight weights share.
INLINE vec_u iq1_codes(vec_u index, vec_u word, int sign_bit, int quad) {
    vec_u signs = (vec_u)((vec_i)(word << (31 - sign_bit)) >> 31) & 0x88888888u;
    return grid_codes(iq1_levels, vec_gather(grids.iq1, index) | signs, quad);
}

INLINE vec_u iq1_s_codes(const uint8_t *block, int quad) {
    int group = quad / 8, eight = quad / 2;
    vec_u index = field(block, 2, 8 * eight, 8) | field(block, 34, 16 * group + eight % 4 * 3, 3) << 8;
    return iq1_codes(index, word_at(block, 34, group / 2), group % 2 * 16 + 15, quad);
}

INLINE vec_u iq1_s_scales(const uint8_t *block, int four) {
    vec_u bytes = {0};
    UNROLL for (int i = 0; i < 4; i++) bytes |= field(block, 34, 64 * four + 16 * i + 12, 3) << 8 * i;
    return odd_scales(bytes);
}

static const struct unpacker iq1_s = {
    .block = {50, 2, 12},
    IQ1_SHAPE,
    .group_size = 32,
    .span = 32,
    .codes = iq1_s_codes,
    .factor = eighth_of_first_half,
    .scales = iq1_s_scales,
};

INLINE vec_u iq1_m_codes(const uint8_t *block, int quad) {
    int eight = quad / 2;
    vec_u index = field(block, 0, 8 * eight, 8) | field(block, 32, 4 * eight, 3) << 8;
    return iq1_codes(index, word_at(block, 32, eight / 8), eight % 8 * 4 + 3, quad);
}

// The factor's nibbles top the four 16-bit sets of scales.
INLINE vec_f iq1_m_factor(const uint8_t *block) {
    vec_u joined = {0};
    UNROLL for (int i = 0; i < 4; i++) joined |= field(block, 48, 16 * i + 12, 4) << 4 * i;
    uint16_t halves[LANES];
    for (int lane = 0; lane < LANES; lane++) halves[lane] = (uint16_t)joined[lane];
    return vec_load_halves(halves) * 0.125f;
}

INLINE vec_u iq1_m_scales(const uint8_t *block, int four) {
    vec_u bytes = {0};
    UNROLL for (int i = 0; i < 4; i++) bytes |= field(block, 48, 16 * four + 3 * i, 3) << 8 * i;
    return odd_scales(bytes);
}

static const struct unpacker iq1_m = {
    .block = {56, 0, 14},
    IQ1_SHAPE,
    .group_size = 16,
    .span = 16,
    .codes = iq1_m_codes,
    .factor = iq1_m_factor,
    .scales = iq1_m_scales,
};
