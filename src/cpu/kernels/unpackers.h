// How to read each quantised type from one block of a panel (see panels.h), a row to a lane. Offsets are
// those of ggml's block. Every type is described as
//
//     weight = factor * scale[group] * (code - offset) - min_factor * min[group]
#pragma once

#include "cpu/kernels/vector.h"

// X(ggml type, unpacker)
#define FOR_EACH_UNPACKER(X)                                                                                 \
    X(Q4_0, q4_0)                                                                                            \
    X(Q4_1, q4_1) X(Q5_0, q5_0) X(Q5_1, q5_1) X(Q8_0, q8_0) X(Q2_K, q2_k) X(Q3_K, q3_k) X(Q4_K, q4_k)        \
        X(Q5_K, q5_k) X(Q6_K, q6_k) X(IQ4_NL, iq4_nl) X(IQ4_XS, iq4_xs) X(MXFP4, mxfp4)

struct unpacker {
    struct {
        int bytes;
        int words_at;
        int word_count; // at least 4
    } block;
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

    // Turn an interleaved block into the one that the functions above read, and back; NULL if it is that one.
    void (*recode)(uint8_t *block);
    void (*restore)(uint8_t *block);
};

// Word `index` of the array that starts `offset` bytes into the block.
INLINE vec_u word_at(const uint8_t *block, int offset, int index) {
    return vec_load_words(block + (size_t)(offset + 4 * index) * LANES);
}

INLINE void set_word_at(uint8_t *block, int offset, int index, vec_u word) {
    vec_store_words(block + (size_t)(offset + 4 * index) * LANES, word);
}

INLINE vec_f half_at(const uint8_t *block, int offset) {
    return vec_load_halves(block + (size_t)offset * LANES);
}

// In each byte, the `width` bits at `from`, moved to `to`.
INLINE vec_u bits(vec_u word, int from, int width, int to) {
    return (from >= to ? word >> (from - to) : word << (to - from)) & ((1u << width) - 1) * 0x01010101u << to;
}

// An array in which each run of `run` bytes holds `width` bits of as many weights, then, in the bits above,
// `width` bits of as many more, and so on.
struct place {
    int word;
    int bit;
};

INLINE struct place plane_place(int run, int width, int quad) {
    int quads = run / 4, plane = quad / quads, per_byte = 8 / width;
    return (struct place){plane / per_byte * quads + quad % quads, plane % per_byte * width};
}

INLINE vec_u planes(const uint8_t *block, int offset, int run, int width, int quad, int to) {
    struct place place = plane_place(run, width, quad);
    return bits(word_at(block, offset, place.word), place.bit, width, to);
}

INLINE vec_u swap_bits(vec_u word, int distance, uint32_t mask) {
    vec_u differing = (word >> distance ^ word) & mask;
    return word ^ differing ^ differing << distance;
}

// Moves the fifth bits of four consecutive weights to the same bit of four bytes. Its own inverse.
INLINE void spread_fifth_bits(uint8_t *block, int offset) {
    set_word_at(block, offset, 0, swap_bits(swap_bits(word_at(block, offset, 0), 14, 0xcccc), 7, 0xaa00aa));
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

INLINE vec_u q5_0_codes(const uint8_t *block, int quad) {
    return planes(block, 6, 16, 4, quad, 0) | fifth_bits(block, 2, quad);
}

INLINE void q5_0_recode(uint8_t *block) {
    spread_fifth_bits(block, 2);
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
    .restore = q5_0_recode,
};

INLINE vec_u q5_1_codes(const uint8_t *block, int quad) {
    return planes(block, 8, 16, 4, quad, 0) | fifth_bits(block, 4, quad);
}

INLINE void q5_1_recode(uint8_t *block) {
    spread_fifth_bits(block, 4);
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
    .restore = q5_1_recode,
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

INLINE vec_u q3_k_codes(const uint8_t *block, int quad) {
    return planes(block, 32, 32, 2, quad, 0) | planes(block, 0, 32, 1, quad, 2);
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

INLINE vec_u q5_k_codes(const uint8_t *block, int quad) {
    return planes(block, 48, 32, 4, quad, 0) | planes(block, 16, 32, 1, quad, 4);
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
    vec_u low = vec_byte_pair(word_at(block, 4, 0), four);
    vec_u high = vec_load_shorts(block + (size_t)2 * LANES) >> 8 * four & 0xff;
    high |= high << 12;
    return minus_32(bits(low | low << 4, 0, 4, 0) | bits(high | high << 6, 0, 2, 4));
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
