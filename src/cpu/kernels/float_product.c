// Products in float arithmetic, on rows in the standard layout.
#include "cpu/kernels/float_rows.h"

#define DOT_ROWS STREAMS
#define DOT_COLUMNS 3
#define DOT_TILES 4 // that take their turns at the same few columns

// From this many columns on, it pays to transpose the rows, a piece at a time that stays in the cache. Long
// rows need more, since their dot products end so seldom, and most of all those that are small and quick to
// convert.
#define TRANSPOSE_FROM_COLUMNS 10
#define TRANSPOSE_LONG_FROM_COLUMNS(type) ((type) == GGML_TYPE_F16 ? 384 : 80)
#define LONG_DEPTH ((int64_t)64 * LANES)
#define TRANSPOSED_VALUES 16384
#define TRANSPOSED_ROWS ((int64_t)MIN(2 * WIDE_VECTORS * LANES, 64))
#define TRANSPOSED_DEPTH (TRANSPOSED_VALUES / TRANSPOSED_ROWS)

_Static_assert(2 * TRANSPOSED_VALUES * sizeof(float) <= PRODUCT_SCRATCH_BYTES,
               "a piece and its transpose live in the scratch");

#define SUM_COLUMNS 6
#define SUM_VECTORS 8
#define WIDE_VECTORS (REGISTERS / 8) // in a tile of SUM_COLUMNS

// Moves on through what the job wants prefetched, by as much as `count` values of `rows` rows take.
INLINE void prefetch_values(enum ggml_type type, uintptr_t *ahead, size_t count, size_t rows) {
    if (!*ahead) return;
    const size_t bytes = row_offset(type, 32) * count * rows / 32;
    UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES) prefetch(NULL, *ahead + at);
    *ahead += bytes;
}

// A tile of dot products fills the registers exactly, and only in the order written.
INLINE vec_f pinned(vec_f values) {
    return (vec_f)vec_pin((vec_u)values);
}

INLINE void dot_step(enum ggml_type type, int columns, const uint8_t *const rows[],
                     const float *const inputs[], int64_t at, int64_t some, vec_f sums[][DOT_ROWS]) {
    vec_f values[DOT_COLUMNS];
    UNROLL for (int c = 0; c < columns; c++) values[c] = pinned(vec_load_some(inputs[c] + at, some));
    UNROLL for (int r = 0; r < DOT_ROWS; r++) {
        vec_f weights = row_load(type, rows[r], at, some);
        UNROLL for (int c = 0; c < columns; c++) sums[c][r] = pinned(vec_fma(weights, values[c], sums[c][r]));
    }
}

// Unrolled, this loop runs out of registers, and even where it does not it is slower.
INLINE int64_t dot_long_rows(enum ggml_type type, const uint8_t *const rows[], const float *const inputs[],
                             int64_t depth, uintptr_t later_row, vec_f sums[][DOT_ROWS]) {
    int64_t at = 0;
    while (at + 32 <= depth) {
        UNROLL for (size_t line = 0; line < row_offset(type, 32); line += CACHE_LINE_BYTES)
            prefetch(NULL, later_row + row_offset(type, at) + line);
        KEEP_LOOP for (int64_t end = at + 32; at < end; at += LANES)
            dot_step(type, DOT_COLUMNS, rows, inputs, at, LANES, sums);
    }
    return at;
}

// While a batch passes over some rows, its tiles fetch the rows that come next, a stream in each pass.
INLINE uintptr_t row_to_fetch(const struct product_job *job, int64_t first, int64_t step, int column) {
    int stream = column / DOT_COLUMNS - 1;
    int64_t row = stream >= 0 && stream < DOT_ROWS ? first + DOT_TILES + stream * step : first;
    return (uintptr_t)job->weights + row * job->row_stride;
}

// Rows `first`, `first + step` and so on, as far as they exist.
INLINE void dot_tile(enum ggml_type type, int columns, bool is_long, const struct product_job *job,
                     int64_t first, int64_t step, int column) {
    const uint8_t *rows[DOT_ROWS];
    const float *inputs[DOT_COLUMNS];
    vec_f sums[DOT_COLUMNS][DOT_ROWS];
    UNROLL for (int r = 0; r < DOT_ROWS; r++) {
        rows[r] = job->weights + MIN(first + r * step, job->row_count - 1) * job->row_stride;
        UNROLL for (int c = 0; c < columns; c++) sums[c][r] = (vec_f){0};
    }
    UNROLL for (int c = 0; c < columns; c++) inputs[c] = job->inputs[column + c];
    int64_t left = job->depth, done = 0;
    uintptr_t ahead = job->ahead && column == 0 ? job->ahead + first * DOT_ROWS * row_offset(type, left) : 0;
    if (is_long) done = dot_long_rows(type, rows, inputs, left, row_to_fetch(job, first, step, column), sums);
    for (; !is_long && left >= 32; left -= 32) {
        prefetch_values(type, &ahead, 32, DOT_ROWS);
        UNROLL_LONG for (int at = 0; at < 32; at += LANES)
            dot_step(type, columns, rows, inputs, at, LANES, sums);
        UNROLL for (int r = 0; r < DOT_ROWS; r++) {
            rows[r] += row_offset(type, 32);
        }
        UNROLL for (int c = 0; c < columns; c++) inputs[c] += 32;
    }
    for (int64_t at = done; at < left; at += LANES)
        dot_step(type, columns, rows, inputs, at, left - at, sums);
    UNROLL for (int c = 0; c < columns; c++) {
        float results[DOT_ROWS], *output = job->outputs[column + c] + job->first_row;
        vec_sum_four(sums[c], results);
        UNROLL for (int r = 0; r < DOT_ROWS; r++) if (first + r * step < job->row_count)
            output[first + r * step] = results[r];
    }
}

// The rows of a tile are streams that run through the whole matrix.
INLINE void multiply_few(enum ggml_type type, const struct product_job *job) {
    struct parts parts = parts_of(job->parts, (job->row_count + DOT_ROWS - 1) / DOT_ROWS);
    int64_t step = parts.count;
    const bool has_long_rows = row_offset(type, 1) && job->depth >= LONG_DEPTH;
    for (int64_t first = parts.first; first < parts.end; first += DOT_TILES) {
        for (int column = 0, count; column < job->column_count; column += count) {
            int left = job->column_count - column;
            count = left == 4 ? 2 : MIN(left, DOT_COLUMNS);
            for (int64_t row = first; row < MIN(first + DOT_TILES, parts.end); row++) {
                if (has_long_rows && count == DOT_COLUMNS) {
                    dot_tile(type, DOT_COLUMNS, true, job, row, step, column);
                    continue;
                }
                UNROLL for (int columns = 1; columns <= DOT_COLUMNS; columns++) {
                    if (count == columns) dot_tile(type, columns, false, job, row, step, column);
                }
            }
        }
    }
}

// outputs[c][output_at ..] (+)= the sum over r of inputs[c][input_at + r] * row r, for `width` values.
struct weighted_sum {
    const uint8_t *rows;
    size_t row_stride;
    int64_t row_count;
    int64_t width;
    const void *const *inputs;
    int64_t input_at;
    float *const *outputs;
    int64_t output_at;
    bool adds;
    uintptr_t ahead;
};

// `some` is the count of values in each vector.
INLINE void sum_tile(enum ggml_type type, int columns, int vectors, const struct weighted_sum *sum,
                     int column, int64_t at, int64_t some) {
    const float *inputs[SUM_COLUMNS];
    vec_f sums[SUM_COLUMNS][SUM_VECTORS];
    UNROLL for (int c = 0; c < columns; c++) {
        inputs[c] = (const float *)sum->inputs[column + c] + sum->input_at;
        const float *output = sum->outputs[column + c] + sum->output_at + at;
        UNROLL for (int64_t v = 0; v < vectors; v++) {
            sums[c][v] = sum->adds ? vec_load_some(output + v * LANES, some) : (vec_f){0};
        }
    }
    const uint8_t *row = sum->rows + row_offset(type, at);
    const size_t row_stride = sum->row_stride;
    size_t in_block = row_offset(type, 1) ? 0 : at % 32;
    uintptr_t ahead =
        sum->ahead && column == 0 ? sum->ahead + row_offset(type, 32 * at) / 32 * sum->row_count : 0;
    for (int64_t r = 0; r < sum->row_count; r++, row += row_stride) {
        vec_f values[SUM_VECTORS];
        prefetch_values(type, &ahead, (size_t)vectors * LANES, 1);
        UNROLL for (size_t v = 0; v < (size_t)vectors; v++) {
            values[v] = row_load(type, row, in_block + v * LANES, some);
        }
        UNROLL for (int c = 0; c < columns; c++) {
            vec_f weight = vec_splat(inputs[c][r]);
            UNROLL for (int v = 0; v < vectors; v++) sums[c][v] = vec_fma(values[v], weight, sums[c][v]);
        }
    }
    UNROLL for (int c = 0; c < columns; c++) {
        float *output = sum->outputs[column + c] + sum->output_at + at;
        UNROLL for (int64_t v = 0; v < vectors; v++) vec_store_some(output + v * LANES, sums[c][v], some);
    }
}

// Takes as many columns from `column` on as fill tiles of this shape, and returns the next.
INLINE int sum_columns(enum ggml_type type, int columns, int vectors, const struct weighted_sum *sum,
                       int column, int end) {
    for (; column + columns <= end; column += columns) {
        int64_t at = 0, step = (int64_t)vectors * LANES;
        for (; at + step <= sum->width; at += step) sum_tile(type, columns, vectors, sum, column, at, LANES);
        // Wide vectors make a whole head narrower than the tile.
        if (LANES > 8 && vectors > 2 && at + step / 2 <= sum->width) {
            sum_tile(type, columns, vectors / 2, sum, column, at, LANES);
            at += step / 2;
        }
        for (; at + LANES <= sum->width; at += LANES) sum_tile(type, columns, 1, sum, column, at, LANES);
        for (int c = 0; at < sum->width && c < columns; c++) {
            sum_tile(type, 1, 1, sum, column + c, at, sum->width - at);
        }
    }
    return column;
}

INLINE void sum_rows(enum ggml_type type, const struct weighted_sum *sum, int column_count) {
    int column = sum_columns(type, SUM_COLUMNS, WIDE_VECTORS, sum, 0, column_count);
    column = sum_columns(type, 4, WIDE_VECTORS, sum, column, column_count);
    column = sum_columns(type, 2, 4, sum, column, column_count);
    sum_columns(type, 1, SUM_VECTORS, sum, column, column_count);
}

static void sum_float_rows(const struct weighted_sum *sum, int column_count) {
    sum_rows(GGML_TYPE_F32, sum, column_count);
}

// Both hold TRANSPOSED_ROWS by TRANSPOSED_DEPTH values.
static void transpose(const float *from, int64_t row_count, int64_t depth, float *to) {
    for (int64_t first = 0; first < row_count; first += LANES) {
        const uint8_t *rows[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            rows[lane] = (const uint8_t *)(from + (first + lane) * TRANSPOSED_DEPTH);
        }
        for (int64_t at = 0; at < depth; at += 4) {
            vec_u words[4];
            vec_gather_words(rows, at * sizeof(float), words);
            UNROLL for (int i = 0; i < 4; i++)
                vec_store_words(to + (at + i) * TRANSPOSED_ROWS + first, words[i]);
        }
    }
}

static void multiply_many(enum ggml_type type, const struct product_job *job) {
    float *converted = job->scratch, *transposed = converted + TRANSPOSED_ROWS * TRANSPOSED_DEPTH;
    struct weighted_sum sum = {.rows = (const uint8_t *)transposed,
                               .row_stride = TRANSPOSED_ROWS * sizeof(float),
                               .inputs = job->inputs,
                               .outputs = job->outputs};
    struct parts parts = parts_of(job->parts, (job->row_count + TRANSPOSED_ROWS - 1) / TRANSPOSED_ROWS);
    for (int64_t row = parts.first * TRANSPOSED_ROWS; row < parts.end * TRANSPOSED_ROWS;
         row += TRANSPOSED_ROWS) {
        sum.width = MIN(TRANSPOSED_ROWS, job->row_count - row);
        sum.output_at = job->first_row + row;
        for (sum.input_at = 0; sum.input_at < job->depth; sum.input_at += TRANSPOSED_DEPTH) {
            sum.row_count = MIN(TRANSPOSED_DEPTH, job->depth - sum.input_at);
            sum.adds = sum.input_at > 0;
            for (int64_t r = 0; r < sum.width; r++) {
                const uint8_t *from =
                    job->weights + (row + r) * job->row_stride + row_offset(type, sum.input_at);
                OF_THIS_SET(float_kernels)
                [type].to_float(from, converted + r * TRANSPOSED_DEPTH, sum.row_count);
            }
            transpose(converted, sum.width, sum.row_count, transposed);
            sum_float_rows(&sum, job->column_count);
        }
    }
}

INLINE void multiply(enum ggml_type type, const struct product_job *job) {
    if (job->column_count <
        (job->depth < LONG_DEPTH ? TRANSPOSE_FROM_COLUMNS : TRANSPOSE_LONG_FROM_COLUMNS(type))) {
        multiply_few(type, job);
    } else {
        multiply_many(type, job);
    }
}

INLINE void accumulate(enum ggml_type type, const struct product_job *job) {
    struct weighted_sum sum = {.rows = job->weights,
                               .row_stride = job->row_stride,
                               .row_count = job->row_count,
                               .width = job->depth,
                               .inputs = job->inputs,
                               .outputs = job->outputs,
                               .adds = true,
                               .ahead = job->ahead};
    if (type == GGML_TYPE_F32) {
        sum_float_rows(&sum, job->column_count);
    } else {
        sum_rows(type, &sum, job->column_count);
    }
}

#define DEFINE_KERNELS(type, name, from_float)                                                               \
    static void name##_to_float(const void *row, float *values, int64_t count) {                             \
        row_to_float(GGML_TYPE_##type, row, values, count);                                                  \
    }                                                                                                        \
    static void name##_multiply(const struct product_job *job) {                                             \
        multiply(GGML_TYPE_##type, job);                                                                     \
    }                                                                                                        \
    static void name##_accumulate(const struct product_job *job) {                                           \
        accumulate(GGML_TYPE_##type, job);                                                                   \
    }
FOR_EACH_FLOAT_TYPE(DEFINE_KERNELS)

#define LIST_KERNELS(type, name, from_float)                                                                 \
    [GGML_TYPE_##type] = {name##_to_float, from_float, name##_multiply, name##_accumulate},
const struct float_kernels OF_THIS_SET(float_kernels)[GGML_TYPE_COUNT] = {FOR_EACH_FLOAT_TYPE(LIST_KERNELS)};
