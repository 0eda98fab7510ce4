// Unpackers of the K-quants and the ternary types, whose blocks are 256 weights.
#pragma once

#include "cpu/kernels/tight_codes.h"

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
    .block = {84, 0, 20},
    .block_size = 256,
    .group_size = 16,
    .span = 16,
    .codes = q2_k_codes,
    .factor = q2_k_factor,
    .scales = q2_k_scales,
    .min_factor = q2_k_min_factor,
    .mins = q2_k_mins,
};

INLINE struct place k_top_bit(int quad) {
    return plane_place(32, 1, quad);
}

static const struct split_codes q3_k_split = {0, 256, 3, 32, k_top_bit};

INLINE vec_u q3_k_codes(const uint8_t *block, int quad) {
    return tight_codes(block, q3_k_split, quad);
}

INLINE void q3_k_recode(uint8_t *block) {
    tighten_codes(block, q3_k_split);
}

INLINE void q3_k_restore(uint8_t *block) {
    split_codes_again(block, q3_k_split);
}

INLINE vec_f q3_k_factor(const uint8_t *block) {
    return half_at(block, 108);
}

INLINE vec_u q3_k_scales(const uint8_t *block, int four) {
    return minus_32(planes(block, 96, 8, 4, four, 0) | planes(block, 104, 4, 2, four, 4));
}

static const struct unpacker q3_k = {
    .block = {110, 0, 27},
    .block_size = 256,
    .group_size = 16,
    .span = 16,
    .offset = 4,
    .codes = q3_k_codes,
    .factor = q3_k_factor,
    .scales = q3_k_scales,
    .recode = q3_k_recode,
    .restore = q3_k_restore,
};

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

static const struct unpacker q4_k = {
    .block = {144, 4, 35},
    .block_size = 256,
    .group_size = 32,
    .span = 32,
    .codes = q4_k_codes,
    .factor = first_half,
    .scales = q4_k_scales,
    .min_factor = second_half,
    .mins = q4_k_mins,
};

static const struct split_codes q5_k_split = {16, 256, 5, 32, k_top_bit};

INLINE vec_u q5_k_codes(const uint8_t *block, int quad) {
    return tight_codes(block, q5_k_split, quad);
}

INLINE void q5_k_recode(uint8_t *block) {
    tighten_codes(block, q5_k_split);
}

INLINE void q5_k_restore(uint8_t *block) {
    split_codes_again(block, q5_k_split);
}

static const struct unpacker q5_k = {
    .block = {176, 4, 43},
    .block_size = 256,
    .group_size = 32,
    .span = 16,
    .codes = q5_k_codes,
    .factor = first_half,
    .scales = q4_k_scales,
    .min_factor = second_half,
    .mins = q4_k_mins,
    .recode = q5_k_recode,
    .restore = q5_k_restore,
};

// Q6_K is recoded to be read front to back, in half the operations: the scales, then three words for each
// group. The low six bits of their bytes are three quads. The top two are chosen to make this the fourth.
INLINE vec_u q6_k_fourth(vec_u a, vec_u b, vec_u c) {
    return bits(a >> 2 ^ b >> 4 ^ c >> 6, 0, 6, 0);
}

INLINE vec_u q6_k_codes(const uint8_t *block, int quad) {
    int first = quad / 4 * 3;
    if (quad % 4 < 3) return bits(word_at(block, 16, first + quad % 4), 0, 6, 0);
    return q6_k_fourth(word_at(block, 16, first), word_at(block, 16, first + 1),
                       word_at(block, 16, first + 2));
}

INLINE void q6_k_recode(uint8_t *block) {
    vec_u words[52];
    for (int i = 0; i < 4; i++) words[i] = word_at(block, 192, i);
    UNROLL_LONG for (int group = 0; group < 16; group++) {
        vec_u codes[4];
        UNROLL for (int i = 0; i < 4; i++) {
            codes[i] =
                planes(block, 0, 64, 4, 4 * group + i, 0) | planes(block, 128, 32, 2, 4 * group + i, 4);
        }
        vec_u missing = codes[3] ^ q6_k_fourth(codes[0], codes[1], codes[2]);
        UNROLL for (int i = 0; i < 3; i++) words[4 + 3 * group + i] =
            codes[i] | bits(missing, 4 - 2 * i, 2, 6);
    }
    memcpy(block, words, sizeof words);
}

INLINE void q6_k_restore(uint8_t *block) {
    vec_u words[52] = {{0}};
    for (int i = 0; i < 4; i++) words[48 + i] = word_at(block, 0, i);
    for (int quad = 0; quad < 64; quad++) {
        vec_u codes = q6_k_codes(block, quad);
        struct place low = plane_place(64, 4, quad), high = plane_place(32, 2, quad);
        words[low.word] |= bits(codes, 0, 4, low.bit);
        words[32 + high.word] |= bits(codes, 4, 2, high.bit);
    }
    memcpy(block, words, sizeof words);
}

INLINE vec_f q6_k_factor(const uint8_t *block) {
    return half_at(block, 208);
}

INLINE vec_u q6_k_scales(const uint8_t *block, int four) {
    return word_at(block, 0, four);
}

static const struct unpacker q6_k = {
    .block = {210, 0, 52},
    .block_size = 256,
    .group_size = 16,
    .span = 16,
    .offset = 32,
    .codes = q6_k_codes,
    .factor = q6_k_factor,
    .scales = q6_k_scales,
    .recode = q6_k_recode,
    .restore = q6_k_restore,
};

// Five base-3 digits to a byte, as a fraction of 256: a multiplication brings the wanted one to the top.
INLINE vec_u tq1_0_codes(const uint8_t *block, int quad) {
    int word = quad < 40 ? quad % 8 : quad < 60 ? 8 + quad % 4 : 12;
    int digit = quad < 40 ? quad / 8 : quad < 60 ? quad / 4 - 10 : quad - 60;
    vec_bytes fraction = (vec_bytes)word_at(block, 0, word);
    UNROLL for (int i = 0; i < digit; i++) fraction += fraction + fraction;
    return (vec_u)(-(fraction >= 86) - (fraction >= 171));
}

INLINE vec_f tq1_0_factor(const uint8_t *block) {
    return half_at(block, 52);
}

static const struct unpacker tq1_0 = {
    .block = {54, 0, 13},
    .block_size = 256,
    .group_size = 32,
    .span = 32,
    .offset = 1,
    .is_costly = true,
    .codes = tq1_0_codes,
    .factor = tq1_0_factor,
};

INLINE vec_u tq2_0_codes(const uint8_t *block, int quad) {
    return planes(block, 0, 32, 2, quad, 0);
}

INLINE vec_f tq2_0_factor(const uint8_t *block) {
    return half_at(block, 64);
}

static const struct unpacker tq2_0 = {
    .block = {66, 0, 16},
    .block_size = 256,
    .group_size = 32,
    .span = 32,
    .offset = 1,
    .codes = tq2_0_codes,
    .factor = tq2_0_factor,
};
