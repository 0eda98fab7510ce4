// Products of quantised weights, specialised for each format.
#include "cpu/kernels/panels.h"
#include "cpu/kernels/quant_tile.h"
#include "cpu/kernels/unpackers_grid.h"
#include "cpu/kernels/unpackers_k.h"
#include "cpu/kernels/unpackers_plain.h"

// X(ggml type, unpacker)
// clang-format off
#define FOR_EACH_UNPACKER(X) \
    X(Q1_0, q1_0) X(Q4_0, q4_0) X(Q4_1, q4_1) X(Q5_0, q5_0) X(Q5_1, q5_1) X(Q8_0, q8_0) \
    X(IQ4_NL, iq4_nl) X(IQ4_XS, iq4_xs) X(MXFP4, mxfp4) X(NVFP4, nvfp4) \
    X(Q2_K, q2_k) X(Q3_K, q3_k) X(Q4_K, q4_k) X(Q5_K, q5_k) X(Q6_K, q6_k) X(TQ1_0, tq1_0) X(TQ2_0, tq2_0) \
    X(IQ1_S, iq1_s) X(IQ1_M, iq1_m) X(IQ2_XXS, iq2_xxs) X(IQ2_XS, iq2_xs) X(IQ2_S, iq2_s) \
    X(IQ3_XXS, iq3_xxs) X(IQ3_S, iq3_s)
// clang-format on

// From this many columns on, it pays to expand the weights, a piece at a time that stays in the cache.
#define EXPAND_FROM_COLUMNS (EXPANDED_COLUMNS + 4)
#define EXPANDED_DEPTH 2048

// Whether several columns are worth kernels of their own, short of expanding the weights.
INLINE bool has_direct_batches(const struct unpacker *type) {
    return HAS_DIRECT_BATCHES && !type->is_costly;
}

INLINE int64_t panel_count(const struct product_job *job) {
    return (job->row_count + LANES - 1) / LANES;
}

// A tile that overhangs the job repeats the last panel or column, and store_sums() drops those results.
INLINE const uint8_t *panel_at(const struct product_job *job, int64_t panel) {
    return job->weights + MIN(panel, panel_count(job) - 1) * LANES * job->row_stride;
}

INLINE const uint8_t *input_at(const struct product_job *job, int column) {
    return job->inputs[MIN(column, job->column_count - 1)];
}

// The sums are those of panels `first`, `first + step` and so on.
static void store_sums(const struct product_job *job, int64_t first, int64_t step, int panels, int column,
                       int columns, vec_f sums[][MAX_TILE_COLUMNS]) {
    columns = MIN(columns, job->column_count - column);
    for (int p = 0; p < panels; p++) {
        int64_t row = (first + p * step) * LANES;
        for (int c = 0; c < columns && row < job->row_count; c++) {
            vec_store_some(job->outputs[column + c] + job->first_row + row, sums[p][c], job->row_count - row);
        }
    }
}

// One panel of each stream, unpacked in registers. Short blocks go side by side; long ones take turns, while
// all the streams are fetched evenly.
INLINE void multiply_direct(const struct unpacker *type, int columns, const struct product_job *job,
                            int64_t first, int64_t step, int column) {
    const struct tile tile = {type, false, type->block_size > 32 ? 1 : MIN(STREAMS, REGISTERS / 2 / columns),
                              columns};
    const int block_bytes = type->block.bytes * LANES, turn_bytes = block_bytes * tile.panels / STREAMS;
    // The first stream's turn uses up a block while a quarter as much is fetched.
    const int ahead_bytes = MAX(STREAM_AHEAD_BYTES, block_bytes - turn_bytes);
    const uint8_t *streams[STREAMS], *inputs[MAX_TILE_COLUMNS];
    vec_f sums[STREAMS][MAX_TILE_COLUMNS];
    UNROLL for (int s = 0; s < STREAMS; s++) {
        streams[s] = panel_at(job, first + s * step);
        FOR_EACH_COLUMN(tile) sums[s][c] = (vec_f){0};
    }
    FOR_EACH_COLUMN(tile) inputs[c] = input_at(job, column + c);
    size_t at = 0;
    for (int64_t left = job->depth; left > 0; left -= type->block_size, at += block_bytes) {
        struct fetch fetch = {streams, at + ahead_bytes, STREAMS, turn_bytes};
        KEEP_LOOP for (int s = 0; s < STREAMS; s += tile.panels, fetch.offset += turn_bytes) {
            const uint8_t *blocks[MAX_TILE_PANELS];
            FOR_EACH_PANEL(tile) blocks[p] = streams[s + p] + at;
            FOR_EACH_COLUMN(tile) inputs[c] = opaque(inputs[c]);
            add_block(tile, blocks, inputs, fetch, sums + s);
        }
        FOR_EACH_COLUMN(tile) inputs[c] += input_block_bytes(type);
    }
    store_sums(job, first, step, STREAMS, column, columns, sums);
}

// The streams run through the whole matrix, so that they carry on from one part to the next.
INLINE void multiply_few(const struct unpacker *type, const struct product_job *job) {
    struct parts parts = parts_of(job->parts, (panel_count(job) + STREAMS - 1) / STREAMS);
    for (int64_t panel = parts.first; panel < parts.end; panel++) {
        for (int column = 0; column < job->column_count; column += 4) {
            int left = job->column_count - column;
            if (left == 1 || !has_direct_batches(type)) {
                multiply_direct(type, 1, job, panel, parts.count, column);
            } else if (left == 2) {
                multiply_direct(type, 2, job, panel, parts.count, column);
            } else {
                multiply_direct(type, 4, job, panel, parts.count, column);
            }
        }
    }
}

// A run of blocks of EXPANDED_PANELS panels.
struct piece {
    int64_t panel;
    int64_t first_block;
    int64_t block_count;
    bool is_last;
    const uint8_t *weights[EXPANDED_PANELS];
};

struct expansion {
    vec_f carried[PRODUCT_MAX_COLUMNS / EXPANDED_COLUMNS + 1][EXPANDED_PANELS]
                 [MAX_TILE_COLUMNS];                        // sums so far
    vec_u blocks[EXPANDED_PANELS * EXPANDED_DEPTH * 3 / 8]; // half as much again as the codes take
};

_Static_assert(sizeof(struct expansion) <= PRODUCT_SCRATCH_BYTES, "an expansion lives in the scratch");

INLINE struct piece piece_at(const struct unpacker *type, const struct product_job *job, int64_t panel,
                             int64_t first_block) {
    int64_t left = job->depth / type->block_size - first_block;
    struct piece piece = {panel, first_block, .block_count = MIN(EXPANDED_DEPTH / type->block_size, left)};
    piece.is_last = piece.block_count == left;
    for (int p = 0; p < EXPANDED_PANELS; p++) {
        piece.weights[p] = panel_at(job, panel + p) + first_block * type->block.bytes * LANES;
    }
    return piece;
}

// The first two tiles of columns each fetch half of the next piece. The others fetch what they have already.
INLINE void multiply_piece(const struct unpacker *type, int columns, const struct product_job *job,
                           const struct piece *piece, const struct piece *next, int column) {
    const struct tile tile = {type, true, EXPANDED_PANELS, columns};
    struct expansion *expansion = job->scratch;
    const uint8_t *expanded = (const uint8_t *)expansion->blocks;
    const uint8_t *blocks[MAX_TILE_PANELS], *inputs[MAX_TILE_COLUMNS], *streams[MAX_TILE_PANELS];
    int index = column / EXPANDED_COLUMNS;
    struct fetch fetch = {streams, 0, tile.panels, type->block.bytes * LANES / 2};
    if (index == 1) fetch.offset = piece->block_count * fetch.bytes;
    FOR_EACH_PANEL(tile) streams[p] = index < 2 ? next->weights[p] : expanded;
    FOR_EACH_COLUMN(tile)
    inputs[c] = input_at(job, column + c) + piece->first_block * input_block_bytes(type);
    vec_f sums[MAX_TILE_PANELS][MAX_TILE_COLUMNS];
    vec_f(*carried)[MAX_TILE_COLUMNS] = expansion->carried[piece->is_last && !piece->first_block ? 0 : index];
    FOR_EACH_PANEL(tile)
    FOR_EACH_COLUMN(tile) sums[p][c] = piece->first_block ? carried[p][c] : (vec_f){0};
    for (int64_t block = 0; block < piece->block_count; block++, fetch.offset += fetch.bytes) {
        FOR_EACH_PANEL(tile) blocks[p] = expanded + p * expanded_block_bytes(type);
        add_block(tile, blocks, inputs, fetch, sums);
        expanded += tile.panels * expanded_block_bytes(type);
        FOR_EACH_COLUMN(tile) inputs[c] += input_block_bytes(type);
    }
    FOR_EACH_PANEL(tile) FOR_EACH_COLUMN(tile) carried[p][c] = sums[p][c];
    if (piece->is_last) store_sums(job, piece->panel, 1, tile.panels, column, tile.columns, carried);
}

INLINE void expand_piece(const struct unpacker *type, const struct piece *piece,
                         struct expansion *expansion) {
    for (int64_t i = 0; i < piece->block_count * EXPANDED_PANELS; i++) {
        const uint8_t *block =
            piece->weights[i % EXPANDED_PANELS] + i / EXPANDED_PANELS * type->block.bytes * LANES;
        expand_block(type, block, expansion->blocks + i * (expanded_block_bytes(type) / VECTOR_BYTES));
    }
}

INLINE void multiply_many(const struct unpacker *type, const struct product_job *job) {
    struct parts parts = parts_of(job->parts, (panel_count(job) + EXPANDED_PANELS - 1) / EXPANDED_PANELS);
    struct piece piece = piece_at(type, job, parts.first * EXPANDED_PANELS, 0);
    while (piece.panel < parts.end * EXPANDED_PANELS) {
        struct piece next = piece.is_last
                                ? piece_at(type, job, piece.panel + EXPANDED_PANELS, 0)
                                : piece_at(type, job, piece.panel, piece.first_block + piece.block_count);
        expand_piece(type, &piece, job->scratch);
        for (int column = 0; column < job->column_count; column += EXPANDED_COLUMNS) {
            if (job->column_count - column > EXPANDED_COLUMNS / 2 || !HAS_DIRECT_BATCHES) {
                multiply_piece(type, EXPANDED_COLUMNS, job, &piece, &next, column);
            } else {
                multiply_piece(type, EXPANDED_COLUMNS / 2, job, &piece, &next, column);
            }
        }
        piece = next;
    }
}

#define DEFINE_KERNELS(type, name)                                                                           \
    static size_t name##_input_bytes(int64_t depth) {                                                        \
        return depth / (name).block_size * input_block_bytes(&(name));                                       \
    }                                                                                                        \
    static void name##_quantize(const float *values, void *input, int64_t depth) {                           \
        quantize(&(name), values, input, depth);                                                             \
    }                                                                                                        \
    static void name##_interleave(const uint8_t *rows, size_t stride, int count, size_t size, uint8_t *to) { \
        interleave(&(name), rows, stride, count, size, to);                                                  \
    }                                                                                                        \
    static void name##_extract(const uint8_t *panel, size_t size, int lane, int count, uint8_t *to) {        \
        extract(&(name), panel, size, lane, count, to);                                                      \
    }                                                                                                        \
    static void name##_multiply(const struct product_job *job) {                                             \
        if (job->column_count < (has_direct_batches(&(name)) ? EXPAND_FROM_COLUMNS : 2)) {                   \
            multiply_few(&(name), job);                                                                      \
        } else {                                                                                             \
            multiply_many(&(name), job);                                                                     \
        }                                                                                                    \
    }
FOR_EACH_UNPACKER(DEFINE_KERNELS)

#define LIST_KERNELS(type, name)                                                                             \
    [GGML_TYPE_##                                                                                            \
        type] = {name##_input_bytes, name##_quantize, name##_interleave, name##_extract, name##_multiply},
const struct quant_kernels OF_THIS_SET(quant_kernels)[GGML_TYPE_COUNT] = {FOR_EACH_UNPACKER(LIST_KERNELS)};
