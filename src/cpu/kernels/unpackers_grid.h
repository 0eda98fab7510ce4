// Unpackers of the types that index a code book (see grids.h).
#pragma once

#include "cpu/grids.h"
#include "cpu/kernels/unpacker.h"

// Bits [first, first + width) of the array at `offset`, which must lie in one word.
INLINE vec_u field(const uint8_t *block, int offset, int first, int width) {
    return word_at(block, offset, first / 32) >> first % 32 & ((1u << width) - 1);
}

// The same, moved to follow an index's low byte.
INLINE vec_u high_bits(const uint8_t *block, int offset, int first, int width) {
    vec_u word = word_at(block, offset, first / 32);
    return (first % 32 >= 8 ? word >> (first % 32 - 8) : word << (8 - first % 32)) & ((1u << width) - 1) << 8;
}

// Where the negative weights are even in number, the last sign of each eight is not stored, and the top
// nibble holds something else.
INLINE vec_u even_signs(vec_u word) {
    vec_u parities = word ^ word << 16;
    parities ^= parities << 8;
    return word ^ ((parities ^ parities << 4) & 0xf0000000u);
}

// From four times seven signs and a nibble, to the word that even_signs() takes; and back.
INLINE void spread_even_signs(uint8_t *block, int offset) {
    vec_u word = word_at(block, offset, 0), bytes = {0};
    UNROLL for (int i = 0; i < 4; i++) bytes |= ((word >> 7 * i & 0x7f) | (word >> (28 + i) & 1) << 7)
                                                << 8 * i;
    set_word_at(block, offset, 0, bytes);
    spread_single_bits(block, offset);
}

INLINE void pack_even_signs(uint8_t *block, int offset) {
    spread_single_bits(block, offset);
    vec_u bytes = word_at(block, offset, 0), word = {0};
    UNROLL for (int i = 0; i < 4; i++) word |= (bytes >> 8 * i & 0x7f) << 7 * i | (bytes >> (8 * i + 7) & 1)
                                                                                      << (28 + i);
    set_word_at(block, offset, 0, word);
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

INLINE vec_u iq2_xxs_index(const uint8_t *block, int eight) {
    return field(block, 2, eight / 4 * 64 + eight % 4 * 8, 8);
}

INLINE vec_u iq2_xxs_signs(const uint8_t *block, int run) {
    return even_signs(word_at(block, 6, 2 * run));
}

INLINE void iq2_xxs_recode(uint8_t *block) {
    for (int group = 0; group < 8; group++) spread_even_signs(block, 6 + 8 * group);
}

INLINE void iq2_xxs_restore(uint8_t *block) {
    for (int group = 0; group < 8; group++) pack_even_signs(block, 6 + 8 * group);
}

INLINE vec_u iq2_xxs_scales(const uint8_t *block, int four) {
    return odd_scales(top_nibbles(block, 6 + 32 * four, 2));
}

static const struct unpacker iq2_xxs = {
    .block = {66, 2, 16},
    IQ2_SHAPE,
    .group_size = 32,
    .grid = {grids.iq2_xxs, 8, iq2_xxs_index, iq2_xxs_signs, iq2_levels},
    .scales = iq2_xxs_scales,
    .recode = iq2_xxs_recode,
    .restore = iq2_xxs_restore,
};

// IQ2_XS is recoded like IQ2_XXS: for 32 weights, a word of indices and a word of signs. The last index ends
// in the signs' spare nibble.
INLINE vec_u iq2_xs_index(const uint8_t *block, int eight) {
    int first = eight / 4 * 64;
    if (eight % 4 < 3) return field(block, 2, first + eight % 4 * 9, 9);
    return field(block, 2, first + 27, 5) | field(block, 2, first + 60, 4) << 5;
}

INLINE void iq2_xs_recode(uint8_t *block) {
    for (int offset = 2; offset < 66; offset += 8) {
        vec_u indices = {0}, signs = field(block, offset, 53, 4) << 28;
        UNROLL for (int i = 0; i < 4; i++) {
            indices |= field(block, offset, 16 * i, 9) << 9 * i;
            signs |= field(block, offset, 16 * i + 9, 7) << 7 * i;
        }
        set_word_at(block, offset, 0, indices);
        set_word_at(block, offset, 1, signs);
    }
    iq2_xxs_recode(block);
}

INLINE void iq2_xs_restore(uint8_t *block) {
    iq2_xxs_restore(block);
    for (int group = 0; group < 8; group++) {
        vec_u entries[4];
        UNROLL for (int i = 0; i < 4; i++) {
            entries[i] = iq2_xs_index(block, 4 * group + i) | field(block, 6 + 8 * group, 7 * i, 7) << 9;
        }
        set_word_at(block, 2, 2 * group, entries[0] | entries[1] << 16);
        set_word_at(block, 6, 2 * group, entries[2] | entries[3] << 16);
    }
}

INLINE vec_u iq2_xs_scales(const uint8_t *block, int four) {
    return odd_scales(nibbles_in_order(block, 66, four));
}

static const struct unpacker iq2_xs = {
    .block = {74, 2, 18},
    IQ2_SHAPE,
    .group_size = 16,
    .grid = {grids.iq2_xs, 8, iq2_xs_index, iq2_xxs_signs, iq2_levels},
    .scales = iq2_xs_scales,
    .recode = iq2_xs_recode,
    .restore = iq2_xs_restore,
};

INLINE vec_u iq2_s_index(const uint8_t *block, int eight) {
    return field(block, 2, 8 * eight, 8) | high_bits(block, 66, 2 * eight, 2);
}

INLINE vec_u iq2_s_signs(const uint8_t *block, int run) {
    return word_at(block, 34, run);
}

INLINE void iq2_s_recode(uint8_t *block) {
    for (int group = 0; group < 8; group++) spread_single_bits(block, 34 + 4 * group);
}

INLINE vec_u iq2_s_scales(const uint8_t *block, int four) {
    return odd_scales(nibbles_in_order(block, 74, four));
}

static const struct unpacker iq2_s = {
    .block = {82, 2, 20},
    IQ2_SHAPE,
    .group_size = 16,
    .grid = {grids.iq2_s, 8, iq2_s_index, iq2_s_signs, iq2_levels},
    .scales = iq2_s_scales,
    .recode = iq2_s_recode,
    .restore = iq2_s_recode,
};

// 4, 12, .. 52 and 62 with either sign, plus the offset.
static const int8_t iq3_xxs_levels[16] = {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0};

INLINE vec_u iq3_xxs_index(const uint8_t *block, int quad) {
    return field(block, 2, 8 * quad, 8);
}

INLINE vec_u iq3_xxs_signs(const uint8_t *block, int run) {
    return even_signs(word_at(block, 66, run));
}

INLINE void iq3_xxs_recode(uint8_t *block) {
    for (int group = 0; group < 8; group++) spread_even_signs(block, 66 + 4 * group);
}

INLINE void iq3_xxs_restore(uint8_t *block) {
    for (int group = 0; group < 8; group++) pack_even_signs(block, 66 + 4 * group);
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
    .factor = iq3_xxs_factor,
    .scales = iq3_xxs_scales,
    .grid = {grids.iq3_xxs, 4, iq3_xxs_index, iq3_xxs_signs, iq3_xxs_levels},
    .recode = iq3_xxs_recode,
    .restore = iq3_xxs_restore,
};

// The odd numbers up to 15 with either sign, plus the offset.
static const int8_t iq3_s_levels[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

INLINE vec_u iq3_s_index(const uint8_t *block, int quad) {
    return field(block, 2, 8 * quad, 8) | high_bits(block, 66, quad, 1);
}

INLINE vec_u iq3_s_signs(const uint8_t *block, int run) {
    return word_at(block, 74, run);
}

INLINE void iq3_s_recode(uint8_t *block) {
    for (int group = 0; group < 8; group++) spread_single_bits(block, 74 + 4 * group);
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
    .factor = first_half,
    .scales = iq3_s_scales,
    .grid = {grids.iq3_s, 4, iq3_s_index, iq3_s_signs, iq3_s_levels},
    .recode = iq3_s_recode,
    .restore = iq3_s_recode,
};

// -8, 0 and 8, each one more or, under the sign, one less; plus the offset.
static const int8_t iq1_levels[16] = {2, 10, 18, [8] = 0, 8, 16};

#define IQ1_SHAPE .block_size = 256, .offset = 9, .is_costly = true

INLINE vec_u iq1_s_index(const uint8_t *block, int eight) {
    return field(block, 2, 8 * eight, 8) | high_bits(block, 34, eight / 4 * 16 + eight % 4 * 3, 3);
}

// A run shares one sign.
INLINE vec_u iq1_s_signs(const uint8_t *block, int run) {
    return (vec_u)((vec_i)(word_at(block, 34, run / 2) << (16 - run % 2 * 16)) >> 31);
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
    .grid = {grids.iq1, 8, iq1_s_index, iq1_s_signs, iq1_levels},
    .factor = eighth_of_first_half,
    .scales = iq1_s_scales,
};

INLINE vec_u iq1_m_index(const uint8_t *block, int eight) {
    return field(block, 0, 8 * eight, 8) | high_bits(block, 32, 4 * eight, 3);
}

// Eight weights share a sign, which tops a nibble. A multiplication brings four of them together, and another
// repeats them.
INLINE vec_u iq1_m_signs(const uint8_t *block, int run) {
    vec_u apart = word_at(block, 32, run / 2) >> run % 2 * 16 & 0x8888;
    return (apart * 0x02490000u >> 28) * 0x11111111u;
}

// The factor's nibbles top the four 16-bit sets of scales.
INLINE vec_f iq1_m_factor(const uint8_t *block) {
    vec_u joined = {0};
    UNROLL for (int i = 0; i < 4; i++) joined |= field(block, 48, 16 * i + 12, 4) << 4 * i;
    vec_shorts halves = __builtin_convertvector(joined, vec_shorts);
    return vec_load_halves(&halves) * 0.125f;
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
    .grid = {grids.iq1, 8, iq1_m_index, iq1_m_signs, iq1_levels},
    .factor = iq1_m_factor,
    .scales = iq1_m_scales,
};
