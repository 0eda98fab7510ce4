// How to read a quantised type from one block of a panel (see panels.h), a row to a lane. Offsets are
// those of ggml's block. Every type is described as
//
//     weight = factor * scale[group] * (code - offset) - min_factor * min[group]
#pragma once

#include "cpu/kernels/vector.h"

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
    bool is_costly; // to unpack: worth expanding for as few as two inputs

    vec_u (*codes)(const uint8_t *block, int quad); // of weights 4 * quad onwards, one to a byte
    vec_f (*factor)(const uint8_t *block);
    vec_u (*scales)(const uint8_t *block, int four); // of groups 4 * four onwards, signed; NULL for 1
    vec_f (*min_factor)(const uint8_t *block);       // NULL for 0, as it must be if there is an offset
    vec_u (*mins)(const uint8_t *block, int four);   // like the scales, but unsigned

    // In place of the codes: a code book (see grids.h) of nibbles, which choose among 16 codes.
    struct {
        const uint32_t *entries;
        int entry_size; // 4 or 8 weights
        vec_u (*index)(const uint8_t *block, int entry);
        // The top bits of the nibbles of weights 32 * run onwards, placed as by spread_single_bits().
        vec_u (*signs)(const uint8_t *block, int run);
        const int8_t *codes;
    } grid;

    // In place of the factor and scales, for a long block whose inputs need a scale for every 32 values.
    vec_f (*span_factor)(const uint8_t *block, int span);

    // Turn an interleaved block into the one that the functions above read, and back; NULL if it is that one.
    void (*recode)(uint8_t *block);
    void (*restore)(uint8_t *block);
};

// The span and the offset as this instruction set multiplies.
INLINE int span_size(const struct unpacker *type) {
    return HAS_WIDE_DOTS ? type->group_size : type->span;
}

INLINE int span_count(const struct unpacker *type) {
    return type->block_size / span_size(type);
}

INLINE int code_offset(const struct unpacker *type) {
    return type->is_signed ? SIGNED_CODE_OFFSET : type->offset;
}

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

// In a word with a bit for each weight, moves those of four consecutive weights to the same bit of four
// bytes: weight 8 * E + 4 * H + B goes to bit 4 * H + E of byte B. Its own inverse.
INLINE void spread_single_bits(uint8_t *block, int offset) {
    set_word_at(block, offset, 0, swap_bits(swap_bits(word_at(block, offset, 0), 14, 0xcccc), 7, 0xaa00aa));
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

// Nibbles 4 * four onwards of the array at `offset`, one to a byte.
INLINE vec_u nibbles_in_order(const uint8_t *block, int offset, int four) {
    vec_u pair = vec_byte_pair(word_at(block, offset, four / 2), four % 2);
    return bits(pair | pair << 4, 0, 4, 0);
}
