// Products of quantised weights, specialised for each format.
#include "cpu/formats.h"
#include "cpu/kernels/quant_tile.h"

// Memory delivers its full rate only to several distant streams, each fetched ahead of its use.
#define STREAMS 4
#define STREAM_AHEAD_BYTES 1024

// From this many columns on, it pays to expand the weights, a piece at a time that stays in the L1 cache.
#define EXPAND_FROM_COLUMNS 8
#define EXPANDED_PANELS 2
#define EXPANDED_DEPTH 1024

INLINE void interleave(struct format format, const uint8_t *first, size_t row_stride, int row_count,
                       size_t row_bytes, uint8_t *panel) {
    const uint8_t *rows[LANES];
    for (int lane = 0; lane < LANES; lane++) rows[lane] = first + MIN(lane, row_count - 1) * row_stride;
    for (size_t at = 0; at < row_bytes; at += format.block_bytes) {
        uint8_t *block = panel + at * LANES;
        for (int word = 0; word < format.word_count; word += 4) {
            size_t offset = format.words_at + 4 * MIN(word, format.word_count - 4);
            vec_u words[4];
            vec_gather_words(rows, at + offset, words);
            if (offset == (size_t)format.fifth_bits_at && offset) SPREAD_FIFTH_BITS(words[0]);
            UNROLL for (size_t i = 0; i < 4; i++) vec_store_words(block + (offset + 4 * i) * LANES, words[i]);
        }
        const int scale_bytes = format.block_bytes - 4 * format.word_count, width = MIN(scale_bytes, 2);
        for (int i = 0; i < scale_bytes; i += width) {
            size_t offset = i < format.words_at ? i : i + 4 * format.word_count;
            UNROLL for (size_t lane = 0; lane < LANES; lane++) {
                memcpy(block + offset * LANES + lane * width, rows[lane] + at + offset, width);
            }
        }
    }
}

INLINE void store_sums(const struct product_job *job, int64_t panel, int column, vec_f sums) {
    int64_t row = panel * LANES;
    vec_store_some(job->outputs[column] + job->first_row + row, sums, job->row_count - row);
}

// Panels `first`, `first + step` and so on, unpacked in registers.
INLINE void multiply_direct(struct tile tile, int block_bytes, const struct product_job *job, int64_t first,
                            int64_t step, int column) {
    const uint8_t *blocks[MAX_TILE_PANELS], *inputs[MAX_TILE_COLUMNS];
    vec_f sums[MAX_TILE_PANELS][MAX_TILE_COLUMNS];
    FOR_EACH_PANEL(tile, p) blocks[p] = job->weights + (first + p * step) * LANES * job->row_stride;
    FOR_EACH_COLUMN(tile, c) inputs[c] = job->inputs[column + c];
    FOR_EACH_PANEL(tile, p) FOR_EACH_COLUMN(tile, c) sums[p][c] = (vec_f){0};
    for (int64_t left = job->depth; left > 0; left -= tile.type->block_size) {
        add_block(tile, blocks, inputs, blocks, STREAM_AHEAD_BYTES, block_bytes * LANES, sums);
        FOR_EACH_PANEL(tile, p) blocks[p] += (size_t)block_bytes * LANES;
        FOR_EACH_COLUMN(tile, c) inputs[c] += input_block_bytes(tile.type);
    }
    FOR_EACH_PANEL(tile, p)
    FOR_EACH_COLUMN(tile, c) store_sums(job, first + p * step, column + c, sums[p][c]);
}

INLINE void multiply_few(const struct unpacker *type, int block_bytes, const struct product_job *job) {
    int64_t panels = (job->row_count + LANES - 1) / LANES, panel = 0;
    if (job->column_count == 1) {
        int64_t step = panels / STREAMS;
        for (int64_t i = 0; i < step; i++) {
            multiply_direct((struct tile){type, false, STREAMS, 1}, block_bytes, job, i, step, 0);
        }
        panel = step * STREAMS;
    }
    for (; panel < panels; panel++) {
        int column = 0;
        for (; column + 4 <= job->column_count; column += 4) {
            multiply_direct((struct tile){type, false, 1, 4}, block_bytes, job, panel, 0, column);
        }
        for (; column + 2 <= job->column_count; column += 2) {
            multiply_direct((struct tile){type, false, 1, 2}, block_bytes, job, panel, 0, column);
        }
        if (column < job->column_count) {
            multiply_direct((struct tile){type, false, 1, 1}, block_bytes, job, panel, 0, column);
        }
    }
}

// A run of blocks of EXPANDED_PANELS panels.
struct piece {
    int64_t panel;
    int64_t first_block;
    int64_t block_count;
    bool is_last;
    uint8_t *expanded;
    vec_f *carried; // the sums of the pieces before, by column and panel
};

INLINE void multiply_piece(const struct unpacker *type, const struct product_job *job,
                           const struct piece *piece, int column) {
    const struct tile tile = {type, true, EXPANDED_PANELS, MAX_TILE_COLUMNS};
    const uint8_t *blocks[MAX_TILE_PANELS], *inputs[MAX_TILE_COLUMNS], *next[MAX_TILE_COLUMNS];
    vec_f sums[MAX_TILE_PANELS][MAX_TILE_COLUMNS], *carried = piece->carried + (size_t)column * tile.panels;
    FOR_EACH_COLUMN(tile, c) {
        inputs[c] = job->inputs[MIN(column + c, job->column_count - 1)];
        next[c] = job->inputs[MIN(column + tile.columns + c, job->column_count - 1)];
        FOR_EACH_PANEL(tile, p) sums[p][c] = piece->first_block ? carried[c * tile.panels + p] : (vec_f){0};
    }
    const uint8_t *expanded = piece->expanded;
    size_t at = piece->first_block * input_block_bytes(type);
    for (int64_t block = 0; block < piece->block_count; block++, at += input_block_bytes(type)) {
        const uint8_t *current[MAX_TILE_COLUMNS];
        FOR_EACH_COLUMN(tile, c) current[c] = inputs[c] + at;
        FOR_EACH_PANEL(tile, p) blocks[p] = expanded + p * expanded_block_bytes(type);
        add_block(tile, blocks, current, next, at, (int)input_block_bytes(type), sums);
        expanded += tile.panels * expanded_block_bytes(type);
    }
    FOR_EACH_COLUMN(tile, c) FOR_EACH_PANEL(tile, p) {
        if (!piece->is_last) {
            carried[c * tile.panels + p] = sums[p][c];
        } else if (column + c < job->column_count && (piece->panel + p) * LANES < job->row_count) {
            store_sums(job, piece->panel + p, column + c, sums[p][c]);
        }
    }
}

INLINE void expand_piece(const struct unpacker *type, int block_bytes, const struct product_job *job,
                         const struct piece *piece) {
    int64_t last_panel = (job->row_count - 1) / LANES;
    for (int64_t i = 0; i < piece->block_count * EXPANDED_PANELS; i++) {
        int64_t panel = MIN(piece->panel + i % EXPANDED_PANELS, last_panel);
        size_t offset = panel * job->row_stride + (piece->first_block + i / EXPANDED_PANELS) * block_bytes;
        expand_block(type, job->weights + offset * LANES,
                     (void *)(piece->expanded + i * expanded_block_bytes(type)));
    }
}

INLINE void multiply_many(const struct unpacker *type, int block_bytes, const struct product_job *job) {
    const size_t carried_bytes = VECTOR_BYTES * EXPANDED_PANELS * PRODUCT_MAX_COLUMNS;
    struct piece piece = {.carried = job->scratch, .expanded = (uint8_t *)job->scratch + carried_bytes};
    int64_t blocks = job->depth / type->block_size;
    for (; piece.panel * LANES < job->row_count; piece.panel += EXPANDED_PANELS) {
        for (piece.first_block = 0; piece.first_block < blocks; piece.first_block += piece.block_count) {
            piece.block_count = MIN(EXPANDED_DEPTH / type->block_size, blocks - piece.first_block);
            piece.is_last = piece.first_block + piece.block_count == blocks;
            expand_piece(type, block_bytes, job, &piece);
            for (int column = 0; column < job->column_count; column += MAX_TILE_COLUMNS) {
                multiply_piece(type, job, &piece, column);
            }
        }
    }
}

#define DEFINE_KERNELS(type, name, block_bytes, ...)                                                         \
    static size_t name##_input_bytes(int64_t depth) {                                                        \
        return depth / (name).block_size * input_block_bytes(&(name));                                       \
    }                                                                                                        \
    static void name##_quantize(const float *values, void *input, int64_t depth) {                           \
        quantize(&(name), values, input, depth);                                                             \
    }                                                                                                        \
    static void name##_interleave(const uint8_t *rows, size_t stride, int count, size_t size, uint8_t *to) { \
        interleave((struct format){block_bytes, __VA_ARGS__}, rows, stride, count, size, to);                \
    }                                                                                                        \
    static void name##_multiply(const struct product_job *job) {                                             \
        if (job->column_count < EXPAND_FROM_COLUMNS) {                                                       \
            multiply_few(&(name), block_bytes, job);                                                         \
        } else {                                                                                             \
            multiply_many(&(name), block_bytes, job);                                                        \
        }                                                                                                    \
    }
FOR_EACH_FORMAT(DEFINE_KERNELS)

#define LIST_KERNELS(type, name, ...)                                                                        \
    [GGML_TYPE_##type] = {name##_input_bytes, name##_quantize, name##_interleave, name##_multiply},
const struct quant_kernels OF_THIS_SET(quant_kernels)[GGML_TYPE_COUNT] = {FOR_EACH_FORMAT(LIST_KERNELS)};
