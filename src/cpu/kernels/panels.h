// The kernel layout of quantised weights.
//
// A panel is as many consecutive rows as a vector has lanes, and keeps the bytes those rows had. Inside it
// the rows are interleaved field by field: the field at offset F of block B of every row lies at
// (B * block bytes + F) * LANES. One load thus brings the same field of each row, one row to a lane.
// A field is a 32-bit word, except for the 16-bit (or lone 8-bit) factors before and after the words.
// A type whose bits are costly to reach then recodes each block, losslessly.
#pragma once

#include "cpu/kernels/unpacker.h"

#define MAX_BLOCK_BYTES 256

INLINE int small_field_bytes(const struct unpacker *type) {
    return type->block.words_at == 1 ? 1 : 2;
}

INLINE int all_small_bytes(const struct unpacker *type) {
    return type->block.bytes - 4 * type->block.word_count;
}

// The offset of the small field that has `index` bytes of small fields before it.
INLINE size_t small_field_at(const struct unpacker *type, int index) {
    return index < type->block.words_at ? index : index + 4 * type->block.word_count;
}

INLINE void interleave(const struct unpacker *type, const uint8_t *first, size_t row_stride, int row_count,
                       size_t row_bytes, uint8_t *panel) {
    const uint8_t *rows[LANES];
    for (int lane = 0; lane < LANES; lane++) rows[lane] = first + MIN(lane, row_count - 1) * row_stride;
    const size_t width = small_field_bytes(type);
    for (size_t at = 0; at < row_bytes; at += type->block.bytes) {
        uint8_t *block = panel + at * LANES;
        for (int word = 0; word < type->block.word_count; word += 4) {
            size_t offset = type->block.words_at + 4 * MIN(word, type->block.word_count - 4);
            vec_u words[4];
            vec_gather_words(rows, at + offset, words);
            UNROLL for (int i = 0; i < 4; i++) set_word_at(block, (int)offset, i, words[i]);
        }
        for (int index = 0; index < all_small_bytes(type); index += small_field_bytes(type)) {
            size_t offset = small_field_at(type, index);
            UNROLL for (size_t lane = 0; lane < LANES; lane++) {
                memcpy(block + offset * LANES + lane * width, rows[lane] + at + offset, width);
            }
        }
        if (type->recode) type->recode(block);
    }
}

INLINE void extract(const struct unpacker *type, const uint8_t *panel, size_t row_bytes, int first_lane,
                    int row_count, uint8_t *rows) {
    const size_t width = small_field_bytes(type);
    for (size_t at = 0; at < row_bytes; at += type->block.bytes) {
        const uint8_t *block = panel + at * LANES;
        uint8_t restored[MAX_BLOCK_BYTES * LANES];
        if (type->restore) {
            block = memcpy(restored, block, (size_t)type->block.bytes * LANES);
            type->restore(restored);
        }
        for (int row = 0; row < row_count; row++) {
            uint8_t *to = rows + row * row_bytes + at;
            size_t lane = first_lane + row, offset = type->block.words_at;
            for (int word = 0; word < type->block.word_count; word++, offset += 4) {
                memcpy(to + offset, block + offset * LANES + lane * 4, 4);
            }
            for (int index = 0; index < all_small_bytes(type); index += small_field_bytes(type)) {
                offset = small_field_at(type, index);
                memcpy(to + offset, block + offset * LANES + lane * width, width);
            }
        }
    }
}
