// The kernel layout of quantised weights.
//
// A panel is as many consecutive rows as a vector has lanes, and keeps the bytes those rows had. Inside it
// the rows are interleaved field by field: the field at offset F of block B of every row lies at
// (B * block bytes + F) * lanes. One load thus brings the same field of each row, one row to a lane.
// A field is a 32-bit word, except for the 16-bit (or lone 8-bit) scales before and after the words.
#pragma once

#include <ggml.h>

#include <stdint.h>

// X(ggml type, unpacker, bytes in a block, offset of the first word, words, offset of the fifth bits or 0)
#define FOR_EACH_FORMAT(X)                                                                                   \
    X(Q4_0, q4_0, 18, 2, 4, 0)                                                                               \
    X(Q4_1, q4_1, 20, 4, 4, 0)                                                                               \
    X(Q5_0, q5_0, 22, 2, 5, 2)                                                                               \
    X(Q5_1, q5_1, 24, 4, 5, 4)                                                                               \
    X(Q8_0, q8_0, 34, 2, 8, 0)                                                                               \
    X(Q2_K, q2_k, 84, 0, 20, 0)                                                                              \
    X(Q3_K, q3_k, 110, 0, 27, 0)                                                                             \
    X(Q4_K, q4_k, 144, 4, 35, 0)                                                                             \
    X(Q5_K, q5_k, 176, 4, 43, 0)                                                                             \
    X(Q6_K, q6_k, 210, 0, 52, 0)                                                                             \
    X(IQ4_NL, iq4_nl, 18, 2, 4, 0)                                                                           \
    X(IQ4_XS, iq4_xs, 136, 4, 33, 0)                                                                         \
    X(MXFP4, mxfp4, 17, 1, 4, 0)

struct format {
    int block_bytes;
    int words_at;
    int word_count;
    int fifth_bits_at;
};

// The width of the field that starts at `offset`.
static inline int format_field_bytes(struct format format, int offset) {
    if (offset < format.words_at) return format.words_at == 1 ? 1 : 2;
    return offset < format.words_at + 4 * format.word_count ? 4 : 2;
}

// Moves the fifth bits of four consecutive weights to the same bit of four bytes, where one shift and one
// mask reach them. Its own inverse, for a word or a vector of words.
#define SPREAD_FIFTH_BITS(word) (SWAP_BITS(word, 14, 0x0000ccccu), SWAP_BITS(word, 7, 0x00aa00aau))
#define SWAP_BITS(word, distance, mask)                                                                      \
    ((word) = ((word) & ~((mask) | (mask) << (distance))) | ((word) & (mask)) << (distance) |                \
              ((word) >> (distance) & (mask)))

// Copies one row of a panel out in the standard layout.
void format_extract_row(enum ggml_type type, const uint8_t *panel, int lanes, int lane, size_t row_bytes,
                        uint8_t *row);
