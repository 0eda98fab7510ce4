// The layout of quantised weights whose inputs are mostly zero: by columns, so that a product can skip them.
//
// A slab is consecutive rows, and keeps the bytes those rows had. It starts with the codes: for each nibble
// of codes in a row, a run of that nibble of every row. A band of eight panels has one vector in the run,
// arranged for zip_four(). Then come the other fields, block by block, as each panel has them. Every product
// reads all of those, so the panels deal them out among a few streams.
#pragma once

#include "cpu/kernels/panels.h"
#include "cpu/kernels/unpackers_k.h"
#include "cpu/kernels/unpackers_plain.h"

// Bits of the codes in ggml's block: each `run` bytes hold `width` bits of as many weights, then, in the bits
// above, those of as many more.
struct plane {
    int offset, run, width;
};

struct sparse_type {
    const struct unpacker *unpacker;
    int head_bytes;       // of the fields before the codes, in a panel
    struct plane low;     // the codes' low bits
    struct plane high;    // the bits above; may be empty
    const int8_t *levels; // what the codes stand for; NULL for themselves
};

INLINE int codes_at(struct sparse_type type) {
    return type.high.width ? MIN(type.low.offset, type.high.offset) : type.low.offset;
}

INLINE int code_bytes(struct sparse_type type) {
    return type.unpacker->block_size * (type.low.width + type.high.width) / 8;
}

INLINE int field_bytes(struct sparse_type type) {
    return type.unpacker->block.bytes - code_bytes(type);
}

INLINE size_t field_stream_bytes(struct sparse_type type, size_t row_count, size_t row_bytes) {
    return row_bytes / type.unpacker->block.bytes * field_bytes(type) * row_count / STREAMS;
}

// Where the fields of one block of one panel lie in a slab.
INLINE size_t fields_at(struct sparse_type type, size_t row_count, size_t row_bytes, size_t block,
                        size_t panel) {
    size_t later_bytes = (STREAMS - panel % STREAMS) * field_stream_bytes(type, row_count, row_bytes);
    return row_count * row_bytes - later_bytes +
           (block * row_count / STREAMS + panel / STREAMS * LANES) * field_bytes(type);
}

// Counted from the first bit of the block's codes.
INLINE unsigned first_bit(struct sparse_type type, struct plane plane, unsigned weight) {
    const unsigned run = plane.run, per_byte = 8 / plane.width;
    unsigned byte = plane.offset - codes_at(type) + weight / (run * per_byte) * run + weight % run;
    return 8 * byte + weight / run % per_byte * plane.width;
}

// Interleaves the `size`-byte items of the lower or upper half of each 16 bytes. It is one instruction.
INLINE vec_bytes zip(vec_bytes a, vec_bytes b, size_t size, size_t half) {
    vec_bytes result = {0};
    UNROLL for (size_t i = 0; i < VECTOR_BYTES; i++) {
        size_t from = i / 16 * 16 + 8 * half + i % 16 / (2 * size) * size + i % size, is_b = i / size % 2;
#ifdef __clang__
        result[i] = is_b ? b[from] : a[from];
    }
    return result;
#else
        result[i] = (uint8_t)(from + is_b * VECTOR_BYTES);
    }
    return __builtin_shuffle(a, b, result);
#endif
}

// Given a band's vectors from four runs, puts the nibbles of run R for panels 2 * I and 2 * I + 1 in byte R
// of each lane of words[I]. Doing it three times changes nothing.
INLINE void zip_four(vec_u words[4]) {
    vec_bytes a = (vec_bytes)words[0], b = (vec_bytes)words[1], c = (vec_bytes)words[2],
              d = (vec_bytes)words[3];
    UNROLL for (size_t i = 0; i < 4; i++) words[i] =
        (vec_u)zip(zip(a, b, 1, i / 2), zip(c, d, 1, i / 2), 2, i % 2);
}

// Between a word of two panels, and its even and odd nibbles as zip_four() gives them. Its own inverse.
INLINE void trade_nibbles(vec_u *first, vec_u *second) {
    vec_u differing = (*first >> 4 ^ *second) & 0x0f0f0f0f;
    *first ^= differing << 4;
    *second ^= differing;
}

INLINE void pack_band(struct sparse_type type, const uint8_t *panels, int64_t band, struct slab slab) {
    const size_t block_bytes = (size_t)type.unpacker->block.bytes * LANES;
    const size_t head = (size_t)type.head_bytes * LANES, tail = (size_t)field_bytes(type) * LANES - head;
    const size_t run_bytes = slab.row_count / 2, block_count = slab.row_bytes / type.unpacker->block.bytes;
    uint8_t *run = slab.data + band * VECTOR_BYTES;
    for (size_t index = 0; index < block_count; index++) {
        uint8_t restored[BAND_PANELS][MAX_BLOCK_BYTES * LANES];
        const uint8_t *blocks[BAND_PANELS];
        KEEP_LOOP for (int p = 0; p < BAND_PANELS; p++) {
            blocks[p] = panels + p * slab.row_bytes * LANES + index * block_bytes;
            uint8_t *fields =
                slab.data + fields_at(type, slab.row_count, slab.row_bytes, index, band * BAND_PANELS + p);
            memcpy(fields, blocks[p], head);
            memcpy(fields + head, blocks[p] + block_bytes - tail, tail);
            if (!type.unpacker->restore) continue;
            blocks[p] = memcpy(restored[p], blocks[p], block_bytes);
            type.unpacker->restore(restored[p]);
        }
        KEEP_LOOP for (int word = 0; word < code_bytes(type) / 4; word++) {
            vec_u words[2][4];
            UNROLL for (int p = 0; p < BAND_PANELS; p++) words[p % 2][p / 2] =
                word_at(blocks[p], codes_at(type), word);
            UNROLL for (int i = 0; i < 4; i++) trade_nibbles(&words[0][i], &words[1][i]);
            UNROLL for (int i = 0; i < 4; i++) zip_four(words[i % 2]);
            UNROLL for (int i = 0; i < 8; i++, run += run_bytes) vec_store_words(run, words[i % 2][i / 2]);
        }
    }
}

INLINE void unpack_band(struct sparse_type type, struct slab slab, int64_t band, uint8_t *panels) {
    const size_t block_bytes = (size_t)type.unpacker->block.bytes * LANES,
                 panel_bytes = slab.row_bytes * LANES;
    const size_t head = (size_t)type.head_bytes * LANES, tail = (size_t)field_bytes(type) * LANES - head;
    const size_t run_bytes = slab.row_count / 2, block_count = slab.row_bytes / type.unpacker->block.bytes;
    const uint8_t *run = slab.data + band * VECTOR_BYTES;
    for (size_t index = 0; index < block_count; index++, panels += block_bytes) {
        KEEP_LOOP for (int word = 0; word < code_bytes(type) / 4; word++) {
            vec_u words[2][4];
            UNROLL for (int i = 0; i < 8; i++, run += run_bytes) {
                prefetch(run, 32 * run_bytes);
                words[i % 2][i / 2] = vec_load_words(run);
            }
            UNROLL for (int i = 0; i < 2; i++) zip_four(words[i]);
            UNROLL for (int i = 0; i < 4; i++) trade_nibbles(&words[0][i], &words[1][i]);
            UNROLL for (int p = 0; p < BAND_PANELS; p++) {
                set_word_at(panels + p * panel_bytes, codes_at(type), word, words[p % 2][p / 2]);
            }
        }
        KEEP_LOOP for (int p = 0; p < BAND_PANELS; p++) {
            uint8_t *block = panels + p * panel_bytes;
            const uint8_t *fields =
                slab.data + fields_at(type, slab.row_count, slab.row_bytes, index, band * BAND_PANELS + p);
            if (type.unpacker->recode) type.unpacker->recode(block);
            memcpy(block, fields, head);
            memcpy(block + block_bytes - tail, fields + head, tail);
        }
    }
}
